"""Checks of scans along an axis that stays sharded. Importing this adds them to `sharded_checks`."""

import functools

import pytest
import torch
from records import loop
from sharded_checks import INF, NAN, S0, S1, S2, R, agree, assert_same, check, each_of, everywhere, place, randn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tritongrad as tg

SCANS = {
    "cumsum": {"exclusive": True},
    "cumprod": {"exclusive": True},
    "logcumsumexp": {},
    "cummax": {},
    "cummin": {"return_indices": False},
}


def _layouts(mesh):
    """A length and placements. The lengths make uneven shards, and empty ones."""
    return [(5, [S1]), (1, [S1])] if mesh.ndim == 1 else [(7, [S1, S1]), (2, [S1, S1]), (5, [S0, S1])]


@check(*SCANS)
def a_scan_keeps_its_shards(name, mesh):
    op = getattr(tg, name)
    for turn, (length, placements) in enumerate(_layouts(mesh)):
        for resets in (None, torch.rand(length, 3) < 0.3):
            options = {"reverse": turn % 2 == 1, **(SCANS[name] if resets is not None else {})}
            mask = resets if resets is None else place(resets, mesh, everywhere(mesh, R))
            x = randn(1, length, 3).round(decimals=int(name[:4] != "cumm"))  # for ties, and zeros

            def whole(x, resets=resets, options=options):
                with tg.routing("never"):
                    return op(x, 1, resets=resets, **options)

            def sharded(x, mask=mask, options=options):
                return op(x, 1, resets=mask, keep_shards=True, **options)

            ours = agree(mesh, sharded, whole, [x], [placements], second=mesh.ndim == 2 and name[:4] != "cumm")
            assert ours[0].placements == tuple(placements)
            assert S1 not in each_of(op(place(x, mesh, placements), 1, resets=mask))[0].placements


@check((2, 1, 3), (3,), None)
def a_recurrence_keeps_its_shards(gate, mesh):
    for turn, (length, placements) in enumerate(_layouts(mesh)):
        resets = torch.rand(2, length, 1) < 0.25 if turn != 1 else None
        mask = resets if resets is None else place(resets, mesh, placements)
        options = {"reverse": turn % 2 == (gate is None)}
        ours = agree(
            mesh,
            lambda a, b, first, mask=mask, options=options: tg.linear_scan(
                a, b, 1, initial=first, resets=mask, **options
            ),
            lambda a, b, first, mask=resets, options=options: loop(a, b, 1, initial=first, resets=mask, **options),
            [randn(*gate or (2, length, 3)), randn(2, length, 3), randn(2, 3)],
            [everywhere(mesh, R) if gate else placements, placements, everywhere(mesh, R)],
            second=mesh.ndim == 2 and length > 2,
        )
        assert ours[0].placements == tuple(placements)
    b = randn(2, 5, 3)
    for placement in (S1, S2, R):
        agree(mesh, lambda b: tg.linear_scan(0.5, b, 1), lambda b: loop(0.5, b, 1), [b], [everywhere(mesh, placement)])


@check(meshes=("2x2",))
def a_complex_recurrence_crosses_shards(mesh):
    def sharded(a, b, first):
        return tg.linear_scan(a.conj(), b, 1, initial=first, reverse=True)

    def whole(a, b, first):
        return loop(a.conj(), b, 1, initial=first, reverse=True)

    gates = torch.complex(randn(2), randn(2))
    for placements, b in [([S1, S1], randn(2, 5, 2)), ([S0, S2], randn(2, 5, 2) * gates)]:
        agree(mesh, sharded, whole, [gates, b, randn(2, 2)], [[R, R], placements, [R, R]])
    b = torch.zeros(24).index_fill(0, torch.tensor(18), 1e-30)
    assert_same(tg.linear_scan(1e10j, place(b, mesh, [S0, S0]), 0), loop(1e10j, b, 0))


@check(meshes=("2x2",))
def a_nan_crosses_no_reset_between_shards(mesh):
    a, b, resets = randn(8), randn(8), torch.arange(8) == 5
    a[1] = b[4] = NAN
    placements = [S0, S0]
    mask = place(resets, mesh, placements)
    ours = tg.linear_scan(place(a, mesh, placements), place(b, mesh, placements), 0, resets=mask)
    assert_same(ours, loop(a, b, 0, resets=resets))
    a, b, resets = randn(8), randn(8), torch.arange(8) == 4
    a[4] = NAN
    mask = place(resets, mesh, placements)
    ours, whole = functools.partial(tg.linear_scan, dim=0, resets=mask), functools.partial(loop, dim=0, resets=resets)
    agree(mesh, ours, whole, [a, b], [placements] * 2)
    b[3] = NAN
    assert tg.cumsum(place(b, mesh, placements), 0, resets=mask, keep_shards=True).full_tensor()[5:].isfinite().all()


