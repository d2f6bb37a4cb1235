"""One record for each op: samples, bad arguments, and a reference in plain torch that runs in float64."""

import functools
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from math import inf, nan

import torch
from numpy import s_
from support import (
    BACK,
    CHUNKED,
    CUT,
    LAYOUTS,
    PRODUCTS,
    SEARCH,
    SERIAL,
    SPLIT,
    as_tuple,
    assert_accurate,
    assert_same_bits,
    reached,
)

import tritongrad
from tritongrad._ops.neighbours.reference import Neighbours

aten = torch.ops.aten
WIDE = {**CUT, "wide_from": 0}


class Sample:
    """The operands' shapes, then the op's other arguments. `reaches` names schedules that must run."""

    def __init__(self, shapes, *args, tiles=None, reaches="", **kwargs):
        self.shapes = shapes if isinstance(shapes, list) else [shapes]
        self.args, self.kwargs, self.tiles, self.reaches = args, kwargs, tiles or {}, set(reaches.split())

    def __call__(self, function, operands):
        return function(*operands, *self.args, **self.kwargs)

    def __repr__(self):
        return f"Sample({self.shapes}, *{self.args}, **{self.kwargs}, tiles={self.tiles})"


def normal(sample):
    return [torch.randn(shape, dtype=torch.float64) for shape in sample.shapes]


def near_one(sample):
    """Long products of these stay in the range of fp16."""
    return [(x / max((64, *x.shape)) ** 0.5).exp() * torch.randn_like(x).sign() for x in normal(sample)]


def scattered(sample):
    grad, x, _ = normal(sample)
    return [grad, x, x.cummax(*sample.args).indices]


@dataclass(frozen=True)
class Record:
    name: str
    function: str | None
    """The name of its Function and of its Module, or None if it has no Function."""
    family: str
    reference: Callable
    samples: list[Sample]
    """The first is small, and serves the tests that need only one. The second spans tiles in sizes that vectorise."""
    errors: list[Sample]
    values: Callable = normal
    overlaps: bool = False
    _: KW_ONLY
    real: Callable
    """From a width of about 264 to a sample that fills real tiles. Copies get theirs from 2^16 elements."""
    call: tuple = ()
    """The arguments for operands of 4 columns and any number of rows."""
    spread: Callable | None = None
    """From two such operands to the op's, if it takes others."""

    @property
    def in_torch(self):
        """Whether torch has the op, with errors and edge cases for ours to agree with."""
        return self.name != "views" and self.family not in ("recurrence", "selective", "neighbours", "sampling")

    @property
    def op(self):
        return getattr(tritongrad, self.name)

    def operands(self, sample, dtype, device, layout="dense"):
        values = [x.to(device, dtype if x.is_floating_point() else None) for x in self.values(sample)]
        return [LAYOUTS[layout](x).detach().requires_grad_(self.function is not None) for x in values]

    def incoming(self, output, layout="dense"):
        grad = torch.randn(output.shape, dtype=torch.float64)
        # Overlapping views add in the gradient's own dtype, as torch's do. Eighths add exactly.
        grad = (grad * 8).round() / 8 if self.overlaps else grad
        return LAYOUTS[layout](grad.to(output.device, output.dtype))

    def __repr__(self):
        return self.name


def doubles(tensors):
    copies = [x.detach().to("cpu", torch.float64 if x.is_floating_point() else None, copy=True) for x in tensors]
    return [copy.requires_grad_(x.requires_grad) for copy, x in zip(copies, tensors, strict=True)]


