"""The spatial search: the very bits of the search over all pairs, and little work on data that is hard for a tree."""

import random
from itertools import permutations, product
from math import inf, nan

import pytest
import torch
import triton
import triton.language as tl
from support import HARD, LAYOUTS, SEARCH, TREE, assert_same_bits, bits, name_of, reached

import tritongrad
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.plan import Plan
from tritongrad._ops.distances.kernels.rows import Sides, chosen, norms
from tritongrad._ops.distances.plan.operands import row_spec, sides_of
from tritongrad._ops.neighbours import spatial
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.query import Query, rising

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.fixture
def tree(rig, tune):
    """`tree(...)` sets further limits. The interpreter takes as long over many lanes as over few."""

    def with_limits(**limits):
        tune(**TREE, **{"tree_lanes": 32 if rig.device.type == "cuda" else 512, **limits})

    with_limits()
    yield with_limits
    assert "traversal" in reached(rig.work)


@triton.jit
def _matrix_kernel(
    ptrs, fields, p, PAIRS: tl.constexpr, SPEC: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr
):
    sides, pairs = Sides(*fields), (tl.program_id(0).to(INDEX) * PAIRS + tl.arange(0, PAIRS))[:, None]
    query, inside = pairs // sides.rows[1], pairs < sides.batches[0] * sides.rows[0] * sides.rows[1]
    batch = query // sides.rows[0]
    both = (
        chosen(sides, batch, query % sides.rows[0], inside, 0),
        chosen(sides, batch, pairs % sides.rows[1], inside, 1),
    )
    tl.store(ptrs[2] + pairs, best.key_of(best.as_bits(norms(ptrs, sides, both, p, SPEC, ALIGNED))), inside)


def query_for(x, k, p=2.0, squared=False, **fields):
    return Query(k, float(p), squared, x.dtype, False, False, (False, False), **fields)


