"""Plans and kernels serve many shapes, so what one call leaves in the caches must never make another wrong."""

import random

import pytest
import torch
from records import doubles
from support import LAYOUTS, TUNED, as_tuple, assert_accurate, thinned

import tritongrad

SIZES = 1, 2, 3, 4, 5, 8, 33


def agrees(ours, stock, operands):
    twins = doubles(operands)
    found, expected = as_tuple(ours(*operands))[0], as_tuple(stock(*twins))[0]
    incoming = torch.randn_like(found)
    found = found, *torch.autograd.grad(found, operands, incoming)
    expected = expected, *torch.autograd.grad(expected, twins, incoming.to(expected))
    for each, twin in zip(found, expected, strict=True):
        assert_accurate(each, twin, slack=4)


def operand(shape, layout, rig):
    return LAYOUTS[layout](torch.rand(shape, device=rig.device) + 0.5).requires_grad_()


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("name", thinned(["cumsum", "cummax", "cumprod", "logcumsumexp"], 1))
def test_scans_of_one_rank_after_another(name, dim, rig):
    for shape in (5,), (4, 3), (), (3, 1), (7,), (2, 3, 4), (1, 5):
        ours, stock = (lambda x, ops=ops: getattr(ops, name)(x, dim) for ops in (tritongrad, torch))
        agrees(ours, stock, [operand(shape, "dense", rig)])
    assert rig.work


@pytest.mark.parametrize("tiles", [{}, TUNED], ids=["general", "tuned"])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_pdist_of_few_rows(layout, tiles, rig, tune):
    tune(**tiles, norm_programs=1)  # 600 columns then count as very many
    for shape in thinned([(rows, width) for rows in (2, 3, 5) for width in (1, 3, 7, 600)], 2):
        agrees(tritongrad.pdist, torch.pdist, [operand(shape, layout, rig)])
    assert rig.work


@pytest.mark.parametrize("tiles", [{}, TUNED], ids=["general", "tuned"])
@pytest.mark.parametrize("name", ["cumsum", "dist", "cdist"])
def test_random_shapes_and_layouts_in_turn(name, tiles, rig, tune):
    tune(**tiles)
    for seed in thinned(range(16), 2):
        rng = random.Random(seed)
        shape, layouts = rng.choices(SIZES, k=rng.randint(1, 3)), rng.choices(["dense", "transposed", "padded"], k=2)
        dim = rng.choice([0, -1])
        shapes, ours, stock = {
            "cumsum": ([shape], lambda x, dim=dim: tritongrad.cumsum(x, dim), lambda x, dim=dim: x.cumsum(dim)),
            "dist": (
                [shape, [rng.choice([1, size, size]) for size in shape]],
                lambda a, b, dim=dim: tritongrad.dist(a, b, dim=dim),
                lambda a, b, dim=dim: torch.linalg.vector_norm(a - b, dim=dim),
            ),
            "cdist": (
                [[*shape[:-2], rng.choice(SIZES), shape[-1]] for _ in range(2)],
                lambda a, b: tritongrad.cdist(a, b, 1),
                lambda a, b: torch.cdist(a, b, 1),
            ),
        }[name]
        agrees(ours, stock, [operand(*each, rig) for each in zip(shapes, layouts, strict=False)])
    assert rig.work
