"""When a view goes through our Function."""

import torch
from torch import Tensor

from tritongrad._runtime import gate, private
from tritongrad._runtime.gate import Verdict
from tritongrad.strided._registry import backend_for

# A view costs about 20 us more host time than torch's. From these sizes on, torch's fills and adds cost more than that.
LEAST_BYTES = 1 << 20, 32 << 20
"""Off a GPU, and on one."""

NOT_INTEGERS = "torch", "the arguments are not plain integers"


def by_size(sized: bool, x: Tensor, nbytes: float) -> Verdict:
    """The size rule for work on `x`'s device that saves writing about `nbytes`."""
    if sized and nbytes < LEAST_BYTES[x.is_cuda]:
        return "torch", "too small to gain"
    if x.is_meta:
        return "torch", "the input is a meta tensor"
    return backend_for(x.device).name, "large enough to gain" if sized else "the size rule is off"


def choose_view(sized: bool, x: Tensor, weight: float = 1) -> Verdict:
    """The verdict for a view of `x` with well-formed arguments. `weight` scales x's size for the size rule."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return "torch", "no gradient is needed"
    verdict = by_size(sized, x, x.nbytes * weight)
    if verdict[0] == "torch":
        return verdict
    if x.dtype not in gate.FLOATS:
        return "torch", f"no kernel for {x.dtype}"
    if not private.works("views"):
        return "torch", "a private torch API changed"
    if torch.is_inference_mode_enabled() or x.is_inference() or private.view_rights(x) is None:
        return "torch", "autograd restricts views of this input"
    return verdict
