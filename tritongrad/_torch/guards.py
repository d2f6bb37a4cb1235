"""One of Dynamo's guards recognises several tensors in one C call, where a key of their attributes takes dozens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._torch.probe import probe

_C: Any = torch._C

Guard = Callable[..., bool]
"""Whether each of some tensors has one type, shape, strides, dtype, device, `requires_grad` and set of dispatch keys.

Those keys include the thread's own, so they also tell of autocast, torch.func and jit tracing. A nested tensor would
abort the process, so the caller must first have read each tensor's shape or strides, which raises for one.
"""


def guard_for(*tensors: Tensor) -> Guard:
    if not can_guard():
        return lambda *others: False
    if len(set(map(id, tensors))) == len(tensors):
        return _guard(*tensors)
    each = list(map(_guard, tensors))  # one guard refuses any tensor that it is given twice
    return lambda *others: all(guard(x) for guard, x in zip(each, others, strict=True))


def _guard(*tensors: Tensor) -> Guard:
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@probe("every call is planned anew, which takes more host time")
def can_guard() -> bool:
    x = torch.ones(2, 2, dtype=torch.complex64)
    guard, of_part = _guard(x), _guard(x.imag)
    others = x.t(), x[:1], x.conj(), x.to(torch.complex128), x.to("meta"), x.clone().requires_grad_()
    mistaken = [*map(guard, others), of_part(x.conj().imag)]

    def look(row: Tensor) -> Tensor:
        mistaken.append(guard(x))
        return row

    same = guard(x.clone())
    torch.vmap(look)(x)
    with torch.inference_mode(), torch.enable_grad():
        look(x)
    torch.set_autocast_enabled("cpu", True)  # for this thread, which ends here
    return same and not any(mistaken) and not guard(x)
