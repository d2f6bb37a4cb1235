"""The private torch API that tritongrad needs. What only saves time is in `shortcuts`.

Each group is probed on first use, for behaviour as well as presence. Callers ask its probe first, and use the torch op
when the answer is no.
"""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def probe(consequence: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Decorates a check, which then runs once and warns of `consequence` if it fails or raises."""

    def passes(check: Callable[[], bool]) -> bool:
        # A new thread has none of the caller's grad mode, hooks, transforms or modes.
        outcome: list[object] = []

        def attempt() -> None:
            try:
                outcome.append(check())
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        if outcome[0] is not True:
            cause = repr(outcome[0]) if outcome[0] else "it behaves differently"
            message = f"tritongrad cannot use a private API of torch {torch.__version__} ({cause}), so {consequence}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outcome[0] is True

    return lambda check: functools.cache(functools.partial(passes, check))


# The state of the calling thread.


def transform() -> str | None:
    """The active transform that a `ctx`-style Function cannot serve, if any."""
    if _C._are_functorch_transforms_active():
        return "inside torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode AD is on"
    return None


def only_grad_and_vmap() -> bool:
    """Whether torch.func is active, with no transform that needs more of a Function than its backward and vmap."""
    names = {each.key().name for each in _C._functorch.get_interpreter_stack() or ()}
    return bool(names) and names <= {"Grad", "Vmap"} and forward_ad._current_level < 0


def has_tangent(x: Tensor) -> bool:
    with _C._DisableTorchDispatch():  # a selective checkpoint would count the look as an op
        return forward_ad.unpack_dual(x).tangent is not None


def outside_transforms(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, whose arguments torch.func has not wrapped, as if no transform were active."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        return function(*args)


def exporting() -> bool:
    # In torch 2.11 Dynamo folds torch.compiler.is_exporting() to True under a plain torch.compile as well.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)  # gone by torch 2.16
    return torch.compiler.is_exporting() if flag is None else flag


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True
    return function


def never_a_frame(function: _Function) -> _Function:
    """Let Dynamo inline `function`, but run it and all that it calls eagerly when eager code calls it."""
    with contextlib.suppress(AttributeError, TypeError):  # the probe reports it
        _skip_frames(function)
    return function


def not_a_frame(function: _Function) -> _Function:
    """`never_a_frame`, except that Dynamo may compile what `function` calls."""
    with contextlib.suppress(AttributeError, TypeError):
        _skip_frames(function, callees=False)
    return function


def _skip_frames(function: Any, callees: bool = True) -> None:
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))


def undone_in_time(function: Callable[..., Any], *args: Any) -> Any:
    """While Dynamo traces: call `function`, whose side effect it would refuse in the body of a checkpoint or a cond."""
    allow = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return function(*args) if allow is None else allow(function, *args)


def jit_tracing() -> bool:
    return _C._is_tracing()


def in_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def is_watched() -> bool:
    """Whether a dispatch mode, a transform or the tracer would see a torch op."""
    return not can_route() or in_dispatch_mode() or jit_tracing() or transform() is not None


def saved_tensor_hooks(while_tracing: bool = False) -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(while_tracing) is not None


def function_modes() -> Sequence[object]:
    """The active torch function modes, outermost first."""
    if not _C._is_torch_function_mode_enabled():
        return ()
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def under_function_modes(modes: Sequence[object], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with `modes` in place of the active ones."""
    active = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    try:
        return function(*args)
    finally:
        for _ in modes:
            _C._pop_torch_function_stack()
        for mode in reversed(active):
            _C._push_on_torch_function_stack(mode)


def is_plain(x: Tensor) -> bool:
    """Whether the memory behind `x` is all there is to it, so that a kernel may stand in for a torch op."""
    return _C._dispatch_keys(x).raw_repr() & _disguises() == 0 and _C._has_storage(x)


@functools.cache
def _disguises() -> int:
    """The dispatch keys of lazily negated, conjugated, zero, batched, wrapped, nested and subclassed tensors."""
    names = "Conjugate Negative ZeroTensor Batched FuncTorchBatched FuncTorchGradWrapper Functionalize Python Named"
    keys = [_C._parse_dispatch_key(name) for name in (*names.split(), "NestedTensor")]
    return sum(_C.DispatchKeySet(key).raw_repr() for key in keys if key is not None)


profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: False)
any_function_mode: Callable[[], bool] = getattr(_C, "_is_torch_function_mode_enabled", lambda: True)


