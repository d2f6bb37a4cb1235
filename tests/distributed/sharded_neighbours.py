"""Checks of knn and chamfer on shards. Importing this adds them to `sharded_checks`."""

import pytest
import torch
from records import nearest
from sharded_checks import NAN, S0, S1, S2, R, agree, assert_same, check, collectives, everywhere, place, randn
from sharded_scans import Traffic

import tritongrad as tg


def _whole(function, *args, **kwargs):
    def run(*operands):
        with tg.routing("never"):
            return function(*operands, *args, **kwargs)

    return run


def _layouts(mesh):
    """The placements of both operands and of the result."""
    if mesh.ndim == 1:
        return [([S1], [R], [S1]), ([R], [S1], [R]), ([S0], [R], [S0])]
    return [
        ([R, R], [S1, S1], [R, R]),
        ([S1, R], [R, S1], [S1, R]),
        ([S0, S1], [S0, R], [S0, S1]),
        ([S2, R], [S1, S0], [R, S0]),
    ]


@check("whole", "padded")
def knn_matches_unsharded(kind, mesh):
    """Shards of y are uneven or empty, and have fewer than k rows. Rounding makes ties between them."""
    lengths = {"x_lengths": torch.tensor([1, 9]), "y_lengths": torch.tensor([4, 2])} if kind == "padded" else {}
    placed = {name: place(each, mesh, everywhere(mesh, R)) for name, each in lengths.items()}
    for *placements, result in _layouts(mesh):
        operands = [randn(2, 3, 2).round(), randn(2, 5, 2).round()]
        ours, whole = (lambda x, y: tg.knn(x, y, 4, squared=True, **placed)), _whole(tg.knn, 4, squared=True, **lengths)
        distances = agree(mesh, ours, whole, operands, placements, second=mesh.ndim == 2)[0]
        assert distances.placements == tuple(result)


@check("packed", "alone", meshes=("2x2",))
def knn_leaves_out_the_same_rows_as_unsharded(clouds, mesh):
    """Clouds cross the borders of shards, one offset falls, and the last shard of 3 queries is empty."""
    offsets = {"x_offsets": torch.tensor([0, 2, 1, 9]), "y_offsets": torch.tensor([1, 4, 4, 7])}
    offsets = offsets if clouds == "packed" else {}
    placed = {name: place(each, mesh, [S0, R]) for name, each in offsets.items()}
    operands, options = [randn(3, 2).round(), randn(7, 2).round()], {"squared": True, "radius": 2, "exclude_self": True}
    for placements in ([[S0, S0], [R, R]], [[S0, R], [R, S0]], [[R, R], [S0, S0]]):
        ours, whole = (lambda x, y: tg.knn(x, y, 3, **options, **placed)), _whole(tg.knn, 3, **options, **offsets)
        agree(mesh, ours, whole, operands, placements)
    if offsets:
        ours, whole = (lambda x, y: tg.chamfer(x, y, **placed)), _whole(tg.chamfer, **offsets)
        total = agree(mesh, ours, whole, operands, [[S0, R], [S0, S0]])[0]
        assert not any(each.is_partial() for each in total.placements)


@check(meshes=("2x2",))
def knn_ranks_unrounded_distances_with_nan_last(mesh):
    x, y = torch.zeros(1, 2).bfloat16(), torch.tensor([[NAN, 0], [1, 2**-6], [torch.inf, 0], [1, 2**-7]]).bfloat16()
    distances, indices = tg.knn(place(x, mesh, [R, R]), place(y, mesh, [S0, S0]), 4)
    assert indices.full_tensor().tolist() == [[3, 1, 2, 0]]
    assert_same(distances, torch.tensor([[1, 1, torch.inf, NAN]]).bfloat16())


@check(meshes=("2x2",))
def knn_exchanges_only_candidates(mesh):
    for placements in ([S1, S1], [S0, S1]):
        operands = place(randn(2, 3, 4), mesh, placements), place(randn(5, 4), mesh, [R, R])
        assert collectives(lambda x, y: tg.knn(x, y, 2), *operands)[0] == (0, 0)
    for rows in (3, 1001):
        x, y = place(randn(6, 8), mesh, [R, R]), place(randn(rows, 8), mesh, [S0, S0])
        with Traffic() as traffic:
            distances = tg.knn(x, y, 2).distances
            torch.autograd.grad(distances, [x, y], distances)
        # Queries, k, a distance and an index, float64. The two mesh dimensions send one and then two of those.
        assert traffic.bytes == 3 * (6 * 2 * 2 * 8)


