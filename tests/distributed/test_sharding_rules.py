"""The pure sharding rules. They need no process group."""

import doctest
import subprocess
import sys

import pytest
from support import ROOT
from torch.distributed.tensor import Partial, Replicate, Shard

from tritongrad import distributed as rules


def test_the_public_names():
    ops = ["cummax", "cummin", "diagonal", "dist", "select", "slice", "split"]
    expected = ["Layouts", "Rule", *(f"{op}_rule" for op in ops), "to_mapping", "to_placements"]
    assert rules.__all__ == expected
    assert sorted(name for name in vars(rules) if not name.startswith("_")) == expected


def test_the_documented_example():
    results = doctest.testfile("../../docs/distributed.md")
    assert results.attempted and not results.failed


def test_the_rules_work_without_importing_dtensor():
    script = (
        "import sys, tritongrad; tritongrad.distributed.slice_rule(2, 0).infer_forward([0, 1]);"
        "print('torch.distributed.tensor' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True, timeout=120).split() == [
        "False"
    ]


@pytest.mark.parametrize(
    ("dim", "given", "expected"),
    [
        (1, [0, -1, -1], (0, -1, -1)),
        (2, [0, -1, -1], (0, -1, -1)),
        (2, [-1, -1, 0], (-1, -1, -1)),
        (-1, [0, 1, -1, -1], (0, 1, -1, -1)),
        (0, [0, 1, -1, -1], (-1, 1, -1, -1)),
    ],
)
def test_split_forward(dim, given, expected):
    assert rules.split_rule(len(given), dim, 3).infer_forward(given) == ((expected,), (expected,) * 3)


@pytest.mark.parametrize(
    ("dim", "given", "expected"),
    [
        (-2, [[0, -1, -1]] * 2, (0, -1, -1)),
        (-2, [[-1, 0, -1], [-1, -1, -1]], (-1, -1, -1)),
        (-2, [[-1, 0, -1]] * 2, (-1, -1, -1)),
        (0, [[-1, 1, -1, -1]] * 3, (-1, 1, -1, -1)),
        (2, [[0, -1, 1, -1], [-1, 1, -1, -1], [-1, -1, -1, -1]], (0, -1, -1, -1)),
        (2, [[-1, -1, -1], [-1, 1, -1], [0, -1, -1]], (0, 1, -1)),
        (2, [[-1, 0, -1], [0, -1, -1]], (-1, 0, -1)),
    ],
)
def test_split_backward(dim, given, expected):
    layouts = rules.split_rule(len(expected), dim, len(given)).infer_backward(*given)
    assert (layouts.inputs, layouts.outputs) == ((expected,), (expected,) * len(given))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_conflict_names_the_axis_and_the_mesh_dimensions(dim):
    with pytest.raises(ValueError, match=r"axis 1 of output 1 .* mesh dimension 2, .* mesh dimension 0"):
        rules.split_rule(2, dim, 2).infer_backward([-1, 0], [-1, 2])


@pytest.mark.parametrize(
    ("rule", "given", "inputs", "outputs"),
    [
        (rules.diagonal_rule(4, 2, 0), [[0, 1, -1, 2]], [(-1, 1, -1, 2)], [(1, 2, -1)]),
        (rules.diagonal_rule(2), [[0, 1]], [(-1, -1)], [(-1,)]),
        (rules.slice_rule(3, -1), [[1, -1, 0]], [(1, -1, -1)], [(1, -1, -1)]),
        (rules.select_rule(3, 0), [[1, -1, 0]], [(-1, -1, 0)], [(-1, 0)]),
        (rules.cummax_rule(2, 1), [[0, 1]], [(0, -1)], [(0, -1)] * 2),
        (rules.cummin_rule(2, 0), [[0, 1]], [(-1, 1)], [(-1, 1)] * 2),
        (rules.cummax_rule(0, -1), [[]], [()], [(), ()]),
        (rules.dist_rule((4, 6), (6,)), [[0, 1], [-1]], [(0, 1), (1,)], [()]),
        (rules.dist_rule((4, 6), (4, 6)), [[0, -1], [-1, 0]], [(0, -1), (0, -1)], [()]),
        (rules.dist_rule((4, 1), (4, 6), 0), [[-1, 0], [-1, 0]], [(-1, -1), (-1, 0)], [(0,)]),
        (rules.dist_rule((4, 6), (), -1, True), [[1, 0], []], [(1, 0), ()], [(1, -1)]),
    ],
)
def test_forward(rule, given, inputs, outputs):
    layouts = rule.infer_forward(*given)
    assert layouts == (tuple(inputs), tuple(outputs))
    assert rule.infer_forward(*layouts.inputs) == layouts
    assert rule.infer_backward(*layouts.outputs).outputs == layouts.outputs


@pytest.mark.parametrize(
    ("rule", "given", "inputs", "outputs"),
    [
        (rules.diagonal_rule(4, 2, 0), [[1, -1, 0]], [(-1, 1, -1, -1)], [(1, -1, -1)]),
        (rules.slice_rule(2, 0), [[0, 1]], [(-1, 1)], [(-1, 1)]),
        (rules.select_rule(3, 1), [[1, 0]], [(1, -1, 0)], [(1, 0)]),
        (rules.cummax_rule(3, 1), [[0, -1, -1], [-1, 2, 1]], [(0, -1, 1)], [(0, -1, 1)] * 2),
        (rules.cummin_rule(1, 0), [[0], [0]], [(-1,)], [(-1,)] * 2),
        (rules.dist_rule((4, 6), (6,)), [[]], [(-1, -1), (-1,)], [()]),
        (rules.dist_rule((4, 1, 6), (4, 5, 6), 2), [[0, 1]], [(0, -1, -1), (0, 1, -1)], [(0, 1)]),
    ],
)
def test_backward(rule, given, inputs, outputs):
    assert rule.infer_backward(*given) == (tuple(inputs), tuple(outputs))


def test_conversion():
    assert rules.to_mapping([Shard(-1), Replicate(), Partial(), Shard(0)], 3) == (3, -1, 0)
    assert rules.to_placements([2, -1, 0], 3) == (Shard(2), Replicate(), Shard(0))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: rules.split_rule(2, 2, 1), IndexError, "out of range"),
        (lambda: rules.split_rule(2, 0, -1), ValueError, "negative"),
        (lambda: rules.diagonal_rule(2, 1, -1), RuntimeError, "identical"),
        (lambda: rules.dist_rule((2,), (3,)), RuntimeError, "must match"),
        (lambda: rules.dist_rule((2,), (2,), (0, -1)), RuntimeError, "multiple times"),
        (lambda: rules.split_rule(1, 0, 2).infer_backward([0]), ValueError, "each of 2 outputs"),
        (lambda: rules.slice_rule(2, 0).infer_forward([0]), ValueError, "has 2 axes"),
        (lambda: rules.slice_rule(2, 0).infer_forward([0, 0]), ValueError, "only one axis"),
        (lambda: rules.slice_rule(2, 0).infer_forward([0, -2]), ValueError, "mesh dimensions and -1"),
        (lambda: rules.to_mapping([Shard(0), Shard(0)], 2), ValueError, "axis 0 .* dimensions 0 and 1"),
        (lambda: rules.to_mapping([Shard(2)], 2), IndexError, "out of range"),
        (lambda: rules.to_placements([1], 1), ValueError, "the mesh has 1"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
