"""Model adapters: under the switch, one of our ops replaces a whole loop that a library keeps in a function."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tritongrad._switch.adapters import binding
from tritongrad._switch.adapters.mamba import MAMBA
from tritongrad._switch.adapters.recurrent_gemma import RECURRENT_GEMMA
from tritongrad._torch import dynamo

ADAPTERS = {
    f"transformers.models.{model}.modeling_{model}": (adapter, layers)
    for model, adapter, layers in [
        ("mamba", MAMBA, ["MambaBlock", "MambaMixer"]),
        ("falcon_mamba", MAMBA, ["FalconMambaBlock", "FalconMambaMixer"]),
        ("jamba", MAMBA, ["JambaMambaMixer"]),
        ("zamba", MAMBA, ["ZambaMambaMixer"]),
        ("recurrent_gemma", RECURRENT_GEMMA, ["RecurrentGemmaRecurrentBlock"]),
    ]
}
"""For each Python module, its adapter and the layers in which only that adapter gains, outermost first."""


class _AfterImport:
    """Binds a module that is imported while a switch is on. transformers imports each model only when it is named."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        loader: Any = spec and spec.loader
        # A loader with no name of its own, such as an archive's, serves other modules too.
        if getattr(loader, "name", None) == name:

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                _bind(name, module)

            loader.exec_module = execute
        return spec


_after_import, _lock = _AfterImport(), threading.Lock()


def _bind(name: str, module: ModuleType) -> bool:
    with _lock:
        return binding.bind(module, *ADAPTERS[name])


@dynamo.constant_while_tracing
@dynamo.never_a_frame
def install(tracing: bool) -> bool:
    """Called whenever a switch goes on, so that importing tritongrad patches nothing. It imports no library."""
    if _after_import not in sys.meta_path:
        with _lock:
            sys.meta_path[:0] = [_after_import] * (_after_import not in sys.meta_path)
    rebound = False
    for name, (adapter, _) in ADAPTERS.items():
        if (module := sys.modules.get(name)) and not binding.is_bound(module, adapter):
            rebound |= _bind(name, importlib.import_module(name))  # this waits for a thread that is still importing it
    if rebound and tracing:
        dynamo.trace_again()
    return True
