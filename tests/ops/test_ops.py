"""What holds for every op, checked over the records."""

import inspect

import pytest
import torch
from records import RECORDS, Sample, backends_of, check, doubles
from support import FLOATS, LAYOUTS, as_tuple, assert_accurate, assert_same_bits, name_of, thinned
from torch.autograd import forward_ad

import tritongrad

DIFFERENTIABLE = [record for record in RECORDS if record.function]


def cases(records, variations, few=None):
    """Each record with each backend and each of `variations(record)`, of which `few` are kept for compiled kernels."""
    chosen = []
    for record in records:
        for backend in backends_of(record):
            each = list(variations(record))
            for variation in thinned(each, few(record)) if few and backend == "triton" else each:
                label = "-".join(name_of(part) or str(part) for part in (record, backend, *variation))
                chosen.append(pytest.param(record, backend, *variation, id=label))
    return chosen


def once(records):
    return pytest.mark.parametrize("record, backend", cases(records, lambda record: [()]))


def first(record, rig, dtype=torch.float32):
    return record.samples[0], record.operands(record.samples[0], dtype, rig.device)


def floating(outputs):
    return tuple(output for output in as_tuple(outputs) if output.dtype != torch.int64)


def test_every_public_op_has_a_record():
    controls = {"compat", "distributed", "enabled", "nn", "record", "routing", "strided"}
    controls |= {"patch", "unpatch", "compare", "Call", "Calls"}
    covered = {name for record in RECORDS for name in (record.name, record.function) if name}
    assert covered | {"chamfer"} == set(tritongrad.__all__) - controls


def _samples_and_dtypes(record):
    """Every dtype for the first samples, and one in turn for the others. The turns differ from op to op."""
    turn = RECORDS.index(record)
    each = [FLOATS if at < 2 else [FLOATS[(at + turn) % 4]] for at in range(len(record.samples))]
    return [(at, dtype) for at, dtypes in enumerate(each) for dtype in dtypes]