def check(record, sample, operands, rig, *, op=None, lay=None, use=None, idle=False, slack=1):
    """Compare values and gradients with float64, and see that our code did the work and wrote to nothing else.

    `lay` lays out each incoming gradient, `use` picks the outputs that get one, and `idle` allows for a view gradient
    that needs no work.
    """
    rig.work.clear()
    exact = record.family in ("view", "embedding")
    before, references = [x.detach().clone() for x in operands], doubles(operands)
    outputs = as_tuple(sample(op or record.op, operands))
    expected = as_tuple(sample(record.reference, references))
    assert idle or bool(rig.work) == (record.family != "view")
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.requires_grad == wanted.requires_grad
        assert_accurate(output, wanted, exact=exact or record.name in ("cummax", "cummin"), slack=slack)

    if used := [at for at, output in enumerate(outputs) if output.requires_grad and (use is None or use(at))]:
        forward = len(rig.work)
        incoming = [(lay or LAYOUTS["dense"])(record.incoming(outputs[at])) for at in used]
        before += [grad.clone() for grad in incoming]
        leaves, twins = ([x for x in each if x.requires_grad] for each in (operands, references))
        grads = torch.autograd.grad([outputs[at] for at in used], leaves, incoming)
        wanted = torch.autograd.grad([expected[at] for at in used], twins, doubles(incoming))
        assert idle or len(rig.work) > forward
        # Terms may cancel in a gradient, so its error is judged against the incoming gradient too.
        scale = max(x.abs().max().item() if x.numel() else 0 for x in (*wanted, *incoming))
        if record.family == "recurrence":  # the gates' gradient comes from the rounded result, as it does in a loop
            slack *= max(torch.finfo(outputs[0].dtype).eps / torch.finfo(torch.float32).eps / 32, 1)
        for grad, each, leaf in zip(grads, wanted, leaves, strict=True):
            assert grad.dtype == leaf.dtype
            assert_accurate(grad, each, exact=exact, scale=scale, slack=slack)
        operands = [*operands, *incoming]
    for x, copy in zip(operands, before, strict=True):
        assert_same_bits(x, copy)
    on_tensor_cores = {"products", "distance", "distance_gradient"} if operands[0].dtype == torch.float64 else set()
    assert rig.backend != "triton" or sample.reaches - on_tensor_cores <= reached(rig.work)


def _either_way(scan):
    def reference(x, dim, *, reverse=False, return_indices=True, **options):
        result = scan(x.flip(dim) if reverse else x, dim, **options)
        if isinstance(result, torch.Tensor):
            return result.flip(dim) if reverse else result
        if reverse:
            last = x.size(dim) - 1 if x.ndim else 0
            result = type(result)((result.values.flip(dim), last - result.indices.flip(dim)))
        return result if return_indices else result.values

    return reference


def loop(a, b, dim, *, initial=None, reverse=False, resets=None):
    """linear_scan, step by step."""
    shape = torch.broadcast_shapes(torch.as_tensor(a).shape, b.shape)
    gates = a.expand(shape).unbind(dim) if torch.is_tensor(a) else [a] * shape[dim]
    terms, flags = b.expand(shape).unbind(dim), resets is None or resets.expand(shape).unbind(dim)
    h, results = 0 if initial is None else initial, [None] * shape[dim]
    if torch.is_tensor(h) and h.ndim == len(shape):
        h = h.squeeze(dim)
    for t in range(shape[dim])[:: -1 if reverse else 1]:
        gate = gates[t]
        if resets is not None:
            gate, h = (torch.where(flags[t], b.new_zeros(()), each) for each in (gate, h))
        results[t] = h = gate * h + terms[t]
    return torch.stack(results, dim) if results else a * b


def gated(sample):
    a, *others = normal(sample)
    return [a.tanh(), *others]