def all_pairs(x, y, k, p=2.0, *, squared=False, radius=None, exclude_self=False, **extents):
    """A stable sort of the distances that the ranking would find. That itself takes the interpreter too long."""
    problem, batch = query_for(x, k, p, squared).problem, torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape, integer = (*batch, x.shape[-2], y.shape[-2]), torch.int64 if x.dtype == f64 else torch.int32
    builder, pairs = PlanBuilder([x.dtype, y.dtype], [(shape, integer)]), 256 if x.is_cuda else 1 << 15
    programs, constants = -(-torch.Size(shape).numel() // pairs), {"PAIRS": pairs, "SPEC": row_spec(problem, 1, x, y)}
    builder.launch(_matrix_kernel, programs, (0, 1, 2), sides_of(x, y, tuple(batch)), float(p), **constants)
    (keys,), absent = builder.plan().run(x, y), torch.iinfo(integer).max
    queries, rows = torch.arange(shape[-2], device=x.device)[:, None], torch.arange(shape[-1], device=x.device)
    allowed = (queries != rows) | (not exclude_self)
    for name, places in (("x_lengths", queries), ("y_lengths", rows)):
        allowed = allowed & (places < extents[name][..., None, None]) if name in extents else allowed
    if "x_offsets" in extents:
        own = torch.bucketize(queries, rising(extents["x_offsets"], len(x)), right=True)
        other = torch.bucketize(rows, rising(extents["y_offsets"], len(y)), right=True)
        allowed = allowed & (own == other) & (own > 0) & (own < len(extents["x_offsets"]))
    if radius is not None:
        allowed = allowed & (keys.view(problem.real) <= torch.tensor(radius, dtype=problem.real) ** (1 + squared))
    keys = torch.cat([keys.where(allowed, absent), keys.new_full((*shape[:-1], k), absent)], -1)
    keys, indices = (each[..., :k] for each in keys.sort(stable=True))
    return keys.view(problem.real).where(keys != absent, inf).to(x.dtype), indices.where(keys != absent, -1)


def assert_as_all_pairs(device, x, y, k, p=2.0, **options):
    options = {name: torch.tensor(at, device=device) if type(at) is list else at for name, at in options.items()}
    x, y = x.to(device), y.to(device)
    found, (distances, indices) = tritongrad.knn(x, y, k, p, **options), all_pairs(x, y, k, p, **options)
    torch.testing.assert_close(found.indices, indices)
    assert torch.equal(found.distances.isnan(), distances.isnan())
    assert_same_bits(found.distances.nan_to_num(-1, inf), distances.nan_to_num(-1, inf))


def some(points, share, value):
    """With a `share` of the rows replaced."""
    return points.where(torch.rand(len(points), 1, device=points.device) >= share, value)


def _disc(points):
    radii = 1000 ** torch.rand_like(points[:, :1])
    return torch.cat([radii * torch.nn.functional.normalize(points[:, :-1], dim=1), 1e-3 * points[:, -1:]], 1)


def _same(change):
    return lambda x, y: change(torch.cat([x, y]).cpu()).to(x.device).split([len(x), len(y)])


ORDINARY = {
    "normal": lambda x, y: (x, y),
    "sphere": _same(lambda points: torch.nn.functional.normalize(points, dim=1)),
    "disc": _same(_disc),
    "lattice": _same(lambda points: (2 * points).round()),
    "roots that tie": lambda x, y: (x * 0, torch.nn.functional.normalize(y, dim=1) * 1.4),
    "one point": lambda x, y: (some(x, 0.5, 3.0), y * 0 + 3),
    "far apart": lambda x, y: (x + 1e6, y),
    "padded queries": lambda x, y: (some(x, 0.5, 1e9), 40 * y),
    "padded rows": lambda x, y: (x, some(y, 0.7, 1e9)),
    **{name: _same(HARD[name]) for name in ("far from the origin", "tight clusters", "repeated rows")},
}
"""Each changes normal queries and rows, and keeps the neighbours' squared distances in range."""
EXTREME = {
    "huge padding": lambda x, y: (some(some(x, 0.3, 3e38), 0.3, -1e16), some(y * 1e4, 0.2, -3e38)),
    "denormal": _same(lambda points: points * 1e-43),
    "at the edges of the range": _same(lambda points: points * some(points * 0 + 2.0**47, 0.5, 2.0**-29)),
    "not finite": _same(lambda points: points / (points * 9 % 1 > 0.15) * (points * 7 % 1 > 0.1)),
    "hardly any finite": lambda x, y: (some(some(x, 0.3, inf), 0.2, nan), some(some(y, 0.99, inf), 0.7, nan)),
    **{name: _same(HARD[name]) for name in ("of every size", "squares overflow", "squares underflow")},
}


def clouds(changes, queries=20, rows=150, width=3, dtype=f32):
    """One batch for each of the `changes`."""
    pairs = [change(torch.randn(queries, width), torch.randn(rows, width)) for change in changes.values()]
    return [torch.stack(each).to(dtype) for each in zip(*pairs, strict=True)]


# One extreme query makes its whole warp test boxes a second time, which the last two p always do.
@pytest.mark.parametrize(
    ("changes", "k", "p", "dtype", "width"),
    [
        *[(changes, 3, 2, f32, 3) for changes in (ORDINARY, EXTREME)],
        *[(changes, 1, 1, bf16, 2) for changes in (ORDINARY, EXTREME)],
        *[(changes, 2, inf, f32, 4) for changes in (ORDINARY, EXTREME)],
        *[(changes, 1, 2, f64, 2) for changes in (ORDINARY, EXTREME)],
        (ORDINARY | EXTREME, 1, 3, f32, 3),
        (ORDINARY, 1, 1.5, f16, 2),
    ],
    ids=lambda value: f"{len(value)} clouds" if isinstance(value, dict) else name_of(value),
)
def test_hard_data_gives_the_bits_of_all_pairs(changes, k, p, dtype, width, rig, tree):
    assert_as_all_pairs(rig.device, *clouds(changes, width=width, dtype=dtype), k, p)


def test_the_choice_of_search_cannot_be_seen(rig, tune):
    x, y = (each.to(rig.device).requires_grad_() for each in (torch.randn(4, 3), torch.randn(90, 3).round()))
    results = []
    for limits in ({}, TREE):
        tune(**limits)
        distances, indices = tritongrad.knn(x, y, 3)
        results.append([distances, indices, *torch.autograd.grad(distances.sum(), (x, y))])
        assert ("traversal" in reached(rig.work)) == bool(limits)
    for expected, actual in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("p", [2, 2.5])
def test_the_choice_of_search_cannot_be_seen_among_rows_that_differ_by_a_rounding(p, rig, tune):
    """As on a grid of voxels, the nearest rows have the same differences in another order. Each is in its own group."""
    batches = 256 if rig.device.type == "cuda" else 2
    x, y = (0.1 * torch.rand(batches, 16, 1)).repeat(1, 1, 3), torch.full((batches, 140, 3), 9.0)
    y[:, ::24] = torch.rand(batches, 3)[:, list(permutations(range(3)))]
    for limits in (SEARCH, TREE):
        tune(**limits)
        assert_as_all_pairs(rig.device, x, y, 1, p)
    assert ("differences" in reached(rig.work)) == (p == 2) and "traversal" in reached(rig.work)


def test_padded_and_broadcast_batches(rig, tree):
    x, y = LAYOUTS["transposed"](torch.randn(2, 1, 21, 3)), LAYOUTS["stepped"](torch.randn(4, 70, 3))
    x[0, 0, 9:], y[1, 2:], y[2, 33:] = nan, nan, 0
    assert_as_all_pairs(rig.device, x, y, 3, x_lengths=[[9], [99]], y_lengths=[70, 2, 33, -1])


@pytest.mark.parametrize(
    ("x_offsets", "y_offsets"),
    [([2, 30, 30, 31, 60, 95], [3, 70, 75, 75, 77, 200]), ([-5, 50, 20, 500], [100, 30, 170, 2**40]), ([7], [0])],
    ids=["rising", "falling", "no cloud"],
)
def test_packed_clouds(x_offsets, y_offsets, rig, tree):
    points = torch.randn(210, 3)
    options = {"x_offsets": x_offsets, "y_offsets": y_offsets, "exclude_self": True}
    assert_as_all_pairs(rig.device, points[:100], points, 3, **options)


def test_random_packed_clouds(rig, tree):
    """Most queries are slow in some draws. The interpreter has time for one small one."""
    draw, (draws, most) = random.Random(0), (150, 3000) if rig.device.type == "cuda" else (1, 40)
    for _ in range(draws):
        sizes, count = (draw.randint(2, most), draw.randint(2, 4 * most)), draw.randint(2, 9)
        x, y = draw.choice([*ORDINARY.values(), *EXTREME.values()])(*[torch.randn(size, 3) for size in sizes])
        x_offsets, y_offsets = (sorted(draw.randint(-2, size + 2) for _ in range(count)) for size in sizes)
        options = {"radius": draw.choice([None, None, 0, 0.3, 2e9, inf]), "exclude_self": draw.random() < 0.5}
        tree(tree_rounds=draw.choice([1, 5, 256]), tree_helping=draw.choice([1, 4096]) if draws > 1 else 1)
        assert_as_all_pairs(rig.device, x, y, 3, x_offsets=x_offsets, y_offsets=y_offsets, **options)


@pytest.mark.parametrize(("radius", "squared"), [(0, False), (2**0.5, False), (1, True), (inf, False)])
def test_a_radius_keeps_the_rows_on_it(radius, squared, rig, tree):
    points = some(some((1.5 * torch.randn(120, 3)).round(), 0.05, nan), 0.05, inf)
    assert_as_all_pairs(rig.device, points[:90], points, 3, radius=radius, squared=squared, exclude_self=True)


def test_more_neighbours_than_slots_take_several_searches(rig, tree):
    tree(tree_slots=4)
    changes = {name: ORDINARY[name] for name in ("normal", "lattice", "roots that tie", "one point", "padded rows")}
    assert_as_all_pairs(rig.device, *clouds(changes, rows=60), 10, y_lengths=[60, 60, 60, 60, 6])


@pytest.mark.parametrize(("queries", "helping"), [(2, 2), (70, 1)], ids=["a warp each", "too many for that"])
def test_slow_queries_start_again(queries, helping, rig, tree):
    """The tree is deep enough for every thread to have leaves of its own, and takes two launches to build."""
    tree(tree_rounds=1, tree_helping=helping, tree_leaf=4, tree_levels=3, tree_lanes=32 if queries == 2 else 64)
    x, y = torch.randn(queries, 2), torch.randn(1100 if queries == 2 else 70, 2)
    assert_as_all_pairs(rig.device, x, (4 * y).round() / 4, 3)


def test_a_stack_of_64_bits(rig, tree):
    x, y = torch.tensor([[-1e-9], [1e-9], [0.7]]), torch.randn(300, 1)
    tree(tree_leaf=4, tree_shallow=0)
    assert_as_all_pairs(rig.device, x, y, 2)


def keys_of(points):
    plan = spatial.plan_spatial(query_for(points, 1), points, points).find_keys
    return [word[: len(points)] for word in plan.run(points, points)]


@pytest.mark.parametrize(("width", "dtype", "step"), [(2, f32, 1), (3, f32, 2.0**-149), (4, f32, 1), (3, f64, 1)])
def test_the_curve_moves_one_step_at_a_time(width, dtype, step, device):
    side = 4 if width == 4 else 8
    cells = torch.tensor(list(product(range(side), repeat=width)), dtype=dtype, device=device)
    # Next to the origin the curve crosses exponents, and far from it only the last word tells the rows apart.
    for corner in (0, 2 / torch.finfo(dtype).eps - side):
        order = spatial._sorted(keys_of((cells + corner) * step))[0]
        assert (cells[order].diff(dim=0).abs().sum(1) == 1).all()


def slow_queries(x, y, k):
    plan = spatial.plan_spatial(query_for(x, k), x, y)
    search = Plan(plan.search.outputs + plan.search.scratch, plan.search.launches[:-1])
    return plan._replace(search=search).run(x, y)[2].item()


FAST = [name for name in ORDINARY | EXTREME if name not in ("roots that tie", "denormal")]
"""In those two, every row is within a few roundings of being the nearest, and yet they do not tie."""


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAST)
def test_hard_data_takes_few_rounds(name, device):
    x, y = (ORDINARY | EXTREME)[name](*torch.randn(2, 200_000, 3, device=device))
    assert slow_queries(x, y, 1) < len(x) // 20


