"""What is particular to the views, on each backend."""

import pytest
import torch
from numpy import int64, s_
from records import BY_NAME, RECORDS, Sample, check, doubles
from support import LAYOUTS, as_tuple, assert_accurate, assert_same_bits, thinned

import tritongrad

pytestmark = pytest.mark.parametrize("backend", ["triton", "portable", "numpy"])
VIEWS = [record for record in RECORDS if record.family == "view"]
PROTECTED = ("split", "split_with_sizes", "chunk", "unbind")


def _leaf(rig, *shape):
    return torch.randn(shape, device=rig.device, requires_grad=True)


@pytest.mark.parametrize("record", [record for record in VIEWS if record.name not in PROTECTED], ids=str)
@pytest.mark.parametrize("keep", ["base", "view", "both"])
def test_writing_to_a_view_reaches_the_base_and_its_gradient(record, keep, rig):
    def program(op, x, scale):
        base = x * 1
        view = as_tuple(record.samples[0](op, [base]))[0]
        view.mul_(scale).add_(0.5)
        loss = (base**2).sum() * (keep != "view") + ((view**3).sum() if keep != "base" else 0)
        del view
        return base, *torch.autograd.grad(loss, (x, scale))

    leaves = _leaf(rig, 3, 4), _leaf(rig)
    for found, expected in zip(program(record.op, *leaves), program(record.reference, *doubles(leaves)), strict=True):
        assert_accurate(found, expected)


@pytest.mark.parametrize("record", VIEWS, ids=str)
def test_refused_writes(record, rig):
    x = _leaf(rig, 3, 4)
    with pytest.raises(RuntimeError, match=r"leaf Variable|multiple views"):
        as_tuple(record.samples[0](record.op, [x]))[0].add_(1)
    if record.name in PROTECTED:
        with pytest.raises(RuntimeError, match="multiple views"):
            record.samples[0](record.op, [x * 1])[0].add_(1)


def test_unused_and_empty_pieces(rig):
    x = _leaf(rig, 5)
    tritongrad.split(x, [1, 0, 2, 2])[2].sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0, 0] and rig.work


@pytest.mark.parametrize("name", [*PROTECTED, "tensor_split", "views"])
@pytest.mark.parametrize("used", [0, 1])
def test_only_one_piece_is_used(name, used, rig):
    record = BY_NAME[name]
    sample = record.samples[0]
    check(record, sample, record.operands(sample, torch.float32, rig.device), rig, use=lambda at: at == used)