@pytest.mark.parametrize(
    "record, backend, at, dtype", cases(RECORDS, _samples_and_dtypes, lambda record: len(record.samples) // 3 + 1)
)
def test_values_and_gradients(record, at, dtype, rig, tune):
    sample = record.samples[at]
    tune(**sample.tiles)
    check(record, sample, record.operands(sample, dtype, rig.device), rig)


def _layouts(record):
    odd = list(LAYOUTS)[1:]
    pairs = [*zip(odd, odd[1:] + odd[:1], strict=True), *(("dense", layout) for layout in odd), ("misaligned", "dense")]
    # Neither the layout of a view's input nor an incoming gradient that is never asked for reaches a kernel.
    pairs = pairs[: len(odd)] if record.family in ("view", "embedding", "scatter") else pairs
    return [(*pair, FLOATS[at % 2]) for at, pair in enumerate(pairs[::-1])]


@pytest.mark.parametrize("record, backend, given, incoming, dtype", cases(RECORDS, _layouts, lambda record: 1))
def test_layouts(record, given, incoming, dtype, rig, tune):
    sample = record.samples[1]
    tune(**sample.tiles)
    sample = Sample(sample.shapes, *sample.args, **sample.kwargs)  # the schedule may follow the layout
    check(record, sample, record.operands(sample, dtype, rig.device, given), rig, lay=LAYOUTS[incoming])


@once(DIFFERENTIABLE)
def test_function_takes_the_arguments_in_order_and_skips_the_size_rule(record, rig):
    apply = getattr(tritongrad, record.function).apply
    assert issubclass(getattr(tritongrad, record.function), torch.autograd.Function)
    names = [name for name in inspect.signature(record.op).parameters if name not in ("out", "named")]
    assert list(inspect.signature(apply).parameters) == names
    with tritongrad.routing("auto"):
        check(record, *first(record, rig), rig, op=apply)


@pytest.mark.parametrize("record", DIFFERENTIABLE, ids=str)
def test_function_and_module_pass_on_every_argument(record):
    for sample in record.samples:
        operands = [x.detach() for x in record.operands(sample, torch.float32, "cpu")]
        module = getattr(tritongrad.nn, record.function)(*sample.args, **sample.kwargs)
        with tritongrad.routing("never"):
            results = [sample(record.op, operands), sample(getattr(tritongrad, record.function).apply, operands)]
            results.append(module(*operands))
        for result in results:
            torch.testing.assert_close(result, sample(record.reference, operands), rtol=1e-4, atol=1e-4)


@once(DIFFERENTIABLE)
def test_module(record, rig):
    sample, operands = first(record, rig)
    module = getattr(tritongrad.nn, record.function)(*sample.args, **sample.kwargs)
    check(record, sample, operands, rig, op=lambda *args, **kwargs: module(*operands))


@pytest.mark.parametrize("record", [record for record in DIFFERENTIABLE if record.family != "view"], ids=str)
def test_without_a_gradient(record, rig):
    sample, operands = first(record, rig)
    check(record, sample, [x.detach() for x in operands], rig)
    with torch.inference_mode():
        check(record, sample, [x.clone() for x in operands], rig)


@once(RECORDS)
def test_results_are_typed_laid_out_and_aliased_as_torchs(record, rig):
    sample, operands = first(record, rig)
    ours, theirs = sample(record.op, operands), sample(record.reference, operands)
    assert type(ours) is type(theirs)
    for output, expected in zip(as_tuple(ours), as_tuple(theirs), strict=True):
        for describe in (type, torch.Tensor.stride, torch.Tensor.storage_offset, lambda x: (x.dtype, x.device)):
            assert describe(output) == describe(expected)
        if record.family == "view":
            assert output._base is operands[0] and output.data_ptr() == expected.data_ptr()
        else:
            assert all(output.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for x in operands)


@once(DIFFERENTIABLE)
def test_gradcheck(record, rig):
    sample, operands = first(record, rig, torch.float64)

    def function(*operands):
        return floating(sample(record.op, operands))

    assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
    assert rig.work
    assert torch.autograd.gradgradcheck(function, operands, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize(
    "record, at", [(r, at) for r in DIFFERENTIABLE for at in thinned(range(len(r.samples)), 1)], ids=str
)
def test_second_derivatives(record, at, rig):
    """The formulas behind `create_graph` are plain torch, so they are compared with torch's own on every sample."""
    sample = record.samples[at]
    operands = record.operands(sample, torch.float64, rig.device)
    incoming = [record.incoming(output).requires_grad_() for output in floating(sample(record.op, operands))]
    weights = [torch.randn_like(x) for x in operands]

    def derivatives(function, operands, incoming, weights):
        grads = torch.autograd.grad(floating(sample(function, operands)), operands, incoming, create_graph=True)
        total = sum((grad * weight).sum() for grad, weight in zip(grads, weights, strict=True))
        return *grads, *torch.autograd.grad(total, [*operands, *incoming], materialize_grads=True)

    expected = derivatives(_twice_differentiable(record), *map(doubles, (operands, incoming, weights)))
    torch.testing.assert_close(derivatives(record.op, operands, incoming, weights), expected, check_device=False)


def _twice_differentiable(record):
    """torch's cdist and pdist have no second derivative."""

    def cdist(a, b, p=2, compute_mode=None, squared=False):
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1) ** (1 + squared)

    def pdist(x, p=2, squared=False):
        low, high = torch.triu_indices(len(x), len(x), 1)
        return torch.linalg.vector_norm(x[low] - x[high], p, -1) ** (1 + squared)

    return {"cdist": cdist, "pdist": pdist}.get(record.name, record.reference)


def _gradients(record, sample, operands, function=None):
    outputs = floating(sample(function or record.op, operands))
    return lambda incoming, **options: torch.autograd.grad(outputs, operands, incoming, retain_graph=True, **options)


@pytest.mark.parametrize(
    "record, backend, kind", cases(DIFFERENTIABLE, lambda record: [("negated",), ("zero",), ("batched",), ("dual",)])
)
def test_incoming_gradients_that_are_more_than_their_memory(record, kind, rig):
    sample, operands = first(record, rig)
    ours, theirs = _gradients(record, sample, operands), _gradients(record, sample, doubles(operands), record.reference)
    incoming, second = ([record.incoming(x) for x in floating(sample(record.op, operands))] for _ in range(2))
    if kind == "negated":
        grads = ours([torch.complex(grad, -grad).conj().imag for grad in incoming])
    elif kind == "zero":
        incoming = [torch.zeros_like(grad) for grad in incoming]
        grads = ours([torch._efficientzerotensor(grad.shape, device=grad.device) for grad in incoming])
    elif kind == "batched":
        stacked = [torch.stack(pair) for pair in zip(second, incoming, strict=True)]
        grads = [grad[1] for grad in ours(stacked, is_grads_batched=True)]
        torch.testing.assert_close([grad[1] for grad in torch.vmap(ours)(stacked)], grads)
    else:
        with forward_ad.dual_level():
            duals = ours([forward_ad.make_dual(*pair) for pair in zip(second, incoming, strict=True)])
            grads = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    for grad, expected in zip(grads, theirs(doubles(incoming)), strict=True):
        assert_accurate(grad.clone(), expected)


_REAL_ONLY = "cummax", "cummin", "selective_scan", "cdist", "pdist", "knn", "farthest_points", "cummaxmin_backward"


@once([record for record in RECORDS if record.name not in _REAL_ONLY])
def test_complex_operands_and_conjugate_gradients(record, rig):
    sample = record.samples[0]
    plain = [torch.randn(shape, dtype=torch.complex64, device=rig.device) for shape in sample.shapes]
    for operands in (plain, [x.conj() for x in plain]):
        torch.testing.assert_close(sample(record.op, operands), sample(record.reference, operands))
        leaves = [x.detach().requires_grad_() for x in operands]
        incoming = [torch.randn_like(x).conj() for x in as_tuple(sample(record.reference, operands))]
        grads = [_gradients(record, sample, leaves, function)(incoming) for function in (record.op, record.reference)]
        torch.testing.assert_close(*grads)


def outcome(sample, function, operands):
    """The results and the gradients of their sum, or the type of the exception."""
    try:
        outputs = as_tuple(sample(function, operands))
        leaves = [x for x in operands if x.requires_grad]
        losses = [output.sum() for output in outputs if output.requires_grad]
        return [*outputs, *(torch.autograd.grad(losses, leaves) if losses else ())]
    except Exception as error:
        return type(error)


def assert_same_outcome(record, sample, operands):
    ours, theirs = outcome(sample, record.op, operands), outcome(sample, record.reference, operands)
    if isinstance(ours, type) or isinstance(theirs, type):
        assert ours is theirs
    else:
        assert list(map(type, ours)) == list(map(type, theirs))
        torch.testing.assert_close(ours, theirs)


class Tagged(torch.Tensor):
    pass


_UNCOVERED = {
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: x.as_subclass(Tagged),
    "negated": lambda x: torch.complex(x, -x).conj().imag if x.is_floating_point() else x,
    "complex": lambda x: torch.complex(x, x) if x.is_floating_point() else x,
}


@pytest.mark.parametrize("kind", _UNCOVERED)
@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_what_no_kernel_covers_goes_to_torch(record, kind, rig):
    sample, operands = first(record, rig)
    operands = [_UNCOVERED[kind](x.detach()).requires_grad_(x.requires_grad) for x in operands]
    if (kind == "sparse" and not record.in_torch) or (kind == "complex" and record.family in ("selective", "sampling")):
        assert issubclass(outcome(sample, record.op, operands), RuntimeError)
    else:
        assert_same_outcome(record, sample, operands)
    assert bool(rig.work) == (record.family == "recurrence" and kind in ("complex", "negated"))  # which it does cover


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=name_of)
@pytest.mark.parametrize("record", [r for r in DIFFERENTIABLE if r.name not in ("cummax", "cummin")], ids=str)
def test_integers_behave_as_in_torch(record, dtype, rig):
    sample, operands = first(record, rig)
    operands = [(x.detach().abs() * 2).to(dtype) for x in operands]
    if record.family in ("recurrence", "selective", "neighbours"):
        assert outcome(sample, record.op, operands) is RuntimeError
    else:
        assert_same_outcome(record, sample, operands)


