"""split, split_with_sizes, chunk, unbind and tensor_split."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import gate, memo, private
from tritongrad._runtime.arguments import is_int, numpy_keywords
from tritongrad._runtime.checks import Verdict
from tritongrad._runtime.gate import Op, route
from tritongrad._runtime.layout import Ints, dense_strides
from tritongrad._runtime.plan import Buffer, Pass
from tritongrad._views import regions, rules
from tritongrad._views.single import SingleView, view_op
from tritongrad.distributed import _hooks as hooks
from tritongrad.strided._registry import backend_for

Pieces = tuple[Tensor, ...]


class _Partition(gate.RoutedFunction):
    """Pieces that cover a dim in order, under one node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Callable[..., Pieces], tuple[Any, ...], tuple[Any, ...]]) -> Pieces:
        take, args, ctx.cut = call
        ctx.set_materialize_grads(False)
        return tuple(take(x, *args))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        used = [grad for grad in grads if grad is not None]
        if not used:
            return None, None
        present = None if len(used) == len(grads) else tuple([grad is not None for grad in grads])
        if join := memo.gradient_pass((_prepare_join, *ctx.cut, present), *used):
            return join(*used)[0], None
        shape, dim, lengths = ctx.cut
        return _join_differentiably(shape, dim, lengths, grads, used[0]), None


def _prepare_join(shape: Ints, dim: int, lengths: Ints, present: tuple[bool, ...] | None, *used: Tensor) -> Pass:
    """`present` says which pieces have a gradient, unless all do."""
    rest = iter(used)
    pieces = used if present is None else [next(rest) if there else None for there in present]
    buffer = _buffer(shape, used[0].dtype, _channels_last(shape, used))
    return backend_for(used[0].device)._joining(buffer, dim, lengths, pieces)


def _channels_last(shape: Ints, grads: Sequence[Tensor]) -> bool:
    """Channels-last gradients stay so, as they do through torch.cat."""
    if len(shape) not in (4, 5) or grads[0].ndim != len(shape):
        return False
    telling = [grad for grad in grads if grad.size(1) > 1] or grads
    return all(grad.stride(1) == 1 < grad.stride(-1) for grad in telling)


def _buffer(shape: Ints, dtype: torch.dtype, channels_last: bool) -> Buffer:
    if not channels_last:
        return shape, dense_strides(shape), dtype
    batch, *space, channels = dense_strides((shape[0], *shape[2:], shape[1]))
    return shape, (batch, channels, *space), dtype


def _join_differentiably(
    shape: Sequence[int], dim: int, lengths: Sequence[int], grads: Sequence[Tensor | None], like: Tensor
) -> Tensor:
    parts = []
    for length, grad in zip(lengths, grads, strict=True):
        part = (*shape[:dim], length, *shape[dim + 1 :])
        parts.append(like.new_zeros(part) if grad is None else grad if grad.ndim == len(shape) else grad.unsqueeze(dim))
    return torch.cat(parts, dim)


def _choose_partition(count: Callable[[int, Any], int], sized: bool, x: Tensor, *args: Any) -> Verdict:
    how, dim, shape = args[0], args[-1], x.shape
    listed = isinstance(how, (list, tuple))
    numbers = (*how, dim) if listed else args
    if not ({int}.issuperset(map(type, numbers)) or all(map(is_int, numbers))) or not -len(shape) <= dim < len(shape):
        return rules.NOT_INTEGERS
    pieces = max(len(how) if listed else count(shape[dim], int(how)), 1)
    # torch's backward is one cat. That is slow for pieces narrower than a few sectors, and otherwise loses only where a
    # piece is unused or misaligned. So wide pieces must be large enough to hide our extra host time for each.
    narrow = math.prod(shape[dim:]) * x.itemsize < 64 * pieces
    return rules.choose_view(sized, x, weight=min(1, 32 / pieces) if narrow else 4 / (12 + pieces))


def _partition_op(name: str, function: type[_Partition], take: Callable[..., Pieces], count: Callable[..., int]) -> Op:
    """`count(size, first argument)` estimates the number of pieces where the arguments do not list them."""
    apply = private.bare_apply(function)

    def bind(x: Tensor, *args: Any) -> Callable[[Tensor], Pieces]:
        checked = private.under_function_modes((), take, x, *args)  # torch checks the arguments
        dim = int(args[-1]) % x.ndim
        lengths = (1,) * len(checked) if take is torch.unbind else tuple([piece.size(dim) for piece in checked])
        args = tuple(tuple(each) if isinstance(each, list) else each for each in args)  # the caller may change a list
        call = take, args, (tuple(x.shape), dim, lengths)

        def run(x: Tensor) -> Pieces:
            if private.view_rights(x) is None:
                return take(x, *args)
            pieces = apply(x, call)
            private.protect(pieces)
            return pieces

        return run

    choose = functools.partial(_choose_partition, count)
    sharded = hooks.partition(take)
    return Op(name, take, gate.running(bind), choose, sharded=sharded, bind=bind, least_bytes=rules.LEAST_BYTES)


