"""What each op gives the gate as `sharded`: its rule, and the way to run it on shards.

Importing torch.distributed.tensor takes a second, so the modules that need it are imported by the first call.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tritongrad._runtime import private
from tritongrad._runtime.modes import routing
from tritongrad.distributed import _rules
from tritongrad.distributed._rule import Rule

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Run = Callable[..., Any]
"""The op itself, for local tensors."""
Hook = Callable[..., Any]
ViewRule = Callable[..., Rule]
"""From the base's shape, the number of views and the op's other arguments, which are valid."""


def stock(run: Run, *args: Any) -> Any:
    """Leave the call to DTensor's own op."""
    with routing("never"):
        return run(*args)


def checks_operands(count: int) -> Callable[[Hook], Hook]:
    """For a hook whose first `count` arguments after `run` must be DTensors of one mesh."""

    def decorate(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def checked(run: Run, *args: Any) -> Any:
            from tritongrad.distributed._layouts import mesh_of

            mesh = mesh_of(args[:count])
            if private.transform():
                return stock(run, *args)
            if mesh.get_coordinate() is None:
                from tritongrad.distributed._outside import without_shards

                return without_shards(run, args[:count], args[count:])
            return hook(run, *args)

        return checked

    return decorate


def _view(take: Callable[..., Any], rule: ViewRule) -> Hook:
    @checks_operands(1)
    def hook(run: Run, x: "DTensor", *args: Any) -> Any:
        from tritongrad.distributed._linear import view

        return view(run, take, rule, x, args)

    return hook


def _of_slice(shape: Sequence[int], _: int, dim: int, start: int | None, end: int | None, step: int) -> Rule:
    return _rules.index_rule(shape, [((None, None, None),) * (dim % len(shape)) + ((start, end, step),)])


_RULES: dict[str, ViewRule] = {
    "diagonal": lambda shape, _, offset, dim1, dim2: _rules.diagonal_rule(len(shape), dim1, dim2),
    "select": lambda shape, _, dim, index: _rules.select_rule(len(shape), dim),
    "slice": _of_slice,
}
diagonal = _view(torch.diagonal, _RULES["diagonal"])
select = _view(torch.select, _RULES["select"])
slice_ = _view(torch.ops.aten.slice.Tensor, _of_slice)
narrow = _view(torch.narrow, lambda shape, _, dim, start, length: _rules.slice_rule(len(shape), dim))


def partition(take: Callable[..., Any]) -> Hook:
    """For the split family, whose last argument is the dim."""
    rule = _rules.unbind_rule if take is torch.unbind else _rules.split_rule
    return _view(take, lambda shape, pieces, *args: rule(len(shape), args[-1], pieces))


def index(basic_key: Callable[[Any], Any]) -> Hook:
    basic = _view(operator.getitem, lambda shape, _, key: _rules.index_rule(shape, [basic_key(key)]))
    return lambda run, x, key: stock(run, x, key) if basic_key(key) is None else basic(run, x, key)


def views(take: Callable[..., Any], basic_key: Callable[[Any], Any]) -> Hook:
    basic = _view(take, lambda shape, _, keys: _rules.index_rule(shape, list(map(basic_key, keys))))
    return lambda run, x, keys: stock(run, x, keys) if None in map(basic_key, keys) else basic(run, x, keys)


def view_gradient(name: str) -> Hook:
    @checks_operands(1)
    def hook(run: Run, grad: "DTensor", input_sizes: Sequence[int], *args: Any) -> Tensor:
        from tritongrad.distributed._linear import embedded

        return embedded(run, getattr(torch.ops.aten, name), _RULES[name], grad, input_sizes, args)

    return hook


def _on_shards(count: int, rule: Callable[..., Rule]) -> Hook:
    """For an op that makes new tensors. `rule` takes its arguments."""

    @checks_operands(count)
    def hook(run: Run, *args: Any) -> Any:
        from tritongrad.distributed._local import on_shards

        return on_shards(run, rule(*args), args[:count], args[count:])

    return hook


def _of_scatter(grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> Rule:
    if grad.shape == input.shape == indices.shape:
        return _rules.scan_rule(grad.ndim, dim, 3, 1)
    return _rules.whole_rule((grad.ndim, input.ndim, indices.ndim), input.ndim)


extremum = _on_shards(1, lambda x, dim, reverse, indices: _rules.scan_rule(x.ndim, dim, 1, 2 if indices else 1))
cumulative = _on_shards(1, lambda x, dim, dtype, reverse: _rules.scan_rule(x.ndim, dim, 1, 1))
cummaxmin_backward = _on_shards(3, _of_scatter)
cdist = _on_shards(2, lambda a, b, p, mode: _rules.cdist_rule(a.shape, b.shape))
pdist = _on_shards(1, lambda x, p: _rules.whole_rule((x.ndim,), 1))
