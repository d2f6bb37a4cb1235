"""The package's surface, its layers, and what importing it does."""

import ast
import graphlib
import pickle
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest
from support import ROOT, run_python

import tritongrad
from tritongrad._ops.registry import OPS

PACKAGE = Path(tritongrad.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}

FUNCTIONS = [op.public.__name__ for op in OPS]
CLASSES = [op.function.__name__ for op in OPS]
GRADIENTS = ["diagonal_backward", "cummaxmin_backward", "slice_backward", "select_backward"]
CONTROLS = ["routing", "enabled", "patch", "unpatch", "record", "compare", "Call", "Calls"]
OTHERS = ["chamfer", "farthest_points", *CONTROLS, "nn", "strided", "distributed", "compat"]


def test_public_names():
    """Nothing is exported but the listed ops and these few. test_released.py sees that no name goes."""
    assert sorted(tritongrad.__all__) == sorted(FUNCTIONS + CLASSES + GRADIENTS + OTHERS)
    assert {name for name in vars(tritongrad) if not name.startswith("_")} == set(tritongrad.__all__)
    assert sorted(tritongrad.nn.__all__) == sorted([*CLASSES, "Chamfer", "FarthestPoints"])
    assert sorted(tritongrad.strided.__all__) == ["Backend", "contiguous", "fill", "register_backend", "strided_copy"]
    for name in FUNCTIONS + CLASSES + GRADIENTS:
        assert getattr(tritongrad, name).__doc__ and not isinstance(getattr(tritongrad, name), ModuleType)


def test_the_version_is_that_of_the_distribution():
    setup = (ROOT / "setup.cfg").read_text()
    assert pkgutil.resolve_name(re.search(r"version = attr: (.*)", setup)[1]) == tritongrad.__version__ == "0.3.0"


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


LAYERS = ["_torch", "_core", "strided", "_ops", "distributed", "compat", "_switch", "_tools"]
FAMILIES = [path.name for path in (PACKAGE / "_ops").iterdir() if (path / "__init__.py").exists()]


def _ours(tree):
    return [name.split(".")[1:] for name in _imports(tree) if name.startswith("tritongrad.")]


def test_a_folder_imports_only_the_folders_above_it():
    assert {path.parts[0] for path in SOURCES if path.parts[1:]} == set(LAYERS)
    for path, tree in SOURCES.items():
        for name in _ours(tree) if path.parts[1:] else ():
            assert name[0] in LAYERS[: LAYERS.index(path.parts[0]) + 1], f"{path} imports {name}"


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions, and those for the type checker, count too."""
    modules = {path.with_suffix("").parts: tree for path, tree in SOURCES.items()}
    graph = {
        module: [each for name in _ours(tree) for each in (tuple(name), tuple(name[:-1])) if each in modules]
        for module, tree in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_parts(family):
    parts = {path.stem for path in (PACKAGE / "_ops" / family).iterdir()}
    assert parts >= {"api", "reference", "plan", "kernels"} - ({"kernels"} if family == "views" else set())


@pytest.mark.parametrize("module", [tritongrad, tritongrad.nn, tritongrad.strided, tritongrad.distributed])
def test_a_pickle_names_the_public_module(module):
    for each in filter(callable, map(vars(module).get, module.__all__)):
        assert each.__module__ == module.__name__ and pickle.loads(pickle.dumps(each)) is each


def test_shared_code_never_asks_for_an_ops_name():
    """What differs between ops belongs to their Functions, or a new op would silently get another's behaviour."""
    for path, tree in SOURCES.items():
        for test in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
            constants = {node.value for node in ast.walk(test) if isinstance(node, ast.Constant)}
            assert constants.isdisjoint(FUNCTIONS), f"{path}: {ast.unparse(test)}"


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_torch_api_stands_in_one_folder():
    """An underscored attribute counts as torch's unless the package, or a named tuple, defines it."""
    ours = {"_replace", "_fields", "_asdict", "_make"}
    others = {path: tree for path, tree in SOURCES.items() if path.parts[0] != "_torch"}
    for node in (node for tree in others.values() for node in ast.walk(tree)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours |= {node.attr} if ast.unparse(node.value) == "self" else set()
        elif isinstance(node, ast.AnnAssign):
            ours.add(ast.unparse(node.target))
    found = []
    for path, tree in others.items():
        names = [name for name in _imports(tree) if re.match(r"torch\b.*\._", name)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and _is_private(node.attr):
                if node.attr not in ours or ast.unparse(node).startswith("torch."):
                    names.append(ast.unparse(node))
            elif isinstance(node, ast.Call) and re.match(r"""(get|has)attr\(.*, ['"]_[a-zA-Z]""", ast.unparse(node)):
                names.append(ast.unparse(node))
        found += [f"{path}: {name}" for name in names]
    assert not found


_IMPORT = """
import sys, torch

def state():
    owners = [torch, torch.Tensor, torch.nn, torch.nn.functional, torch.autograd, torch.autograd.Function]
    attributes = {(str(owner), name): value for owner in owners for name, value in vars(owner).items()}
    names = "cummax cummin cumsum cumprod logcumsumexp dist cdist pdist diagonal diagonal_backward split.Tensor"
    return attributes, [torch._C._dispatch_dump(f"aten::{name}") for name in names.split()]

attributes, kernels = state()
assert "triton" not in sys.modules
import tritongrad
after = state()
assert not [key for key, value in attributes.items() if after[0][key] is not value]
assert not [key for key, value in after[0].items() if key not in attributes and type(value) is not type(sys)]
assert kernels == after[1]
assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
assert not torch.cuda.is_initialized()
print([name for name in ("triton", "torch.distributed.tensor", "torch._dynamo") if name in sys.modules])
"""


def test_importing_patches_nothing_and_loads_nothing_heavy():
    assert run_python("-c", _IMPORT) == "[]\n"


_WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, tritongrad
from records import RECORDS, check
from types import SimpleNamespace

rig = SimpleNamespace(work=[], backend="portable")
device = "cuda" if torch.cuda.is_available() else "cpu"
with tritongrad.routing("always"), tritongrad.record() as calls:
    for record in RECORDS:
        check(record, record.samples[0], record.operands(record.samples[0], torch.float32, device), rig, idle=True)
print(sorted({call.path for call in calls}))
"""


@pytest.mark.parametrize("interpret", [None, "1"])
def test_every_op_works_without_triton(interpret):
    assert run_python("-c", _WITHOUT_TRITON, TRITON_INTERPRET=interpret) == "['portable', 'torch']\n"


def test_exit_leaves_the_gil_to_autograds_thread_for_a_moment():
    """The abort that this prevents is a race, which only a starved thread loses every time. So this times the pause."""
    script = """
import atexit, time, torch
idle = lambda: time.monotonic() - time.thread_time()
atexit.register(lambda: print(idle() - before[0]))
import tritongrad
before = []
atexit.register(lambda: before.append(idle()))
"""
    assert float(run_python("-c", script)) > 0.01