@pytest.mark.parametrize(
    "name, sample",
    thinned(
        [
            ("unbind", Sample((2, 2051), 1)),
            ("split", Sample((4000, 2), [1, 0, 3] * 1000)),
            ("views", Sample((1500, 2), *range(1499, -1, -1))),
        ],
        2,
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_thousands_of_pieces(name, sample, rig):
    record = BY_NAME[name]
    check(record, sample, record.operands(sample, torch.float32, rig.device), rig, use=lambda at: at % 7 != 3)


@pytest.mark.parametrize("lengths", [[1, 2, 40000], [40000, 3], [1, 40000, 2]], ids=str)
def test_a_long_unused_piece_is_left_to_a_fill(lengths, rig):
    sample = Sample((2, sum(lengths)), lengths, 1)
    check(BY_NAME["split"], sample, [_leaf(rig, *sample.shapes[0])], rig, use=lambda at: lengths[at] < 9)
    assert rig.backend != "triton" or rig.work[0].kernel.function.__name__ == "fill_kernel"


def test_each_piece_may_have_its_own_layout(rig):
    layouts = iter(LAYOUTS.values())
    sample = Sample((3, 2 * len(LAYOUTS), 6), 2, 1)
    check(BY_NAME["split"], sample, [_leaf(rig, *sample.shapes[0])], rig, lay=lambda grad: next(layouts)(grad))


@pytest.mark.parametrize("dim", thinned(range(4), 2))
@pytest.mark.parametrize("shape, layout", [((4, 4, 4, 4), torch.channels_last), ((4,) * 5, torch.channels_last_3d)])
def test_split_keeps_channels_last_gradients(dim, shape, layout, rig):
    x = _leaf(rig, *shape)
    incoming = [torch.randn_like(piece, memory_format=layout) for piece in x.split(2, dim)]
    grads = [torch.autograd.grad(split(x, 2, dim), x, incoming)[0] for split in (tritongrad.split, torch.split)]
    assert grads[0].stride() == grads[1].stride() and torch.equal(*grads) and rig.work


@pytest.mark.parametrize("record", VIEWS, ids=str)
def test_gradients_are_row_major_and_keep_every_bit(record, rig):
    x = _leaf(rig, 4, 3).t()
    piece = as_tuple(record.samples[0](record.op, [x]))[0]
    pool = torch.tensor([-(2**31), 1, 0x7F800001, 0x7FC00123, 0x7F800000], dtype=torch.int32, device=rig.device)
    incoming = pool[torch.arange(piece.numel()) % 5].view(torch.float32).view(piece.shape)
    (grad,) = torch.autograd.grad(piece, x, incoming)
    assert grad.is_contiguous() and rig.work
    assert_same_bits(as_tuple(record.samples[0](record.reference, [grad]))[0], incoming)


@pytest.mark.parametrize("key", [s_[...], s_[0:9], ()], ids=str)
def test_a_view_of_everything_leaves_the_incoming_gradient_alone(key, rig):
    x = _leaf(rig, 3, 4)
    incoming = torch.ones_like(x[key])
    for _ in range(2):
        tritongrad.index(x, key).backward(incoming)
    assert incoming.unique().tolist() == [1] and x.grad.unique().tolist() == [2]


def test_a_basic_index_is_one_node(rig):
    x = _leaf(rig, 3, 4)
    view = tritongrad.index(x, s_[1:, ::2])
    assert view.grad_fn.next_functions[0][0].variable is x


@pytest.mark.parametrize(
    "key",
    [True, False, [0, 2], torch.tensor(1), torch.tensor([True, False, True]), s_[:, [3, 1]], s_[torch.tensor(1) :]],
    ids=str,
)
def test_other_keys_go_to_torch(key, rig):
    x = _leaf(rig, 3, 4)
    check(BY_NAME["index"], Sample([], key), [x], rig, idle=True)
    check(BY_NAME["views"], Sample([], 0, key), [x], rig, idle=True)
    assert not rig.work


@pytest.mark.parametrize(
    "name, sample",
    [
        ("select", Sample([], int64(1), int64(-2))),
        ("narrow", Sample([], int64(1), int64(-3), int64(2))),
        ("narrow", Sample([], 1, torch.tensor(1), 2)),
        ("diagonal", Sample([], int64(1))),
        ("index", Sample([], s_[int64(1) :, :: int64(2)])),
        ("index", Sample([], s_[-(2**62) : 2**62, :: 2**40])),
        ("split", Sample([], [int64(1), int64(3)], int64(1))),
        ("split", Sample([], torch.Size([1, 3]), 1)),
        ("chunk", Sample([], int64(2), torch.tensor(1))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_integers_of_other_types(name, sample, rig):
    check(BY_NAME[name], sample, [_leaf(rig, 3, 4)], rig, idle=True)


def test_the_caller_may_change_a_list_of_sizes_afterwards(rig):
    x, sizes = _leaf(rig, 3, 4), [1, 3]
    piece = tritongrad.split(x, sizes, 1)[1]
    sizes.reverse()
    piece.backward(torch.ones_like(piece))
    assert x.grad.tolist() == [[0, 1, 1, 1]] * 3


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8])
def test_raw_gradients_of_integers(dtype, rig):
    grad = torch.tensor([1, 0, 7], device=rig.device).to(dtype)
    assert torch.equal(tritongrad.diagonal_backward(grad, (3, 3), 0, 0, 1), grad.diag()) and rig.work


def test_raw_gradients_broadcast_and_differentiate_as_torchs(rig):
    grad = _leaf(rig, 3)
    assert torch.autograd.gradcheck(tritongrad.diagonal_backward, (grad.double(), (3, 4), 1, 0, 1))
    row = tritongrad.slice_backward(grad.detach(), (4, 3), 0, 1, 3, 1)
    assert torch.equal(row, torch.ops.aten.slice_backward(grad.detach(), (4, 3), 0, 1, 3, 1))