def selective_loop(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False, *,
    initial=None, resets=None, reverse=False,
):  # fmt: skip
    """selective_scan, step by step."""
    if u.ndim != 3 or len(A) != u.shape[1] or any(M.ndim > 2 and M.shape[-2] != A.shape[1] for M in (B, C)):
        raise RuntimeError("the shapes do not fit")
    (batch, channels, length), n = u.shape, A.shape[1]

    def at_each_step(M):
        if M.ndim == 2:
            return M[..., None].expand(batch, channels, n, length)
        if A.is_complex() and not M.is_complex():
            M = torch.view_as_complex(M.unflatten(-1, (length, 2)))
        return M[:, None] if M.ndim == 3 else M.repeat_interleave(channels // M.shape[1], 1)

    dt = delta if delta_bias is None else delta + delta_bias[:, None]
    dt = torch.nn.functional.softplus(dt) if delta_softplus else dt
    decays, terms = (dt[:, :, None] * A[..., None]).exp(), (dt * u)[:, :, None] * at_each_step(B)
    states = loop(
        decays,
        terms,
        3,
        initial=initial,
        reverse=reverse,
        resets=None if resets is None else resets[..., None, None, :],
    )
    y = (states * at_each_step(C)).sum(2)
    y = 2 * y.real if y.is_complex() else y
    y = y if D is None else y + D[:, None] * u
    y = (y if z is None else y * torch.nn.functional.silu(z)).to(u.dtype).contiguous()
    last = states[..., 0 if reverse else -1].clone() if length else states.sum(3) + (0 if initial is None else initial)
    return (y, last) if return_last_state else y


def selective_shapes(batch, channels, length, n, *groups, optional=True):
    steps, weights = (batch, channels, length), (batch, *groups, n, length)
    return [steps, steps, (channels, n), weights, weights, *[(channels,), steps, (channels,)] * optional]


def decaying(sample):
    u, delta, A, *others = normal(sample)
    return [u, delta.abs() / 2, -A.abs(), *others]


def _dist(a, b, p=2, *, dim=None, keepdim=False):
    return torch.dist(a, b, p) if dim is None and not keepdim else torch.linalg.vector_norm(a - b, p, dim, keepdim)


def _cdist(a, b, p=2.0, compute_mode="donot_use_mm_for_euclid_dist", *, squared=False):
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1) if squared else torch.cdist(a, b, p, compute_mode)


def _pdist(x, p=2.0, *, squared=False):
    return _cdist(x, x, squared=True)[tuple(torch.triu_indices(len(x), len(x), 1))] if squared else torch.pdist(x, p)


def nearest(x, y, k, p=2.0, *, squared=False):
    """knn from the whole matrix of distances."""
    torch.cdist(x.detach(), y.detach(), p).topk(k)  # for its errors
    d = x.unsqueeze(-2) - y.unsqueeze(-3)
    if squared or p == inf:
        matrix = d.square().sum(-1) if squared else d.abs().amax(-1)
    else:
        matrix = torch.linalg.vector_norm(d, p, -1)
    indices = matrix.sort(stable=True).indices[..., :k].contiguous()
    return Neighbours(matrix.gather(-1, indices), indices)


def farthest(x, k, *, start=0):
    """farthest_points from the whole matrix of distances."""
    matrix = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    chosen = torch.full((*x.shape[:-2], 1), start, device=x.device)
    for _ in range(k - 1):
        gaps = matrix.take_along_dim(chosen[..., None], -2).amin(-2).scatter(-1, chosen, -1)
        chosen = torch.cat([chosen, gaps.argmax(-1, keepdim=True)], -1)
    return chosen


def _views(x, *keys):
    return tuple(x[key] for key in keys)


S = Sample
small = functools.partial(Sample, tiles=SERIAL)
cut = functools.partial(Sample, tiles=CUT)
wide = functools.partial(Sample, tiles=WIDE, reaches="wide")