@once(DIFFERENTIABLE)
def test_empty_and_scalar_operands(record, rig):
    sample = record.samples[0]
    rows = 1 if record.name == "pdist" else 0  # with no rows at all, torch's own backward crashes the process
    for emptied in (lambda shape: (rows, *shape[1:]), lambda shape: (*shape[:-1], 0), lambda shape: ()):
        operands = [torch.ones(emptied(shape), device=rig.device, requires_grad=True) for shape in sample.shapes]
        assert_same_outcome(record, sample, operands)


@pytest.mark.parametrize("record, at", [(r, at) for r in RECORDS for at in range(len(r.errors))], ids=str)
def test_errors_are_torchs_and_come_before_any_launch(record, at, rig):
    sample = record.errors[at]
    operands = record.operands(sample, torch.float32, rig.device)
    expected = outcome(sample, record.reference, operands)
    assert isinstance(expected, type)
    for function in [record.op] + ([getattr(tritongrad, record.function).apply] if record.function else []):
        with pytest.raises(expected) as caught:
            sample(function, operands)
        assert caught.type is expected
    assert not rig.work


@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_an_operand_must_be_a_tensor(record, rig):
    sample, operands = first(record, rig)
    if record.family in ("recurrence", "selective", "neighbours"):
        assert {outcome(sample, record.op, [operands[0], bad, *operands[2:]]) for bad in (None, 1.5)} == {TypeError}
        return
    for bad in (None, 1.5):
        with pytest.raises((TypeError, AttributeError, RuntimeError)) as expected:
            sample(record.reference, [bad, *operands[1:]])
        with pytest.raises(expected.type):
            sample(record.op, [bad, *operands[1:]])