def test_a_query_in_a_tight_cluster_starts_beside_its_neighbours(rig, tree):
    """All rows have the same first word of a key."""
    tree(tree_rounds=7)
    y = 1024 + torch.randperm(96, device=rig.device)[:, None] * torch.tensor([2.0**-13, 0, 0], device=rig.device)
    y = torch.cat([y + torch.tensor([0, at * 2.0**-13, 0], device=rig.device) for at in range(12)])
    assert slow_queries(y[:30], y, 1) == 0


def test_ties_are_ruled_out_by_their_indices(rig, tree):
    """Every row is as near as every other, so a search that had to look at each would need a round for each leaf."""
    tree(tree_rounds=20)
    x = torch.tensor([[3.0] * 3, [0.1] * 3, [1e9] * 3, [-1e30] * 3, [inf] * 3, [nan] * 3], device=rig.device)
    assert slow_queries(x, torch.full((1000, 3), 3.0, device=rig.device), 1) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "rows"), [(1, 30_000), (16, 30_000), (40, 30_000), (1, 1_100_000)])
def test_real_sizes(k, rows, rig, tune):
    for name, change in (ORDINARY | EXTREME).items():
        x, y = change(torch.randn(1000, 3, device=rig.device), torch.randn(rows, 3, device=rig.device))
        tune(search_from=inf, tree_rows=inf)
        expected = tritongrad.knn(x, y, k)
        tune(**TREE)
        found = tritongrad.knn(x, y, k)
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(found, expected, strict=True)), name
    assert {"ranking", "traversal"} <= reached(rig.work)


