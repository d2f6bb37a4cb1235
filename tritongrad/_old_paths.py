"""The modules that pickles of earlier releases name, and where their contents are now."""

import importlib
import sys

MOVED = {
    "_comparison": "_tools.compare",
    "_comparison.comparing": "_tools.compare.api",
    "_comparison.report": "_tools.compare.report",
}

sys.modules.update({f"tritongrad.{old}": importlib.import_module(f"tritongrad.{new}") for old, new in MOVED.items()})