_KEYWORDS = {
    "diagonal": [{"input": 0, "offset": 1, "dim1": 1, "dim2": 0}],
    "narrow": [{"input": 0, "dim": 1, "start": 1, "length": 2}, {"x": 0, "axis": 1, "start": 1, "length": 2}],
    "select": [{"input": 0, "dim": 1, "index": 2}, {"a": 0, "axis": 1, "index": 2}],
    "split": [{"tensor": 0, "split_size_or_sections": [1, 3], "dim": 1}],
    "split_with_sizes": [{"input": 0, "split_sizes": [1, 3], "axis": 1}],
    "chunk": [{"input": 0, "chunks": 2, "axis": 1}],
    "unbind": [{"input": 0, "axis": 0}],
    "tensor_split": [
        {"input": 0, "sections": 3, "axis": 1},
        {"input": 0, "indices": [2, 3], "dim": 1},
        {"input": 0, "tensor_indices_or_sections": torch.tensor([2, 3]), "dim": 1},
    ],
    **{name: [{"input": 0, "axis": 1}, {"x": 0, "dim": 1}] for name in ("cummax", "cummin", "logcumsumexp")},
    **{name: [{"input": 0, "axis": 1, "dtype": None, "out": None}] for name in ("cumsum", "cumprod")},
    "dist": [{"input": 0, "other": 0, "p": 2}, {"x1": 0, "x2": 0}],
    "cdist": [{"x1": 0, "x2": 0, "p": 2.0, "compute_mode": "use_mm_for_euclid_dist"}],
    "pdist": [{"input": 0, "p": 2}],
}
"""The leading zeros stand for the operands."""


@pytest.mark.parametrize("record", [record for record in RECORDS if record.name in _KEYWORDS], ids=str)
def test_keywords_are_torchs(record, rig):
    _, operands = first(record, rig)
    for keywords in _KEYWORDS[record.name]:
        keywords = {**keywords, **dict(zip(keywords, operands, strict=False))}
        torch.testing.assert_close(record.op(**keywords), getattr(torch, record.name)(**keywords))
        with pytest.raises(TypeError):
            record.op(**keywords, unknown=1)
        if "axis" in keywords:
            with pytest.raises(TypeError):
                record.op(**keywords, dim=0)


@pytest.mark.parametrize("record", [record for record in RECORDS if record.family == "scan"], ids=str)
def test_out(record, rig):
    _, (x,) = first(record, rig)
    expected = getattr(torch, record.name)(x.detach(), 1)
    buffers = tuple(each.new_empty(0) for each in as_tuple(expected))
    out = buffers if len(buffers) > 1 else buffers[0]
    result = record.op(x.detach(), 1, out=out)
    assert type(result) is type(getattr(torch, record.name)(x.detach(), 1, out=out))
    for each, buffer, wanted in zip(as_tuple(result), buffers, as_tuple(expected), strict=True):
        assert each is buffer
        assert_same_bits(each, wanted)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        record.op(x, 1, out=out)
    with pytest.raises(TypeError, match="reverse"):
        record.op(x.detach(), 1, out=out, reverse=True)


@once(DIFFERENTIABLE)
def test_backward_may_run_twice_and_accumulates(record, rig):
    sample, operands = first(record, rig)
    outputs = floating(sample(record.op, operands))
    incoming = [record.incoming(output) for output in outputs]
    kept = [grad.clone() for grad in incoming]
    torch.autograd.backward(outputs, incoming, retain_graph=True)
    single = [x.grad.clone() for x in operands]
    torch.autograd.backward(outputs, incoming)
    assert rig.work
    torch.testing.assert_close([x.grad for x in operands], [2 * grad for grad in single], rtol=0, atol=0)
    torch.testing.assert_close(incoming, kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    "record", [r for r in RECORDS if r.family in ("scan", "recurrence", "selective", "distance", "neighbours")], ids=str
)
@pytest.mark.parametrize("victim", ["input", "output"])
def test_a_write_before_backward_is_refused_or_harmless(record, victim, rig):
    sample, leaves = first(record, rig)
    operands = [x.clone() for x in leaves]
    (output,) = floating(sample(record.op, operands))
    incoming = [record.incoming(output)]
    expected = _gradients(record, sample, doubles(leaves), record.reference)(doubles(incoming))
    (operands[0] if victim == "input" else output).add_(1)
    try:
        grads = torch.autograd.grad(output, leaves, incoming)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        assert record.name not in ("cummax", "cummin", "cumsum")
    else:
        for grad, wanted in zip(grads, expected, strict=True):
            assert_accurate(grad, wanted)
