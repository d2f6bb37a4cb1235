"""split, split_with_sizes, chunk, unbind and tensor_split."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._launch.layout import Ints, dense_strides
from tritongrad._routing import private
from tritongrad._routing.arguments import is_int, numpy_keywords
from tritongrad._routing.checks import Verdict
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run
from tritongrad._routing.router import route
from tritongrad._views import rules
from tritongrad._views.single import View
from tritongrad._views.slicing import Slice
from tritongrad.strided._registry import backend_for

Pieces = tuple[Tensor, ...]


class Partition(Function):
    """torch's own views of pieces that cover a dim in order, under one node. The last argument is that dim.

    Backward joins the pieces' gradients in one pass, with zeros for those that have none.
    """

    least_bytes, history = rules.LEAST_BYTES, private.writable

    class Settings(NamedTuple):
        args: tuple[Any, ...]
        shape: Ints
        dim: int
        lengths: Ints

    @staticmethod
    def count(size: int, first: int) -> int:
        """About how many pieces there are, from the size of the dim and a first argument that does not list them."""
        return min(size, first)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, *args: Any) -> Verdict:
        how, dim, shape = args[0], args[-1], x.shape
        listed = isinstance(how, (list, tuple))
        if not all(map(is_int, (*how, dim) if listed else args)) or not -len(shape) <= dim < len(shape):
            return rules.NOT_INTEGERS
        pieces = max(len(how) if listed else cls.count(shape[dim], int(how)), 1)
        # torch's backward is one cat. That is slow for pieces narrower than a few sectors, and otherwise loses only
        # where a piece is unused or misaligned. So wide pieces must be large enough to hide our host time for each.
        row, size = math.prod(shape[dim:]) * x.itemsize, max(shape[dim], 1)
        if row < 64 * pieces:
            return rules.choose_view(sized, x, weight=min(1, 256 / pieces))
        aligned = row // size * math.gcd(size, *(how if listed else [size // pieces])) % 16 == 0
        return rules.choose_view(sized, x, weight=3 / (14 + pieces) if aligned else 4 / (12 + pieces))

    @classmethod
    def settle(cls, x: Tensor, *args: Any) -> Settings:
        pieces, dim = private.under_function_modes((), cls.reference, x, *args), int(args[-1]) % x.ndim
        lengths = tuple([piece.size(dim) if piece.ndim == x.ndim else 1 for piece in pieces])
        return cls.Settings((lengths, dim) if isinstance(args[0], list) else args, tuple(x.shape), dim, lengths)

    @classmethod
    def plan_backward(cls, settings: Settings, *grads: Tensor | None) -> Run:
        used = [grad for grad in grads if grad is not None]
        buffer = settings.shape, _gradient_strides(settings.shape, used), used[0].dtype
        join = backend_for(used[0].device)._joining(buffer, settings.dim, settings.lengths, grads)
        return join if len(used) == len(grads) else lambda *grads: join(*[grad for grad in grads if grad is not None])

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> Pieces:
        private.grant(pieces := cls.under_node(x, plan), False)
        return pieces

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Pieces:
        plan.keep(ctx)
        return tuple(plan.function.reference(x, *plan.settings.args))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        used = [grad for grad in grads if grad is not None]
        if not used:
            return None, None
        if results := ctx.plan.backward(ctx, *grads):
            return results[0], None
        _, shape, dim, lengths = ctx.plan.settings
        parts = []
        for length, grad in zip(lengths, grads, strict=True):
            part = used[0].new_zeros((*shape[:dim], length, *shape[dim + 1 :])) if grad is None else grad
            parts.append(part if part.ndim == len(shape) else part.unsqueeze(dim))
        return torch.cat(parts, dim), None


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
        return route(Split, (tensor, split_size_or_sections, dim), True)

    @staticmethod
    def count(size: int, first: int) -> int:
        return size // max(first, 1)


class SplitWithSizes(Partition):
    """Pieces of the listed sizes along a dim."""

    op_name, reference = "split_with_sizes", torch.split_with_sizes

    @staticmethod
    def apply(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
        return route(SplitWithSizes, (input, split_sizes, dim), True)


class Chunk(Partition):
    """At most `chunks` equal pieces along a dim."""

    op_name, reference = "chunk", torch.chunk

    @staticmethod
    def apply(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
        return route(Chunk, (input, chunks, dim), True)


class Unbind(Partition):
    """Each position along a dim, without that dim."""

    op_name, reference = "unbind", torch.unbind

    @staticmethod
    def apply(input: Tensor, dim: int = 0) -> Pieces:
        return route(Unbind, (input, dim), True)

    @staticmethod
    def count(size: int, first: int) -> int:
        return size


class TensorSplit(View):
    """That many near-equal pieces along a dim, or the pieces between the listed indices.

    They may overlap and may be written in place, which autograd cannot track for the outputs of one node. So each piece
    is a slice with a plan and a node of its own, and they share a gradient by fusion.
    """

    op_name, reference = "tensor_split", torch.tensor_split

    @staticmethod
    def apply(input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0) -> Pieces:
        return route(TensorSplit, (input, indices_or_sections, dim), True)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, how: Any, dim: Any) -> Verdict:
        listed = isinstance(how, (list, tuple)) and all(map(is_int, how))
        if is_int(dim) and (listed or is_int(how) or type(how) is Tensor):
            return rules.choose_view(sized, x)
        return rules.NOT_INTEGERS

    @classmethod
    def settle(cls, x: Tensor, *args: Any) -> Any:
        (how, dim), count = args, len(torch.tensor_split(x.detach(), *args))  # torch checks the arguments
        cuts = how.tolist() if isinstance(how, Tensor) else how
        if is_int(cuts):
            size, extra = divmod(x.size(dim), count)
            cuts = [at * size + min(at, extra) for at in range(1, count)]
        spans = zip([0, *cuts], [*cuts, None], strict=True)
        return tuple(Plan(Slice, Slice.settle(x, dim, *span, 1), True) for span in spans)

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> Any:
        take = super().run
        return tuple([take(piece, x) for piece in plan.settings])


class _Sections(Partition):
    """The one node behind `JoinedTensorSplit`."""

    reference = torch.tensor_split


class JoinedTensorSplit(TensorSplit):
    """`TensorSplit`, except that three pieces or more that do not overlap share a node, which joins their gradients.

    The caller gets an alias of each. As the only output of a node of its own, that may be written in place.
    """

    least_bytes = None

    @classmethod
    def choose(cls, sized: bool, x: Tensor, how: Any, dim: Any) -> Verdict:
        verdict = super().choose(False, x, how, dim)
        if verdict[0] == "torch" or not sized:
            return verdict
        if isinstance(how, (list, tuple)):
            pieces = len(how) + 1 if all(0 <= a <= b for a, b in itertools.pairwise([0, *how])) else 1
        else:
            pieces = int(how) if is_int(how) else 1
        return rules.choose_view(sized, x, weight=pieces if pieces >= 3 else 1)

    @classmethod
    def settle(cls, x: Tensor, how: Any, dim: int) -> Any:
        lengths = tuple([piece.size(dim) for piece in torch.tensor_split(x.detach(), how, dim)])
        if len(lengths) < 3 or sum(lengths) != x.size(dim):
            return super().settle(x, how, dim)
        how = how.tolist() if isinstance(how, Tensor) else how
        args = how if is_int(how) else tuple(how), dim
        return Plan(_Sections, _Sections.Settings(args, tuple(x.shape), int(dim) % x.ndim, lengths), True)

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> Any:
        if not isinstance(plan.settings, Plan):
            return super().run(plan, x)
        aliases = tuple([piece[...] for piece in _Sections.under_node(x, plan.settings)])
        private.grant(aliases, bool(private.writable(x)))
        return aliases


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
    """`torch.split`: views of pieces along `dim`, of one size or of the listed sizes."""
    return route(Split, (tensor, split_size_or_sections, dim))


@numpy_keywords
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    """`torch.split_with_sizes`: views of pieces of the listed sizes along `dim`."""
    return route(SplitWithSizes, (input, split_sizes, dim))


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
    """`torch.chunk`: views of at most `chunks` equal pieces along `dim`."""
    return route(Chunk, (input, chunks, dim))


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> Pieces:
    """`torch.unbind`: a view of each position along `dim`, without that dim."""
    return route(Unbind, (input, dim))


@numpy_keywords
def tensor_split(input: Tensor, indices_or_sections: Any = None, dim: int = 0, **named: Any) -> Pieces:
    """`torch.tensor_split`: views of that many near-equal pieces, or of the pieces between the listed indices.

    As in torch, the second argument also answers to `sections`, `indices` and `tensor_indices_or_sections`.
    """
    for name, value in named.items():
        if name not in ("sections", "indices", "tensor_indices_or_sections") or indices_or_sections is not None:
            raise TypeError(f"tensor_split() got an unexpected keyword argument {name!r}")
        indices_or_sections = value
    return route(JoinedTensorSplit, (input, indices_or_sections, dim))