_SCANS = [
    S((3, 4), 1, reaches="rows"),
    small((2, 8, 8), 1, reaches="columns"),
    small((3, 40), -1, reverse=True, reaches="rows"),
    small((3, 37), 1, reaches="rows"),
    small((2, 11, 5), -2, reverse=True, reaches="columns"),
    cut((75,), 0, reaches="chunks"),
    cut((2, 48), 1, reverse=True, reaches="chunks"),
    cut((19, 3), 0, reverse=True, reaches="chunks"),
    Sample((123,), 0, tiles=BACK, reaches="look_back"),
    Sample((2, 64), 1, reverse=True, tiles={**BACK, "wide_from": 0}, reaches="wide look_back"),
    wide((2, 13, 3), 1, reaches="wide chunks"),
    S((2, 1, 3), 1),
    S((), -1),
]
_SCAN_ERRORS = [S((3, 4), 2), S((3, 4), -3), S((), 1), S((3, 4), 1.0), S((3, 4), (0,)), S((3, 4)), S((3, 4), True)]
_EXTREMA = [*_SCANS, small((3, 20), 1, return_indices=False), cut((40,), 0, reverse=True, return_indices=False)]

RECORDS = [
    Record(
        "diagonal",
        "Diagonal",
        "view",
        torch.diagonal,
        [
            S((3, 4), 1),
            small((8, 2, 8), -2, 2, 0),
            S((5, 5)),
            small((3, 4, 8), offset=1, dim1=0, dim2=1),
            S((2, 3, 2, 4, 3), -1, -2, 1),
            S((1, 5), 3),
            S((3, 4), 4),
            wide((4, 3, 5), 2, 0, -1),
        ],
        [S((3,)), S(()), S((3, 4), 0, 1, 1), S((3, 4), 0, 0, -2), S((3, 4), 0, 0, 2), S((3, 4), 0.5), S((3, 4), None)],
        real=lambda n: S((260, n), 1),
        call=(1, 0, 1),
    ),
    Record(
        "slice",
        "Slice",
        "view",
        aten.slice.Tensor,
        [
            S((3, 4), 1, 1, 3),
            small((4, 24), 1, 8, 16),
            small((3, 11, 4), -2, 1, None, 3),
            S((7, 2), start=-3, end=99),
            S((3, 4), 1, 3, 1),
            S((3, 4), 0, 1, 2**63 - 1, 2**40),
            wide((5, 9), 1, -99, -2, 2),
        ],
        [S((3, 4), 2), S((3, 4), 0, 0, 2, 0), S((3, 4), 0, 2, 0, -1), S(()), S((3, 4), 0, 0.5)],
        real=lambda n: S((260, n), 1, 5, -5, 2),
        call=(1, 1, 4, 2),
    ),
    Record(
        "narrow",
        "Narrow",
        "view",
        torch.narrow,
        [S((3, 4), 1, 1, 2), small((6, 2, 8), 0, -4, 3), S((3, 4), dim=-1, start=4, length=0), wide((3, 7), 1, 2, 5)],
        [S((3, 4), 1, 3, 2), S((3, 4), 1, 5, 0), S((3, 4), 1, 0, -1), S((3, 4), 2, 0, 1), S((), 0, 0, 1), S((3,), 0)],
        real=lambda n: S((260, n), 1, 4, 200),
        call=(1, 1, 2),
    ),
    Record(
        "select",
        "Select",
        "view",
        torch.select,
        [S((3, 4), 1, 2), small((4, 3, 8), 1, -1), S((5,), dim=0, index=3), wide((3, 2, 5), 0, 1)],
        [S((3, 4), 1, 4), S((3, 4), 1, -5), S((3, 4), 2, 0), S((), 0, 0), S((3, 4), 0, 1.0), S((3, 4), 0, None)],
        real=lambda n: S((64, 4, n), 1, 2),
        call=(0, -1),
    ),
    Record(
        "index",
        "Index",
        "view",
        operator.getitem,
        [
            S((3, 4), s_[1:, ::2]),
            small((4, 3, 16), s_[1:3, ..., 8:]),
            S((3, 4, 5), s_[None, -1, ..., None, 1::3]),
            S((3, 4), (2, -1)),
            S((3, 4), s_[2:1]),
            S((2, 1, 3, 4), s_[1, 0, :, 1:]),
            wide((5, 4, 6), s_[::2, 1:, 1::2]),
        ],
        [S((3, 4), 3), S((3, 4), (0, 0, 0)), S((3, 4), s_[::-1]), S((3, 4), s_[::0]), S((3,), 0.5), S((), s_[:1])],
        real=lambda n: S((4, 66, n), s_[1:, ::2, 8:]),
        call=(s_[1:, None, 2],),
    ),
    Record(
        "views",
        "Views",
        "view",
        _views,
        [
            S((3, 4), s_[:2], s_[1:], s_[:, 1]),
            small((4, 32), s_[:, 16:24], s_[:, :8]),
            small((5, 3, 4), 3, 0, s_[1:3]),
            S((4, 5), s_[None, 1], s_[2], s_[3:3]),
            S((4, 6), s_[::2, ::3], s_[...], s_[1, 1], s_[1, 1]),
            S((4, 6), s_[0:0], s_[:, 4:], s_[:, :2], s_[1:3]),
            wide((6, 5), s_[:3], s_[2:5]),
        ],
        [S((3, 4), 0, 3), S((3, 4), s_[:1], s_[::-1])],
        overlaps=True,
        real=lambda n: S((260, n), s_[:, 1:], s_[3:]),
        call=(0, s_[:2]),
    ),
    Record(
        "split",
        "Split",
        "view",
        torch.split,
        [
            S((3, 4), [1, 3], 1),
            small((4, 24), 8, -1),
            small((2, 7, 3), [1, 0, 4, 2], dim=1),
            S((9,), 2),
            S((3, 4), 5),
            S((2, 41), 1, 1),
            wide((5, 6), (2, 3)),
        ],
        [S((3, 4), [1, 1]), S((3, 4), [4, -1]), S((3, 4), 0), S((3, 4), -1), S((3, 4), 1, 2), S((), 1), S((3,), 1.5)],
        real=lambda n: S((260, n), 100, 1),
        call=(2, 1),
    ),
    Record(
        "split_with_sizes",
        "SplitWithSizes",
        "view",
        torch.split_with_sizes,
        [S((3, 4), [1, 3], 1), small((4, 24), (16, 0, 8), dim=1), wide((5, 2, 3), [0, 5])],
        [S((3, 4), [1, 1]), S((3, 4), [4, -1]), S((3, 4), []), S((3, 4), 3), S((3, 4), [3], -3), S((), [1])],
        real=lambda n: S((260, n), [1, 0, n - 1], 1),
        call=([1, 3], 1),
    ),
    Record(
        "chunk",
        "Chunk",
        "view",
        torch.chunk,
        [S((3, 4), 2, 1), small((4, 24), 3, dim=-1), S((6, 2), 4), S((2, 3), 7, 1)],
        [S((3, 4), 0), S((3, 4), -2), S((3, 4), 2, 2), S((), 1), S((3, 4), [1, 2]), S((3, 4), 2.0)],
        real=lambda n: S((260, n), 2),
        call=(2, 1),
    ),
    Record(
        "unbind",
        "Unbind",
        "view",
        torch.unbind,
        [S((3, 4)), small((4, 3, 8), 1), S((5,)), S((2, 3, 4), dim=-1), wide((3, 1, 2), 1)],
        [S((3, 4), 2), S(()), S((3, 4), 0.0), S((3, 4), None)],
        real=lambda n: S((66, n, 4), 2),
        call=(1,),
    ),
    Record(
        "tensor_split",
        "TensorSplit",
        "view",
        torch.tensor_split,
        [
            S((3, 4), 3, 1),
            small((4, 24), [8, 16], -1),
            S((7, 2), [5, 2, -1, 99]),
            S((2, 3), 5, dim=1),
            S((3, 6), torch.tensor([1, 4]), 1),
            S((5, 2), torch.tensor(2)),
        ],
        [S((3, 4), 0), S((3, 4), 2, 2), S((), 1), S((3, 4), torch.tensor([1.0])), S((3, 4), [0.5]), S((3, 4))],
        overlaps=True,
        real=lambda n: S((520, n), 2, 1),
        call=([3, 1], 1),
    ),
    Record(
        "cummax",
        "CumMax",
        "scan",
        _either_way(torch.cummax),
        _EXTREMA,
        _SCAN_ERRORS,
        real=lambda n: S((12, n), 1),
        call=(1,),
    ),
    Record(
        "cummin",
        "CumMin",
        "scan",
        _either_way(torch.cummin),
        _EXTREMA,
        _SCAN_ERRORS,
        real=lambda n: S((20, n), 0),
        call=(1,),
    ),
    Record(
        "cumsum",
        "CumSum",
        "scan",
        _either_way(torch.cumsum),
        _SCANS,
        [*_SCAN_ERRORS, S((3,), 0, dtype="float")],
        real=lambda n: S((3, 6, n), 1, reverse=True),
        call=(1,),
    ),
    Record(
        "cumprod",
        "CumProd",
        "scan",
        _either_way(torch.cumprod),
        _SCANS,
        _SCAN_ERRORS,
        near_one,
        real=lambda n: S((n, 12), 0),
        call=(1,),
    ),
    Record(
        "logcumsumexp",
        "LogCumSumExp",
        "scan",
        _either_way(torch.logcumsumexp),
        _SCANS,
        _SCAN_ERRORS,
        real=lambda n: S((3, 5 * n), 1),
        call=(1,),
    ),
    Record(
        "linear_scan",
        "LinearScan",
        "recurrence",
        loop,
        [
            *(
                Sample(s.shapes * 2, *s.args, tiles=s.tiles, reaches=" ".join(s.reaches), **s.kwargs)
                for s in _SCANS[:-1]
            ),
            small([(8,), (2, 9, 8)], 1, reaches="gate"),
            small([(3, 20, 1), (3, 20, 4)], 1, reverse=True, reaches="gate"),
            wide([(), (3, 37)], -1, reaches="wide gate"),
            S([(3, 5), (5,)], 0),
        ],
        [S([(3, 4), (3,)], 0), S([(3, 4)] * 2, 2), S([(), ()], 0), S([(3, 4)] * 2, 1.0), S([(3, 4)] * 2)],
        gated,
        real=lambda n: S([(3, 6, n)] * 2, 1),
        call=(1,),
    ),
    Record(
        "selective_scan",
        "SelectiveScan",
        "selective",
        selective_loop,
        [
            S(selective_shapes(1, 2, 2, 1, optional=False)),
            S(selective_shapes(1, 8, 8, 2), delta_softplus=True, tiles=CHUNKED, reaches="summary"),
            S(selective_shapes(2, 4, 5, 3, 2), return_last_state=True, reverse=True, tiles=CHUNKED),
            S(selective_shapes(1, 3, 6, 2), delta_softplus=True, tiles={**CHUNKED, "wide_from": 0}, reaches="wide"),
        ],
        [S([*selective_shapes(1, 2, 3, 2)[:4], shape]) for shape in [(1, 2, 4), (1, 3, 3)]],
        decaying,
        real=lambda n: S(selective_shapes(1, n // 2, n // 11 + n % 2, 4), delta_softplus=True),
        spread=lambda x, y: (u := torch.stack([y]), u.sigmoid() / 4, x, u.sum(1).sin().repeat(1, 4, 1), y),
    ),
    Record(
        "dist",
        "Dist",
        "distance",
        _dist,
        [
            S([(3, 4), (3, 4)]),
            small([(4, 2, 8), (2, 8)], 3, dim=-1),
            *(cut([(5, 9), (5, 9)], p, reaches="split") for p in (1, 2, 2.5, 0.5, -1.5, inf, -inf)),
            cut([(12, 8), (8,)], reaches="split"),
            small([(3, 1, 5), (4, 1)], 1.5),
            cut([(19, 3), (19, 1)], inf, dim=0, keepdim=True, reaches="split"),
            S([(3, 4, 5), (4, 5)], 1, dim=(0, -1)),
            S([(9, 1, 6), (10, 6)], dim=2, reaches="outer"),
            S([(3, 4), ()], p=-2, keepdim=True),
            S([(), ()], 3),
            wide([(3, 1, 7), (3, 4, 7)], dim=[0, 2]),
        ],
        [
            S([(3, 4), (3,)]),
            S([(3,), (3,)], "fro"),
            S([(3,), (3,)], None),
            S([(3,), (3,)], dim=1),
            S([(3, 4), (4,)], dim=(1, -1)),
            S([(3,), (3,)], dim=0, keepdim=1),
            S([(3,)], 1.0),
            *(S([(0,), (0,)], p) for p in (inf, -inf, -1)),
        ],
        real=lambda n: S([(20, n), (20, n)], 3, dim=1),
        call=(2,),
    ),
    Record(
        "cdist",
        "CDist",
        "distance",
        _cdist,
        [
            S([(3, 4), (2, 4)]),
            S([(8, 8), (16, 8)], 1, tiles={"max_tile": 256}, reaches="outer"),
            *(S([(9, 5), (11, 5)], p, tiles={"max_tile": 256}, reaches="outer") for p in (2, 3, 0.5, inf)),
            S([(2, 1, 3, 5), (3, 4, 5)], 1.5),
            cut([(2, 40), (1, 40)], compute_mode="donot_use_mm_for_euclid_dist", reaches="split"),
            S([(27, 3), (2, 3)]),
            S([(4, 1), (3, 1)], p=3),
            wide([(2, 3, 6), (2, 6)], inf),
            S([(9, 5), (11, 5)], squared=True, tiles={"max_tile": 256}, reaches="outer"),
            S([(2, 9, 40), (12, 40)], tiles=PRODUCTS, reaches="distance distance_gradient"),
            S([(7, 17), (131, 17)], squared=True, tiles=PRODUCTS, reaches="distance distance_gradient"),
        ],
        [
            S([(3, 4), (3, 5)]),
            S([(4,), (3, 4)]),
            S([(2, 3, 4), (3, 3, 4)]),
            S([(3, 4), (3, 4)], -1),
            S([(3, 4), (3, 4)], nan),
            S([(3, 4), (3, 4)], "fro"),
            S([(3, 4), (3, 4)], 2, "fastest"),
        ],
        real=lambda n: S([(24, n // 8), (20, n // 8)], 1),
        call=(2.0,),
    ),
    Record(
        "pdist",
        "PDist",
        "distance",
        _pdist,
        [
            S((4, 3)),
            S((16, 8), 1, tiles={"max_tile": 256}, reaches="outer"),
            *(S((11, 5), p, tiles={"max_tile": 256}, reaches="outer") for p in (2, 3, 0.5, inf)),
            cut((2, 40), reaches="split"),
            S((5, 1), p=1.5),
            wide((5, 6), 3),
            S((6, 3), squared=True),
            S((70, 20), tiles=PRODUCTS, reaches="distance distance_gradient"),
        ],
        [S((3,)), S((2, 3, 4)), S((3, 4), -1), S((3, 4), nan), S((3, 4), "fro")],
        real=lambda n: S((24, n // 8)),
        call=(2.0,),
    ),
    Record(
        "knn",
        "KNN",
        "neighbours",
        nearest,
        [
            S([(3, 4), (5, 4)], 2, reaches="ranking"),
            S([(4, 16), (80, 16)], 3, tiles=SEARCH, reaches="products"),
            S([(5, 3), (150, 3)], 1, tiles=SEARCH, reaches="differences"),
            *(S([(3, 6), (70, 6)], 5, p, tiles=SEARCH, reaches="differences") for p in (1, 3, 0.5)),
            S([(3, 11), (140, 11)], 2, 1.5, tiles=SPLIT, reaches="differences split"),
            S([(2, 1, 2, 2), (2, 40, 2)], 2, squared=True, tiles=SEARCH, reaches="differences"),
            S([(2, 3, 70), (140, 70)], 2, squared=True, tiles=SPLIT, reaches="products split"),
            S([(2, 5), (100, 5)], 17, tiles={"search_span": 32}, reaches="split"),
            S([(3, 1), (4, 1)], k=4),
        ],
        [
            S([(3, 4), (3, 5)], 1),
            S([(3, 4), (4,)], 1),
            S([(2, 3, 4), (3, 3, 4)], 1),
            S([(3, 4), (3, 4)], 4),
            S([(3, 4), (3, 4)], -1),
            S([(3, 4), (3, 4)], 1.0),
            S([(3, 4), (3, 4)], 1, -1),
            S([(3, 4), (3, 4)], 1, nan),
            S([(3, 4), (3, 4)], 1, "fro"),
        ],
        real=lambda n: S([(6, n // 8), (n, n // 8)], 3),
        call=(2,),
    ),
    Record(
        "farthest_points",
        None,
        "sampling",
        farthest,
        [S((5, 3), 3, reaches="farthest"), S((2, 24, 4), 5, start=1), S((2, 1, 9, 11), k=9)],
        [S((5,), 2), S((5, 3), 2.0)],
        real=lambda n: S((2, n, 3), 4),
    ),
    Record(
        "diagonal_backward",
        None,
        "embedding",
        aten.diagonal_backward,
        [
            S((3,), (3, 4), 1, 0, 1),
            small((2, 6), [8, 2, 8], -2, 2, 0),
            S((0,), input_sizes=(3, 4), offset=4, dim1=0, dim2=1),
            S((1,), (1, 1), 0, 0, 1),
            wide((3, 3), torch.Size([4, 3, 5]), 2, 0, -1),
        ],
        [S((2,), (3, 4), 0, 0, 1), S((3,), (3, 4), 0, 1, 1), S((3,), (3, 4), 0, 0, 2), S((3,), (3, -4), 0, 0, 1)],
        real=lambda n: S((260,), (260, n), 0, 0, 1),
    ),
    Record(
        "slice_backward",
        None,
        "embedding",
        aten.slice_backward,
        [S((3, 2), (3, 4), 1, 1, 3, 1), small((4, 8), (4, 24), -1, 8, 16, 1), wide((3, 4), (8, 4), 0, 1, 2**63 - 1, 3)],
        [S((3, 3), (3, 4), 1, 1, 3, 1), S((3, 2), (3, 4), 1, 1, 3, 0), S((3, 2), (3, 4), 2, 1, 3, 1)],
        real=lambda n: S((130, n), (260, n), 0, 0, 260, 2),
    ),
    Record(
        "select_backward",
        None,
        "embedding",
        aten.select_backward,
        [S((3,), (3, 4), 1, 2), small((4, 8), (4, 3, 8), 1, -1), S((), (5,), 0, 3), wide((2, 5), (3, 2, 5), 0, 1)],
        [S((2,), (3, 4), 1, 2), S((3,), (3, 4), 1, 4), S((3,), (3, 4), 2, 0)],
        real=lambda n: S((64, n), (64, 4, n), 1, 2),
    ),
    Record(
        "cummaxmin_backward",
        None,
        "scatter",
        aten.cummaxmin_backward,
        [
            S([(3, 4)] * 3, 1),
            small([(2, 8, 8)] * 3, 1, reaches="columns"),
            cut([(75,)] * 3, -1, reaches="chunks"),
            S([()] * 3, 0),
            wide([(2, 13, 3)] * 3, 1),
        ],
        [],
        scattered,
        real=lambda n: S([(12, n)] * 3, 1),
    ),
]
BY_NAME = {record.name: record for record in RECORDS}


def backends_of(record):
    return ("triton", "portable", "numpy") if record.family in ("view", "embedding") else ("triton",)
