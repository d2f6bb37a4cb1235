"""The steps that are watched instead of timed: for patterns, calls, backward nodes, memory and gradients."""

import contextlib
import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tritongrad._core import calls
from tritongrad._switch.adapters.binding import REPLACED
from tritongrad._tools.compare.patterns import Patterns, callers, current_line
from tritongrad._tools.compare.step import TORCH, WHOLE_STEP, Step, Variant, refuse_unsupported
from tritongrad._tools.timing import clock
from tritongrad._torch import checkpoints, context

_LEAF = "torch::autograd::AccumulateGrad"


def _nodes(*roots: Tensor) -> set[Any]:
    waiting = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen = set(waiting)
    while waiting:
        fresh = {node for node, _ in waiting.pop().next_functions if node is not None and node not in seen}
        seen |= fresh
        waiting += fresh
    return seen


def first_step(step: Step) -> dict[str, str]:
    """Run torch's ops, and return the patterns found. The snapshot gains any Module or leaf that its walk missed."""

    def keep_module(module: Module, args: object) -> None:
        refuse_unsupported(module)
        if module not in step.snapshot:
            # Inside functional_call, a Module holds borrowed tensors, which must not be given back to it.
            borrowed = any(frame.f_code.co_name == "functional_call" for frame in callers())
            roots = [*module.parameters(), *module.buffers()] if borrowed else [module]
            checkpoints.outside_selective_checkpoints(context.outside_transforms, step.snapshot.add, *roots)

    def keep_leaves(*roots: Tensor) -> None:
        for node in _nodes(*roots):
            step.snapshot.add(node.variable if node.name() == _LEAF else None)
            checkpoints.after_reentrant_recomputation(node, keep_leaves)

    with (
        step.running(TORCH),
        torch.compiler.set_stance("force_eager"),  # or the hook and the mode would be compiled in
        torch.nn.modules.module.register_module_forward_pre_hook(keep_module),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        with calls.record() as log, Patterns() as patterns:
            loss = step.forward()
        keep_leaves(loss)
        loss.backward()
    if all(x.grad is None for x in step.trained.values()):
        raise ValueError("the loss depends on none of the parameters or tensors that compare() was given")
    step.uses_tritongrad = bool(log)
    return patterns.found


class Site(NamedTuple):
    """A call, with its source line and the name of the innermost submodule whose forward was running, if any."""

    line: str
    module: str | None
    op: str
    path: str
    reason: str

    @property
    def taken(self) -> bool:
        """An adapter's call counts even where its op has no kernel."""
        return self.path != "torch" or self.reason.startswith(REPLACED)


class Trace(NamedTuple):
    sites: Counter[Site]
    compiled: bool
    """Whether more calls ran inside compiled code, where they cannot be seen."""
    node_seconds: dict[str, list[float]]
    """The times of the backward nodes that are not ours, by name."""


class _LocatedCalls(calls.Calls):
    def __init__(self, model: Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self.places: list[tuple[str, str | None]] = []

    def append(self, call: calls.Call) -> None:
        super().append(call)
        # The stack is read because hooks would miss a Module whose forward is called directly, as GPyTorch's are.
        frames = (frame for frame in callers() if frame.f_code.co_name == "forward" and frame.f_code.co_argcount)
        running = (id(frame.f_locals.get(frame.f_code.co_varnames[0])) for frame in frames)
        self.places.append((current_line(), next((self._names[each] for each in running if each in self._names), None)))


def _our_nodes(base: type[torch.autograd.Function] = torch.autograd.Function) -> Iterator[str]:
    for function in base.__subclasses__():
        if function.__module__.partition(".")[0] == "tritongrad":
            yield f"{function.__name__}Backward"
        yield from _our_nodes(function)


def trace_step(step: Step) -> Trace:
    """Run the step inside the switch, locating each call and timing each backward node alone on the device."""
    log, seconds, devices = _LocatedCalls(step.model), defaultdict[str, list[float]](list), step.snapshot.devices

    def watch(node: Any) -> None:
        name, starts = node.name(), list[float]()
        # The hooks are removed since a node may outlive the step, as that of a view taken beforehand does.
        hooks.enter_context(node.register_prehook(lambda _: starts.append(clock(devices))))
        hooks.enter_context(node.register_hook(lambda *_: seconds[name].append(clock(devices) - starts.pop())))

    with step.running(WHOLE_STEP), calls.heard_by([log]), contextlib.ExitStack() as hooks:
        loss, skipped = step.forward(), {_LEAF, *_our_nodes()}
        for node in _nodes(loss):
            if node.name() not in skipped:
                watch(node)
        # A checkpoint recomputes in backward, and only this thread's stack leads to the user's code.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
    sites = Counter(Site(*place, call.op, call.path, call.reason) for place, call in zip(log.places, log, strict=True))
    return Trace(sites, log.compiled, dict(seconds))


Gradients = Mapping[str, Tensor | None]


def peak_and_gradients(step: Step, variant: Variant) -> tuple[int, Gradients]:
    """Run the step from the saved state. The profiler, unlike CUDA's peak statistics, needs nothing to be reset."""
    step.snapshot.rewind()
    with step.running(variant), torch.autograd.profiler.profile(profile_memory=True) as profile:
        step.run()
    on_cpu = all(x.is_cpu for x in step.trained.values())
    # The raw events, since building the profiler's tree takes seconds for a long loop.
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if (event.device_type() == torch.autograd.DeviceType.CPU) == on_cpu]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(sizes, initial=0)), {name: x.grad for name, x in step.trained.items()}


def difference(ours: Gradients, theirs: Gradients) -> tuple[float, str]:
    """The norm of all the differences over that of all of torch's gradients, and the name of the largest.

    A missing gradient counts as zero. An infinity or a NaN that both sides have counts as no difference.
    """

    def norm(x: Tensor) -> float:
        value = torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).item()
        return math.inf if math.isnan(value) else value

    errors, norms = {}, []
    for name in ours:
        a, b = (torch.zeros(()) if x is None else x.detach().to_dense() for x in (ours[name], theirs[name]))
        errors[name] = norm((a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0))
        norms.append(norm(b.nan_to_num(0, 0, 0)))
    error, scale = math.hypot(*errors.values()), math.hypot(*norms)
    return error / scale if scale else math.inf if error else 0.0, max(errors, key=errors.__getitem__)
