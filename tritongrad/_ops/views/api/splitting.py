"""split, split_with_sizes, chunk, unbind and tensor_split."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import calls, checks
from tritongrad._core.arguments import is_int, numpy_keywords
from tritongrad._core.checks import Decision
from tritongrad._core.layout import PLANS, Ints, dense_strides
from tritongrad._core.plan import allocate
from tritongrad._ops.views import reference
from tritongrad._ops.views.api.routing import ViewOp, route_view
from tritongrad._ops.views.api.single import SeparateViews
from tritongrad._ops.views.api.slicing import Slice
from tritongrad._ops.views.plan import rules
from tritongrad._torch import aliasing
from tritongrad.strided._registry import backend_for

Pieces = tuple[Tensor, ...]


class Partition(ViewOp):
    """torch's own views of pieces that cover a dim in order, under one node. The last argument is that dim.

    Backward joins the pieces' gradients in one pass, with zeros for those that have none.
    """

    @staticmethod
    def count(size: int, first: int) -> int:
        """About how many pieces there are, from the size of the dim and a first argument that does not list them."""
        return min(size, first)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, *args: Any) -> Decision:
        how, dim = args[0], args[-1]
        listed = isinstance(how, (list, tuple))
        if not all(map(is_int, (*how, dim) if listed else args)):
            return rules.NOT_INTEGERS
        return rules.choose_view(sized, x, _weight(cls, x.shape, x.itemsize, tuple(how) if listed else how, dim))

    @classmethod
    def shortcut(cls, x: Tensor, *options: Any) -> Any:
        how, dim = tuple(options[0]) if type(options[0]) is list else options[0], options[-1]
        if calls.listening.logs or not {int}.issuperset(map(type, (*how, dim) if type(how) is tuple else options)):
            return None
        small = x.nbytes * _weight(cls, x.shape, x.itemsize, how, dim) < rules.LEAST_BYTES[x.is_cuda]
        return cls.reference(x, *options) if small else None

    @classmethod
    def take(cls, x: Tensor, *options: Any) -> Pieces:
        aliasing.grant(pieces := cls.apply_node(x, (cls.reference, options)), False)
        return pieces

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Any, ...]) -> Pieces:
        torch_op, options = call
        pieces, shape = tuple(torch_op(x, *options)), tuple(x.shape)  # torch checks the arguments
        dim, keeps_dim = int(options[-1]) % len(shape), bool(pieces) and pieces[0].ndim == len(shape)
        ctx.set_materialize_grads(False)
        ctx.cut = shape, dim, tuple([piece.size(dim) for piece in pieces]) if keeps_dim else (1,) * len(pieces)
        return pieces

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        used, (shape, dim, lengths) = [grad for grad in grads if grad is not None], ctx.cut
        if not used:
            return None, None
        if not checks.first_order(*used):
            calls.note_formulas()
            return reference.join(shape, dim, lengths, grads, used[0]), None
        (base,) = allocate(used[0], ((shape, _gradient_strides(shape, used), used[0].dtype),))
        backend_for(base.device)._join_into(base, dim, 0, lengths, grads)
        return base, None


@functools.lru_cache(PLANS // 16)  # each may list thousands of sizes
def _weight(op: type[Partition], shape: Ints, itemsize: int, how: int | Ints, dim: int) -> float:
    """How much of its input's size counts for the size rule.

    torch's backward is one cat. That is slow for pieces narrower than a few sectors, and otherwise loses only where a
    piece is unused or misaligned. So wide pieces must be large enough to hide our host time for each.
    """
    if not -len(shape) <= dim < len(shape):
        return 0
    pieces = max(len(how) if isinstance(how, tuple) else op.count(shape[dim], int(how)), 1)
    row, size = math.prod(shape[dim:]) * itemsize, max(shape[dim], 1)
    if row < 64 * pieces:
        return min(1, 256 / pieces)
    aligned = row // size * math.gcd(size, *(how if isinstance(how, tuple) else [size // pieces])) % 16 == 0
    return 3 / (14 + pieces) if aligned else 4 / (12 + pieces)


def _gradient_strides(shape: Ints, grads: Sequence[Tensor]) -> Ints:
    """Row-major, except that channels-last gradients stay so, as they do through torch.cat."""
    if len(shape) in (4, 5) and grads[0].ndim == len(shape):
        telling = [grad for grad in grads if grad.size(1) > 1] or grads
        if all(grad.stride(1) == 1 < grad.stride(-1) for grad in telling):
            batch, *space, channels = dense_strides((shape[0], *shape[2:], shape[1]))
            return batch, channels, *space
    return dense_strides(shape)


class Split(Partition):
    """Pieces along a dim, of one size or of the listed sizes."""

    op_name, reference = "split", torch.split

    @staticmethod
    def apply(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
        return route_view(Split, (tensor, split_size_or_sections, dim), True)

    @staticmethod
    def count(size: int, first: int) -> int:
        return size // max(first, 1)


class SplitWithSizes(Partition):
    """Pieces of the listed sizes along a dim."""

    op_name, reference = "split_with_sizes", torch.split_with_sizes

    @staticmethod
    def apply(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
        return route_view(SplitWithSizes, (input, split_sizes, dim), True)


class Chunk(Partition):
    """At most `chunks` equal pieces along a dim."""

    op_name, reference = "chunk", torch.chunk

    @staticmethod
    def apply(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
        return route_view(Chunk, (input, chunks, dim), True)


class Unbind(Partition):
    """Each position along a dim, without that dim."""

    op_name, reference = "unbind", torch.unbind

    @staticmethod
    def apply(input: Tensor, dim: int = 0) -> Pieces:
        return route_view(Unbind, (input, dim), True)

    @staticmethod
    def count(size: int, first: int) -> int:
        return size


class TensorSplit(SeparateViews):
    """That many near-equal pieces along a dim, or the pieces between the listed indices.

    They may overlap and may be written in place, which autograd cannot track for the outputs of one node. So each piece
    is a slice with a node of its own, and they share a gradient buffer.
    """

    op_name, reference = "tensor_split", torch.tensor_split

    @staticmethod
    def apply(input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0) -> Pieces:
        return route_view(TensorSplit, (input, indices_or_sections, dim), True)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, how: Any, dim: Any) -> Decision:
        listed = isinstance(how, (list, tuple)) and all(map(is_int, how))
        if not (is_int(dim) and (listed or is_int(how) or type(how) is Tensor)):
            return rules.NOT_INTEGERS
        decision, pieces = rules.choose_view(sized, x), len(how) + 1 if listed else how if is_int(how) else 2
        return rules.TOO_FEW if decision[0] != "torch" and sized and pieces < rules.least_views(x) else decision

    @classmethod
    def take(cls, x: Tensor, how: Any, dim: int) -> Any:
        count = len(torch.tensor_split(x.detach(), how, dim))  # torch checks the arguments
        cuts = how.tolist() if isinstance(how, Tensor) else how
        if is_int(cuts):
            size, extra = divmod(x.size(dim), count)
            cuts = [at * size + min(at, extra) for at in range(1, count)]
        return cls.take_each(x, Slice, [(dim, *span, 1) for span in zip([0, *cuts], [*cuts, None], strict=True)])


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
    """Views of consecutive pieces along a dim, as `torch.split`.

    As in torch, the pieces may not be written in place while they need a gradient. On a large tensor, backward writes
    the whole gradient in one pass.

    Args:
        tensor: A tensor with one dim or more.
        split_size_or_sections: The size of every piece but perhaps the last, or a list of all the sizes.
        dim: The dim to cut.

    Returns:
        A tuple of views, each with the shape of the input but for its size along `dim`.

    Raises:
        IndexError: If `dim` is out of range.
        RuntimeError: If a size is negative, or the listed sizes do not add up to that of `dim`.

    Example:
        >>> [piece.tolist() for piece in tritongrad.split(torch.arange(5), 2)]
        [[0, 1], [2, 3], [4]]
    """
    return route_view(Split, (tensor, split_size_or_sections, dim))


@numpy_keywords
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    """Views of pieces of the listed sizes along a dim, as `torch.split_with_sizes`.

    As in torch, the pieces may not be written in place while they need a gradient. On a large tensor, backward writes
    the whole gradient in one pass.

    Args:
        input: A tensor with one dim or more.
        split_sizes: The size of each piece.
        dim: The dim to cut.

    Returns:
        A tuple of views, each with the shape of the input but for its size along `dim`.

    Raises:
        IndexError: If `dim` is out of range.
        RuntimeError: If a size is negative, or the sizes do not add up to that of `dim`.

    Example:
        >>> [piece.tolist() for piece in tritongrad.split_with_sizes(torch.arange(5), [1, 4])]
        [[0], [1, 2, 3, 4]]
    """
    return route_view(SplitWithSizes, (input, split_sizes, dim))


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
    """Views of at most `chunks` pieces along a dim, all of one size but perhaps the last, as `torch.chunk`.

    As in torch, the pieces may not be written in place while they need a gradient. On a large tensor, backward writes
    the whole gradient in one pass.

    Args:
        input: A tensor with one dim or more.
        chunks: The most pieces to make.
        dim: The dim to cut.

    Returns:
        A tuple of views, each with the shape of the input but for its size along `dim`.

    Raises:
        IndexError: If `dim` is out of range.
        RuntimeError: If `chunks` is not positive.

    Example:
        >>> [piece.tolist() for piece in tritongrad.chunk(torch.arange(5), 2)]
        [[0, 1, 2], [3, 4]]
    """
    return route_view(Chunk, (input, chunks, dim))


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> Pieces:
    """A view of each position along a dim, as `torch.unbind`.

    As in torch, the pieces may not be written in place while they need a gradient. On a large tensor, backward writes
    the whole gradient in one pass.

    Args:
        input: A tensor with one dim or more.
        dim: The dim to remove.

    Returns:
        A tuple of views, each with the shape of `input` without `dim`.

    Raises:
        IndexError: If `dim` is out of range.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> [piece.tolist() for piece in tritongrad.unbind(x, 1)]
        [[0, 3], [1, 4], [2, 5]]
    """
    return route_view(Unbind, (input, dim))


@numpy_keywords
def tensor_split(input: Tensor, indices_or_sections: Any = None, dim: int = 0, **named: Any) -> Pieces:
    """Views of near-equal pieces along a dim, or of those between the listed positions, as `torch.tensor_split`.

    The pieces may be written in place. Those of a large tensor share one gradient buffer.

    Args:
        input: A tensor with one dim or more.
        indices_or_sections: The number of pieces, or a list of the positions at which to cut.
        dim: The dim to cut.
        **named: As in torch, the second argument also answers to `sections`, `indices` and
            `tensor_indices_or_sections`.

    Returns:
        A tuple of views, each with the shape of the input but for its size along `dim`.

    Raises:
        IndexError: If `dim` is out of range.
        RuntimeError: If the number of pieces is not positive.

    Example:
        >>> [piece.tolist() for piece in tritongrad.tensor_split(torch.arange(5), [1, 3])]
        [[0], [1, 2], [3, 4]]
    """
    for name, value in named.items():
        if name not in ("sections", "indices", "tensor_indices_or_sections") or indices_or_sections is not None:
            raise TypeError(f"tensor_split() got an unexpected keyword argument {name!r}")
        indices_or_sections = value
    return route_view(TensorSplit, (input, indices_or_sections, dim))
