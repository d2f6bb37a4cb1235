"""The paths by which pickles of 0.1.0 name `routing`, `record` and its results."""

import sys

from tritongrad._routing import calls, modes

sys.modules[f"{__name__}.calls"] = calls
sys.modules[f"{__name__}.modes"] = modes
