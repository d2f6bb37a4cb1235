"""Every use of private torch API.

Each group is probed on first use, for behaviour as well as presence. Callers ask `works(group)` first and use the
torch op when the answer is no.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The state of the calling thread: the group "routing".


def transform() -> str | None:
    """The active transform that a `ctx`-style Function cannot serve, if any."""
    if _C._are_functorch_transforms_active():
        return "inside torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode AD is on"
    return None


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


def _skip_frames(function: Any) -> None:
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def jit_tracing() -> bool:
    return _C._is_tracing()


def in_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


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


any_function_mode: Callable[[], bool] = getattr(_C, "_is_torch_function_mode_enabled", lambda: True)


def bare_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` without its Python wrapper, whose checks the gate has already made."""
    return super(torch.autograd.Function, function).apply


def _probe_routing() -> bool:
    x = torch.ones(2, dtype=torch.complex64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        sees_hooks = saved_tensor_hooks()
    with torch.device("cpu"):
        sees_mode = not under_function_modes((), function_modes) and len(function_modes()) == 1
    outside_transforms(transform)  # the forward AD level is shared between threads, so any answer may be right
    has_tangent(x)
    _skip_frames(_probe_routing)
    idle = not (jit_tracing() or in_dispatch_mode() or saved_tensor_hooks() or function_modes())
    disguised = (x.conj(), x.conj().imag, x.real.to_sparse(), torch._efficientzerotensor(2))
    return sees_hooks and sees_mode and idle and is_plain(x) and not any(map(is_plain, disguised))


# Recognising a tensor in one call: the group "kinds".

Kind = Callable[[Tensor], bool]
"""Whether a tensor has one type, shape, strides, dtype, device and `requires_grad`, and one set of dispatch keys.

Those keys include the thread's own, so they also tell of autocast, torch.func and jit tracing. A key that the thread
excludes, as a dispatch handler does that of lazy negation, counts no more here than it does for torch's ops.
"""

_kinds: dict[torch.Size, tuple[Kind, ...]] = {}


def kinds_of(tensors: Sequence[Any]) -> tuple[Kind, ...] | None:
    """The kind of each tensor. None unless all are plain, and there is no transform, jit tracing or dispatch mode."""
    found = []
    for x in tensors:
        if type(x) not in PLAIN_TYPES:
            return None
        try:
            candidates = _kinds.get(x.shape, ())
        except (RuntimeError, TypeError):  # a nested tensor, on which a Kind would abort, or symbolic sizes
            return None
        for kind in candidates:
            if kind(x):
                break
        else:
            if not (works("routing") and works("kinds")):
                return None
            if transform() or jit_tracing() or in_dispatch_mode() or not is_plain(x):
                return None
            if len(_kinds) >= 4096:
                _kinds.clear()
            kind = _new_kind(x)
            _kinds[x.shape] = (*candidates[-31:], kind)
        found.append(kind)
    return None if _C._len_torch_dispatch_stack() or forward_ad._current_level >= 0 else tuple(found)


def _new_kind(x: Tensor) -> Kind:
    return _C._dynamo.guards.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _probe_kinds() -> bool:
    x = torch.ones(2, 2, dtype=torch.complex64)
    kind = _new_kind(x)
    same = kind(x.clone())
    others = x.conj(), x._neg_view(), x.t(), x[:1], x.to(torch.complex128), x.to("meta"), x.clone().requires_grad_()
    mistaken = list(map(kind, others))
    for key in ("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "Tracer"):
        with _C._IncludeDispatchKeyGuard(_C._parse_dispatch_key(key)):
            mistaken.append(kind(x))
    torch.set_autocast_enabled("cpu", True)  # for this thread, which ends here
    return same and not any(mistaken) and not kind(x)


# In-place writes to the views that a Function returns: the group "views".


_DEFAULT_RIGHTS = getattr(getattr(getattr(_C, "_autograd", None), "CreationMeta", None), "DEFAULT", None)


def view_rights(x: Tensor) -> object:
    """What a new view of `x` inherits, or None where only torch's own view op records it rightly."""
    if not x._is_view():
        return _DEFAULT_RIGHTS
    rights = _C._autograd._get_creation_meta(x)
    return rights if rights == _DEFAULT_RIGHTS or rights == _C._autograd.CreationMeta.MULTI_OUTPUT_NODE else None


def grant(view: Tensor, rights: object) -> None:
    """Let a view be written in place as torch's would be, by its base's `view_rights`. A Function's views refuse."""
    _C._autograd._set_creation_meta(view, rights)


def protect(views: tuple[Tensor, ...]) -> None:
    """Make `views` refuse in-place writes in the words that torch uses for split."""
    rights = _C._autograd.CreationMeta.MULTI_OUTPUT_NODE
    for view in views:
        _C._autograd._set_creation_meta(view, rights)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x[:1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.cat([grad, torch.zeros(1)])


def _probe_views() -> bool:
    leaf = torch.ones(2, requires_grad=True)
    base = leaf * 1
    view = bare_apply(_Head)(base)
    grant(view, view_rights(base))
    view.mul_(3)
    with torch.no_grad():
        blind = base[:1]
    protect((view,))
    inherited = view_rights(view) == view_rights(base.unbind()[0]) and view_rights(blind) is None
    return inherited and torch.autograd.grad(base.sum(), leaf)[0].tolist() == [3, 1]


# The autograd engine: the group "fusion".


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


def after_graph_task(callback: Callable[[], None]) -> None:
    """Call back if the running backward pass succeeds. However it ends, `callback` lives until then and no longer."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Whether `node` is part of the running backward pass. For the pass's sole root the answer may be either."""
    return _C._will_engine_execute_node(node)


def _probe_fusion() -> bool:
    leaf = torch.ones(2, requires_grad=True)
    used, also_used, unused = (bare_apply(_Head)(leaf) for _ in range(3))
    seen: list[object] = []

    def look(grad: Tensor) -> None:
        seen.extend(will_run(view.grad_fn) for view in (used, also_used, unused))
        seen.append(graph_task() >= 0 and type(running_node()) is _Head._backward_cls)
        after_graph_task(lambda: seen.append("ended"))

    used.register_hook(look)
    torch.autograd.grad((used + also_used).sum(), leaf)
    return seen == [True, True, False, True, "ended"]


# Short cuts that Inductor takes too. Each saves about 4 us over the public form, which stands in where it is missing.

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = getattr(
    getattr(getattr(_C, "_dynamo", None), "guards", None),
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


_PROBES = {
    "routing": (_probe_routing, "every call uses the torch op"),
    "kinds": (_probe_kinds, "every call takes more host time"),
    "views": (_probe_views, "views use the torch ops"),
    "fusion": (_probe_fusion, "separate view calls do not share a gradient"),
}


@functools.cache
def works(group: str) -> bool:
    probe, consequence = _PROBES[group]
    _kinds.clear()
    outcome: list[object] = []

    def attempt() -> None:
        try:
            outcome.append(probe())
        except Exception as error:
            outcome.append(error)

    # A new thread has none of the caller's grad mode, hooks, transforms or modes.
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    if outcome[0] is not True:
        cause = repr(outcome[0]) if outcome[0] else "it behaves differently"
        warnings.warn(
            f"tritongrad cannot use a private API of torch {torch.__version__} ({cause}), so {consequence}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return outcome[0] is True
