"""`help()` describes every public function and Module, with an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

import tritongrad
from tritongrad.compat import pyg, pytorch3d

MODULES = tritongrad, tritongrad.nn, tritongrad.strided, tritongrad.distributed, pytorch3d, pyg
CONTROLS = tritongrad.enabled, tritongrad.routing


def is_documented(export):
    """The other classes are results, and the Functions, whose arguments are those of their ops."""
    return issubclass(export, (torch.nn.Module, *CONTROLS)) if inspect.isclass(export) else callable(export)


EXPORTS = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
each_export = pytest.mark.parametrize("name", [name for name, export in EXPORTS.items() if is_documented(export)])


@each_export
def test_it_describes_every_argument_and_the_result(name):
    export = EXPORTS[name]
    sections = dict(re.findall(r"^(\w+):\n((?:    .*\n?)+)", inspect.getdoc(export), re.MULTILINE))
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:]*):", sections.get("Args", ""), re.MULTILINE)))
    assert sorted(described) == sorted(inspect.signature(export).parameters)
    assert "Returns" in sections or export in CONTROLS
    assert "Raises" in sections or export is tritongrad.record


@each_export
def test_its_example_runs(name):
    names = {"torch": torch, "tritongrad": tritongrad}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(EXPORTS[name]), names, name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(test)
    assert result.attempted and not result.failed