@probe("every call uses the torch op")
def can_route() -> bool:
    x = torch.ones(2, dtype=torch.complex64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        sees_hooks = saved_tensor_hooks() and len(pack_hooks()) == 1
    with torch.device("cpu"):
        sees_mode = not under_function_modes((), function_modes) and len(function_modes()) == 1
    outside_transforms(transform)  # the forward AD level is shared between threads, so any answer may be right
    has_tangent(x)
    outside_selective_checkpoints(in_selective_checkpoint)
    _skip_frames(lambda: None)
    idle = not (jit_tracing() or in_dispatch_mode() or saved_tensor_hooks() or function_modes())
    disguised = (x.conj(), x.conj().imag, x.real.to_sparse(), torch._efficientzerotensor(2))
    return sees_hooks and sees_mode and idle and is_plain(x) and not any(map(is_plain, disguised))


# Modules.

REPLICATE = "_replicate_for_data_parallel"


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The Module inside a result of torch.compile, and any other itself."""
    return dict(module.named_children()).get("_orig_mod", module)


# Checkpoints. In eager code none exists before its module is imported.

_CHECKPOINT = "torch.utils.checkpoint"

traced_checkpoint = getattr(torch.ops.higher_order, "tag_activation_checkpoint", None)
"""What Dynamo makes of one. A function mode sees this call, and none inside the function that it takes first."""

outside_functions: Callable[[], bool] = getattr(_C, "_is_fwd_grad_enabled", lambda: False)
"""False within the `forward` of any Function, and in inference mode."""


def pack_hooks() -> list[Any]:
    """Those of the saved-tensor hooks that are set, innermost first. torch shows only the top of their stack."""
    autograd, pairs = _C._autograd, []
    try:
        while pair := autograd._top_saved_tensors_default_hooks(False):
            autograd._pop_saved_tensors_default_hooks()
            pairs.append(pair)
    finally:
        for pair in reversed(pairs):
            autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]


def _is_defined_in(function: Any, module: str, name: str) -> bool:
    inside = getattr(function, "__qualname__", "").startswith(f"{name}.")
    return inside and function.__module__ == module


def saves_on_cpu(pack: Any) -> bool:
    return _is_defined_in(pack, "torch.autograd.graph", "save_on_cpu")


def checkpoint_of(pack: Any) -> Any:
    """If that is the hook of a non-reentrant checkpoint, the object whose `recompute_fn` runs the second pass."""
    cells = getattr(pack, "__closure__", None) if _is_defined_in(pack, _CHECKPOINT, "_checkpoint_hook") else None
    return next((cell.cell_contents for cell in cells or () if hasattr(cell.cell_contents, "recompute_fn")), None)


class Progress(NamedTuple):
    """How far a pass of a non-reentrant checkpoint has come."""

    frame: Any
    saved: int
    first_pass: bool


def progress_under(pack: Any) -> Progress | None:
    """If that is the hook of either pass of one."""
    if frame := checkpoint_of(pack):
        return Progress(frame, len(frame.weak_holders), True)
    if not _is_defined_in(pack, _CHECKPOINT, "_recomputation_hook"):
        return None
    pack = inspect.unwrap(pack)
    cells = {name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)}
    frame = cells["target_frame_ref"]()
    return Progress(frame, frame.recomp_counter[cells["gid"]], False)


def is_checkpoints(pack: Any) -> bool:
    return getattr(pack, "__module__", None) == _CHECKPOINT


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


@probe("the switch does not reach into the recomputation of a checkpoint")
def can_recompute() -> bool:
    seen: list[str] = []
    passes: list[Progress] = []

    def replace(owner: Any, name: str) -> None:
        earlier = getattr(owner, name)
        setattr(owner, name, lambda *args: seen.append(name) or earlier(*args))  # type: ignore[func-returns-value]

    def function(x: Tensor) -> Tensor:
        for node in reentrant_checkpoints():
            replace(node, "run_function")
        for frame in filter(None, map(checkpoint_of, pack_hooks())):
            replace(frame, "recompute_fn")
        x = x.sin()
        passes.extend(filter(None, map(progress_under, pack_hooks())))
        return x.sin()

    for reentrant in (True, False):
        x = torch.ones((), requires_grad=True)
        sys.modules[_CHECKPOINT].checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    frame = passes[0].frame
    return seen == ["run_function", "recompute_fn"] and passes == [(frame, 1, True), (frame, 1, False)]


def _is_selective(mode: object) -> bool:
    module = sys.modules.get(_CHECKPOINT)
    kinds = [getattr(module, name, None) for name in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")]
    return all(kinds) and isinstance(mode, tuple(filter(None, kinds)))


def in_selective_checkpoint() -> bool:
    return any(_is_selective(_C._get_dispatch_stack_at(at)) for at in range(_C._len_torch_dispatch_stack()))


def outside_selective_checkpoints(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under the other dispatch modes alone."""
    lifted = []
    while in_selective_checkpoint():
        lifted.append(_C._pop_torch_dispatch_stack(None))
    others = [mode for mode in lifted if not _is_selective(mode)]
    for mode in reversed(others):
        _C._push_on_torch_dispatch_stack(mode)
    try:
        return function(*args)
    finally:
        for _ in others:
            _C._pop_torch_dispatch_stack(None)
        for mode in reversed(lifted):
            _C._push_on_torch_dispatch_stack(mode)


# In-place writes to the views that a Function returns.

_WRITABLE, _PROTECTED = (
    getattr(getattr(getattr(_C, "_autograd", None), "CreationMeta", None), name, None)
    for name in ("DEFAULT", "MULTI_OUTPUT_NODE")
)


def writable(x: Tensor) -> bool | None:
    """Whether a new view of `x` may be written in place. None where only torch's own view op records it rightly."""
    try:
        rights = x._is_view() and _C._autograd._get_creation_meta(x)
    except (AttributeError, TypeError):  # the router asks before the probe has run, and that reports it
        return None
    return True if rights is False or rights == _WRITABLE else False if rights == _PROTECTED else None


version: Callable[[Tensor], int] = operator.attrgetter("_version")


def is_view(x: Tensor) -> bool:
    return x._is_view()


def was_written(x: Tensor) -> bool:
    """Whether the last thing that autograd saw of x was a write to a part of it."""
    return type(x.grad_fn).__name__ == "CopySlices"


def rights(writable: bool) -> object:
    """For `set_rights`: to be written in place, which a Function's views refuse, or to refuse in the words of split."""
    return _WRITABLE if writable else _PROTECTED


set_rights: Any = getattr(getattr(_C, "_autograd", None), "_set_creation_meta", None)


def grant(views: Sequence[Tensor], writable: bool) -> None:
    granted = rights(writable)
    for view in views:
        set_rights(view, granted)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x[:1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.cat([grad, torch.zeros(1)])


@probe("views use the torch ops")
def can_view() -> bool:
    leaf = torch.ones(2, requires_grad=True)
    base = leaf * 1
    view = _Head.apply(base)
    grant([view], True)
    view.mul_(3)
    with torch.no_grad():
        blind = base[:1]
    grant([view], False)
    inherited = list(map(writable, (base[:1], view, base.unbind()[0], blind))) == [True, False, False, None]
    return inherited and torch.autograd.grad(base.sum(), leaf)[0].tolist() == [3, 1]


# The autograd engine.


def graph_task() -> int:
    return _C._current_graph_task_id()


def running_node() -> object:
    return _C._current_autograd_node()


def before_node_hooks(function: Any, prepare: Callable[[Any], None]) -> None:
    """Call `prepare(node)` whenever a hook is registered on one of the nodes of our `function`."""

    def register_hook(node: Any, hook: Any) -> Any:
        prepare(node)
        return _C._FunctionBase.register_hook(node, hook)

    with contextlib.suppress(AttributeError):  # the probe reports it
        function._backward_cls.register_hook = register_hook


def node_hooks(node: Any) -> list[dict[int, Any]]:
    """The live tables of the hooks before and after one of torch's nodes."""
    with node.register_prehook(bool) as before, node.register_hook(bool) as after:  # any callable, removed at once
        return [before.hooks_dict_ref(), after.hooks_dict_ref()]


def edge_of(x: Tensor) -> Any:
    """The node that takes x's gradient, if views of x are recorded. A leaf's lives only while something holds it."""
    if edge := x.grad_fn:
        return edge
    alias = x[...].grad_fn
    return alias and alias.next_functions[0][0]


def is_in_graph(x: Any) -> bool:
    """False only for a leaf that has no such node."""
    return not x.is_leaf or x._use_count() > 1


def run_after(node: Any, other: Any) -> bool:
    """When both are ready, let the engine take `other` first, and then our `node`.

    That is refused if many nodes were made between them: to wait for those might delay a gradient past FSDP2's hooks.
    """
    near = 0 < node._sequence_nr() - other._sequence_nr() <= 64
    if near:
        node._set_sequence_nr(max(other._sequence_nr() - 1, 0))
    return near


def run_when_ready(node: Any) -> None:
    """However old our `node` is, let the engine take it before the others."""
    node._set_sequence_nr(1 << 62)


def holders(x: Any) -> tuple[int, tuple[int, ...]]:
    """Which storage x has, and the references to x and to that storage, from C++ and from Python."""
    storage = x.untyped_storage()
    address = storage._cdata
    return address, (x._use_count(), _C._storage_Use_Count(address), sys.getrefcount(x), sys.getrefcount(storage))


def after_graph_task(callback: Callable[[], None]) -> None:
    """Call back if the running backward pass succeeds. However it ends, `callback` lives until then and no longer."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Whether `node` is part of the running backward pass. For the pass's sole root the answer may be either."""
    return _C._will_engine_execute_node(node)


@probe("separate view calls do not share a gradient")
def can_fuse() -> bool:
    leaf = torch.ones(2, requires_grad=True)
    seen: list[object] = [is_in_graph(leaf)]
    used, also_used, unused = (_Head.apply(leaf) for _ in range(3))
    seen.append(is_in_graph(leaf) and edge_of(leaf).variable is leaf)

    def look(grad: Tensor) -> None:
        seen.extend(will_run(view.grad_fn) for view in (used, also_used, unused))
        seen.append(graph_task() >= 0 and type(running_node()) is _Head._backward_cls)
        after_graph_task(lambda: seen.append("ended"))

    used.register_hook(look)
    torch.autograd.grad((used + also_used).sum(), leaf)

    native: Any = leaf[:1]
    later, hooks = _Head.apply(leaf), node_hooks(native.grad_fn)
    run_after(later.grad_fn, native.grad_fn)
    native.grad_fn.register_prehook(lambda grads: seen.append(list(map(len, hooks))))
    later.register_hook(lambda grad: seen.append("later"))
    torch.autograd.grad((native + later).sum(), leaf)
    return seen == [False, True, True, True, False, True, "ended", [1, 0], "later"]
