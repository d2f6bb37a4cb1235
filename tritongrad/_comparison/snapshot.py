"""What a training step may change, kept so that it can be put back."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module

from tritongrad._patching import Patch
from tritongrad._routing import private


class RandomState:
    """That of Python, NumPy, and torch on the CPU and on `accelerators`."""

    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        self._others = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class Snapshot:
    """The attributes of a model's Modules, and the values and gradients of some tensors.

    Parameters, buffers and patches are attributes, and so is whatever a Module notes about them, such as the length
    of a cache. They must go back together.
    """

    def __init__(self, model: Module) -> None:
        owners = [vars(module) for module in model.modules()]
        values = [value for attributes in owners for value in attributes.values()]
        owners += [value for value in values if isinstance(value, dict)]
        owners += [vars(each) for value in values if type(value) is list for each in value if isinstance(each, Patch)]
        self._dicts: list[tuple[dict[Any, Any], list[tuple[Any, Any]]]] = [(d, list(d.items())) for d in owners]
        self._collections = [(value, value.copy()) for value in values if type(value) in (list, set, deque)]
        self._values: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Add those that are new, and take their gradients away until `restore`."""
        for x in tensors:
            if torch.nn.parameter.is_lazy(x):
                raise ValueError("compare() would initialise a lazy Module. Run the model once first.")
            if x.requires_grad and x.is_leaf and x not in self._gradients:
                self._gradients[x], x.grad = x.grad, None
            if x not in self._values and private.is_plain(x) and not x.is_meta:
                self._values[x] = x.data, x.detach().to("cpu", copy=True)

    def zero_grad(self) -> None:
        for x in self._gradients:
            x.grad = None

    def rewind(self) -> None:
        """Put back all but the gradients."""
        for owner, items in self._dicts:
            for key in owner.keys() - dict(items):
                del owner[key]
            for key, value in items:
                if key not in owner or owner[key] is not value:
                    owner[key] = value
        for collection, items in self._collections:
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(items)
        for x, (data, copy) in self._values.items():
            # Only what changed is written, since an expanded tensor or an inference tensor would refuse.
            if not _same(data, values := copy.to(data.device)):
                data.copy_(values)
            if not x.is_set_to(data):
                x.data = data

    def restore(self) -> None:
        self.rewind()
        for x, gradient in self._gradients.items():
            x.grad = gradient