@check(meshes=("2x2",))
def chamfer_is_complete_on_every_rank(mesh):
    operands = [randn(2, 5, 3), randn(2, 3, 3)]

    def whole(*sides):
        return sum(nearest(*each, 1).distances.mean((-2, -1)) for each in (sides, sides[::-1]))

    for *placements, _ in _layouts(mesh):
        assert not any(each.is_partial() for each in agree(mesh, tg.chamfer, whole, operands, placements)[0].placements)
    lengths = {"x_lengths": torch.tensor([4, 1]), "y_lengths": torch.tensor([2, 3])}
    placed = {name: place(each, mesh, [S0, R]) for name, each in lengths.items()}
    agree(mesh, lambda x, y: tg.chamfer(x, y, **placed), _whole(tg.chamfer, **lengths), operands, [[S0, S1]] * 2)


@check(meshes=("2", "2x2"))
def neighbours_at_their_edges(mesh):
    whole, rows = everywhere(mesh, R), everywhere(mesh, S0)
    for there in (whole, rows):
        x, y = place(torch.zeros(1, 2), mesh, whole), place(torch.tensor([[0.0, 2], [9, 0]]), mesh, there)
        found = tg.knn(x, y, 3, y_lengths=place(torch.tensor(5), mesh, whole))
        assert [each.full_tensor().tolist() for each in found] == [[[2, 9, torch.inf]], [[0, 1, -1]]]
        (grad,) = torch.autograd.grad(found.values.masked_fill_(found.values > 5, 0).sum(), x)
        assert grad.full_tensor().tolist() == [[0, -1]]
        assert tg.chamfer(y, place(torch.ones(0, 2), mesh, there)).item() == torch.inf
        wide = place(torch.tensor([[300.0]] + [[0.0]] * 8).half(), mesh, there)
        assert tg.chamfer(wide, place(torch.zeros(1, 1).half(), mesh, whole), squared=True).item() == 10000
        if x.is_cpu:
            with torch.autocast("cpu", torch.bfloat16):
                assert_same(tg.knn(x.bfloat16(), y, 1).distances, torch.tensor([[2.0]]))


@check(meshes=("2x2",))
def distances_keep_their_range_without_kernels(mesh):
    whole, rows = everywhere(mesh, R), everywhere(mesh, S0)
    x = torch.full((105, 1), 10000.0)
    assert tg.cdist(place(x, mesh, rows), place(x + 1, mesh, whole)).full_tensor().unique().tolist() == [1]
    far, zero = place(torch.tensor([[3e19, 4e19]] * 4), mesh, rows), place(torch.zeros(2), mesh, whole)
    assert_same(tg.dist(far, zero, dim=1), torch.full((4,), 5e19))
    for total in (tg.dist, torch.compile(tg.dist, fullgraph=True, backend="aot_eager")):
        result = total(far, zero)
        assert result.item() == pytest.approx(1e20)
        assert_same(torch.autograd.grad(result, far)[0], torch.tensor([[0.3, 0.4]] * 4))
    pairs = torch.compile(tg.cdist, fullgraph=True, backend="aot_eager")(far, place(torch.zeros(3, 2), mesh, whole))
    assert_same(pairs, torch.full((4, 3), 5e19))


@check(meshes=("2",))
def every_rank_refuses_a_bad_search(mesh):
    x = place(randn(1, 3), mesh, [S0])
    for call in (
        lambda: tg.knn(x, x, 2),
        lambda: tg.knn(x, x[:, :2], 1),
        lambda: tg.knn(x, x, 1, y_lengths=torch.tensor(1)),
    ):
        with pytest.raises(RuntimeError):
            call()


@check(meshes=("2x2",))
def farthest_points_match_unsharded(mesh):
    """Three clouds make uneven shards, and the rows of each must be gathered."""
    x, integers = randn(3, 5, 2), torch.tensor([1, 2, 5])
    for rows, name, result in (x, "lengths", (S0, R)), (x[0], "offsets", (R, R)):
        found = tg.farthest_points(place(rows, mesh, [S0, S1]), 3, start=1, **{name: place(integers, mesh, [R, R])})
        assert found.placements == result
        assert torch.equal(found.full_tensor().cpu(), tg.farthest_points(rows, 3, start=1, **{name: integers}).cpu())