class Split(_Partition):
    """`split` without the size rule."""

    @staticmethod
    def apply(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
        return route(_SPLIT, (tensor, split_size_or_sections, dim), True)


class SplitWithSizes(_Partition):
    """`split_with_sizes` without the size rule."""

    @staticmethod
    def apply(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
        return route(_SPLIT_WITH_SIZES, (input, split_sizes, dim), True)


class Chunk(_Partition):
    """`chunk` without the size rule."""

    @staticmethod
    def apply(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
        return route(_CHUNK, (input, chunks, dim), True)


class Unbind(_Partition):
    """`unbind` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int = 0) -> Pieces:
        return route(_UNBIND, (input, dim), True)


class TensorSplit(SingleView):
    """`tensor_split` without the size rule.

    Its pieces may overlap and may be written in place, which autograd cannot track for the outputs of one node. So each
    piece is a slice with a node of its own, and they share a gradient by fusion.
    """

    @staticmethod
    def apply(input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0) -> Pieces:
        return route(_TENSOR_SPLIT, (input, indices_or_sections, dim), True)


_bind_piece: Any = view_op("tensor_split", TensorSplit, torch.ops.aten.slice.Tensor, regions.of_slice).bind


def _bind_tensor_split(x: Tensor, how: int | Sequence[int] | Tensor, dim: int) -> Callable[[Tensor], Pieces]:
    count = len(torch.tensor_split(x.detach(), how, dim))  # torch checks the arguments
    cuts: Any = how.tolist() if isinstance(how, Tensor) else how
    if is_int(cuts):
        size, extra = divmod(x.size(dim), count)
        cuts = [at * size + min(at, extra) for at in range(1, count)]
    spans = list(zip([0, *cuts], [*cuts, None], strict=True))
    if count > 4:  # the memo weighs a call by its arguments, which may be one number for any number of pieces
        return lambda x: tuple([_bind_piece(x, dim, *span, 1)(x) for span in spans])
    runs = [_bind_piece(x, dim, *span, 1) for span in spans]
    return lambda x: tuple([run(x) for run in runs])


def _choose_tensor_split(sized: bool, x: Tensor, how: Any, dim: Any) -> Verdict:
    listed = isinstance(how, (list, tuple)) and all(map(is_int, how))
    if is_int(dim) and (listed or is_int(how) or type(how) is Tensor):
        return rules.choose_view(sized, x)
    return rules.NOT_INTEGERS


_SPLIT = _partition_op("split", Split, torch.split, lambda size, each: size // max(each, 1))
_SPLIT_WITH_SIZES = _partition_op("split_with_sizes", SplitWithSizes, torch.split_with_sizes, min)
_CHUNK = _partition_op("chunk", Chunk, torch.chunk, min)
_UNBIND = _partition_op("unbind", Unbind, torch.unbind, lambda size, dim: size)
_TENSOR_SPLIT = Op(
    "tensor_split",
    torch.tensor_split,
    gate.running(_bind_tensor_split),
    _choose_tensor_split,
    sharded=hooks.partition(torch.tensor_split),
    bind=_bind_tensor_split,
    least_bytes=rules.LEAST_BYTES,
)


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
    """`torch.split`: views of pieces along `dim`, of one size or of the listed sizes."""
    return route(_SPLIT, (tensor, split_size_or_sections, dim))


@numpy_keywords
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    """`torch.split_with_sizes`: views of pieces of the listed sizes along `dim`."""
    return route(_SPLIT_WITH_SIZES, (input, split_sizes, dim))


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
    """`torch.chunk`: views of at most `chunks` equal pieces along `dim`."""
    return route(_CHUNK, (input, chunks, dim))


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> Pieces:
    """`torch.unbind`: a view of each position along `dim`, without that dim."""
    return route(_UNBIND, (input, dim))


@numpy_keywords
def tensor_split(input: Tensor, indices_or_sections: Any = None, dim: int = 0, **named: Any) -> Pieces:
    """`torch.tensor_split`: views of that many near-equal pieces, or of the pieces between the listed indices.

    As in torch, the second argument also answers to `sections`, `indices` and `tensor_indices_or_sections`.
    """
    for name, value in named.items():
        if name not in ("sections", "indices", "tensor_indices_or_sections") or indices_or_sections is not None:
            raise TypeError(f"tensor_split() got an unexpected keyword argument {name!r}")
        indices_or_sections = value
    return route(_TENSOR_SPLIT, (input, indices_or_sections, dim))
