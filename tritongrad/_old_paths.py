"""The modules that pickles of earlier releases name, and where their contents are now."""

import importlib
import sys

_PUBLIC = """
    _comparison _comparison.comparing _distances _distances.norms _distances.pairwise _neighbours _neighbours.nearest
    _routing _routing.calls _routing.modes _runtime _runtime.calls _runtime.modes _scans _scans.cumulative
    _scans.extrema _scans.linear _scans.scatter _views _views.diagonals _views.gradients _views.many _views.slicing
    _views.splitting
"""
MOVED = {
    **dict.fromkeys(_PUBLIC.split(), ""),
    "_comparison.report": "._tools.compare.report",
    "_neighbours.query": "._ops.neighbours.reference",
    "_patching": "._switch.patching",
    "distributed._mappings": ".distributed",
    "distributed._rule": ".distributed",
}

sys.modules.update({f"tritongrad.{old}": importlib.import_module(f"tritongrad{new}") for old, new in MOVED.items()})