@check(False, True)
def a_recurrence_hands_on_its_last_state(reverse, mesh):
    for length, placements in [*_layouts(mesh), (3, everywhere(mesh, S0))]:

        def whole(a, b, first):
            h = loop(a, b, 1, initial=first, reverse=reverse)
            return h, h[:, 0 if reverse else -1]

        def sharded(a, b, first):
            return tg.linear_scan(a, b, 1, initial=first, reverse=reverse, return_last_state=True)

        operands = [randn(2, length), randn(2, length), randn(2)]
        agree(mesh, sharded, whole, operands, [placements, placements, everywhere(mesh, R)])
    b, first = (
        place(torch.ones(4).bfloat16(), mesh, everywhere(mesh, S0)),
        place(torch.tensor(400.0), mesh, everywhere(mesh, R)),
    )
    h, last = tg.linear_scan(0.999, b, 0, initial=first, reverse=reverse, return_last_state=True)
    assert h.dtype == torch.bfloat16 and last.full_tensor().item() == pytest.approx(402.396, rel=1e-5)


@check(meshes=("2x2",))
def a_recurrence_has_the_loops_range_across_shards(mesh):
    zeros = torch.zeros(24)
    for gate, b in [
        (1e10, zeros.index_fill(0, torch.tensor(18), 1e-30)),
        (1e-30, zeros.index_fill(0, torch.tensor(1), -INF)),
        (1e30, torch.randn(24)),
    ]:
        assert_same(tg.linear_scan(gate, place(b, mesh, [S0, S0]), 0), loop(gate, b, 0))


@check()
def a_product_has_the_range_of_one_device(mesh):
    for line, exclusive in [
        ([2, 3, 0.5, 4, 2, 3, 1, NAN], True),
        ([2, 0, 3, 0] + [1e300] * 4, False),
        ([1e-300, 1e300, 1, 1e-300, 1e300, 1e300, 1e-300, 2], False),
    ]:

        def whole(x, exclusive=exclusive):
            return tg.CumProd.apply(x, 0, exclusive=exclusive)

        sharded = functools.partial(tg.cumprod, dim=0, exclusive=exclusive, keep_shards=True)
        ours = agree(mesh, sharded, whole, [torch.tensor(line, dtype=torch.float64)], [everywhere(mesh, S0)])
        assert not any(x.full_tensor().isnan().any() for x in ours)


@check("cumsum", "cumprod", "logcumsumexp", meshes=("2x2",))
def a_scan_keeps_its_order_across_shards(name, mesh):
    weights = torch.rand(50, 40, dtype=torch.float64) ** 40 * (torch.rand(50, 40) < 0.5)
    x = weights if name == "cumsum" else 1 + weights if name == "cumprod" else weights.log()
    result = getattr(tg, name)(place(x, mesh, [S1, S1]), 1, keep_shards=True).full_tensor()
    assert (result[:, 1:] == result[:, :-1])[weights[:, 1:] == 0].all()
    assert name == "cumprod" or (result[:, 1:] >= result[:, :-1]).all()


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank hands to collectives."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and "wait" not in str(func) and "wrap" not in str(func):
            self.bytes += sum(x.nbytes for x in tree_leaves(args) if torch.is_tensor(x))
        return func(*args, **kwargs or {})


@check(*SCANS, "linear_scan", meshes=("2x2",))
def ranks_exchange_one_state_for_each_line(name, mesh):
    def traffic(length):
        x, mask = (place(each, mesh, [S1, S1]) for each in (randn(6, length), torch.rand(6, length) < 0.2))
        with Traffic() as forward:
            if name == "linear_scan":
                y = tg.linear_scan(x, x, 1, resets=mask)
            else:
                y = each_of(getattr(tg, name)(x, 1, resets=mask, keep_shards=True))[0]
        grad = place(randn(6, length), mesh, [S1, S1])
        with Traffic() as backward:
            assert torch.autograd.grad(y, x, grad)[0].placements == (S1, S1)
        return forward.bytes, backward.bytes

    state = 6 * 4 * 8  # lines, at most four words, float64
    # Each of the two mesh dimensions takes a turn: 1 + 2 states are sent, and gradients for 4 + 2.
    assert traffic(2) == traffic(7) == traffic(4001)
    assert 0 < traffic(7)[0] <= 3 * state and 0 < traffic(7)[1] <= 6 * state


@check(meshes=("2",))
def every_rank_refuses_bad_arguments(mesh):
    x = place(randn(1, 3), mesh, [S0])
    for call, error in [
        (lambda: tg.linear_scan(x, x, 0, resets=x), RuntimeError),
        (lambda: tg.linear_scan(x, x, 0, initial=x[:, :2]), RuntimeError),
        (lambda: tg.linear_scan(randn(1, 3), x, 0), RuntimeError),
        (lambda: tg.cumsum(x, 0, resets=x, keep_shards=True), RuntimeError),
        (lambda: tg.cummax(x, 2, keep_shards=True), IndexError),
    ]:
        with pytest.raises(error):
            call()
