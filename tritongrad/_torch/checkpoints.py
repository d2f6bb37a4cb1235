"""The insides of torch.utils.checkpoint. In eager code no checkpoint exists before that module is imported."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._torch import context
from tritongrad._torch.probe import probe

_CHECKPOINT = "torch.utils.checkpoint"

traced_checkpoint = getattr(torch.ops.higher_order, "tag_activation_checkpoint", None)
"""What Dynamo makes of one. A function mode sees this call, and none inside the function that it takes first."""

outside_functions: Callable[[], bool] = getattr(torch._C, "_is_fwd_grad_enabled", lambda: False)
"""False within the `forward` of any Function, and in inference mode."""


def saves_on_cpu(pack: Any) -> bool:
    return getattr(pack, "__qualname__", "").startswith("save_on_cpu.") and pack.__module__ == "torch.autograd.graph"


def is_checkpoints(hook_or_mode: Any) -> bool:
    return getattr(hook_or_mode, "__module__", None) == _CHECKPOINT


def _closure(pack: Any) -> dict[str, Any]:
    """The variables that a checkpoint's hook closes over. Any other hook has none."""
    if not is_checkpoints(pack):
        return {}
    pack = inspect.unwrap(pack)
    return dict(zip(pack.__code__.co_freevars, [cell.cell_contents for cell in pack.__closure__ or ()], strict=True))


def checkpoint_of(pack: Any) -> Any:
    """If that is the hook of a non-reentrant checkpoint, the object whose `recompute_fn` runs the second pass."""
    return next((each for each in _closure(pack).values() if hasattr(each, "recompute_fn")), None)


class Progress(NamedTuple):
    """How far a pass of a non-reentrant checkpoint has come."""

    frame: Any
    saved: int
    first_pass: bool


def progress_under(pack: Any) -> Progress | None:
    """If that is the hook of either pass of one."""
    if frame := checkpoint_of(pack):
        return Progress(frame, len(frame.weak_holders), True)
    if "target_frame_ref" not in (variables := _closure(pack)):
        return None
    frame = variables["target_frame_ref"]()
    return Progress(frame, frame.recomp_counter[variables["gid"]], False)


def reentrant_checkpoints() -> Iterator[Any]:
    """The nodes of those in their first pass, innermost first. The `run_function` of each runs its second."""
    if outside_functions() or torch.is_inference_mode_enabled():
        return
    function = getattr(sys.modules.get(_CHECKPOINT), "CheckpointFunction", None)
    code = function and function.forward.__code__
    frame: FrameType | None = sys._getframe() if code else None
    while frame:
        if frame.f_code is code:
            yield frame.f_locals.get("ctx")
        frame = frame.f_back


def after_reentrant_recomputation(node: Any, callback: Callable[..., None]) -> None:
    """If `node` is such a checkpoint's, call back with the results of its second pass, before their backward."""

    function: Any = getattr(node, "run_function", None)

    def recompute(*args: Any) -> Any:
        results = function(*args)
        listed = [results] if isinstance(results, Tensor) else results
        callback(*[x for x in listed if isinstance(x, Tensor) and x.requires_grad])
        return results

    if node.name() == "CheckpointFunctionBackward" and function:
        node.run_function = recompute


def in_selective_checkpoint() -> bool:
    return context.in_dispatch_mode() and any(map(is_checkpoints, context.dispatch_modes()))


def outside_selective_checkpoints(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under the other dispatch modes alone."""
    modes = context.dispatch_modes()
    lifted = next((modes[at:] for at, mode in enumerate(modes) if is_checkpoints(mode)), ())
    with context.replaced(context.TorchDispatchMode, lifted, [mode for mode in lifted if not is_checkpoints(mode)]):
        return function(*args)


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()


@probe("the switch does not reach into the recomputation of a checkpoint")
def can_recompute() -> bool:
    nodes: list[Any] = []
    passes: list[Progress] = []

    def function(x: Tensor) -> Tensor:
        nodes.extend(reentrant_checkpoints())
        x = x.sin()
        passes.extend(filter(None, map(progress_under, context.pack_hooks())))
        return _Saving.apply(x)

    x, checkpoint = torch.ones((), requires_grad=True), sys.modules[_CHECKPOINT].checkpoint
    results = [checkpoint(function, x, use_reentrant=kind, preserve_rng_state=False) for kind in (True, False)]
    frame, earlier = passes[0].frame, passes[0].frame.recompute_fn
    frame.recompute_fn = lambda *args: nodes.append(frame) or earlier(*args)  # type: ignore[func-returns-value]
    recomputed = len(results[1].grad_fn.saved_tensors) == 1 and nodes == [results[0].grad_fn, frame]
    return recomputed and nodes[0].run_function is function and [each[1:] for each in passes] == [(1, True), (1, False)]