@pytest.mark.gpu
def test_a_cuda_graph_builds_the_tree_of_its_current_rows(device):
    x, y = torch.randn(2, 100_000, 3, device=device)
    tritongrad.knn(x, y, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = tritongrad.knn(x, y, 1)
    y.uniform_()
    graph.replay()
    assert torch.equal(captured.indices, tritongrad.knn(x, y, 1).indices)


def test_scratch_grows_no_faster_than_the_rows():
    def size(rows):
        x = torch.empty(rows, 3, device="meta")
        scratch = spatial.plan_spatial(query_for(x, 1), x, x).search.scratch
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, _, dtype in scratch)

    assert all(size(10 * rows) <= 10 * size(rows) for rows in (2**16, 2**20, 10**6 + 384))


@pytest.mark.parametrize(
    ("x", "y", "k", "p", "chosen"),
    [
        ((100_000, 3), (100_000, 3), 1, 2, True),
        ((16, 16384, 2), (16384, 2), 16, inf, True),
        ((16384, 3), (16384, 3), 1, 2, False),
        ((16384, 3), (16384, 3), 1, 3, True),
        ((1000, 3), (1000, 3), 1, 3, False),
        ((16, 3), (1_000_000, 3), 1, 2, False),
        ((4096, 100, 3), (4096, 100, 3), 1, 2, False),
        ((100_000, 5), (100_000, 5), 1, 2, False),
        ((100_000, 3), (100_000, 3), 1, 0.5, False),
    ],
)
def test_a_tree_is_for_many_queries_in_large_clouds(x, y, k, p, chosen):
    x, y = (torch.empty(shape, device="meta") for shape in (x, y))
    assert spatial.is_spatial(query_for(x, k, p), x, y) == chosen
