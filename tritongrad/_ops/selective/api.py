"""selective_scan. Its plans import the kernels, and so Triton, on first use."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.function import Function
from tritongrad._core.plan import Runnable, packing
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.selective import reference
from tritongrad._ops.selective.batching import SELECTIVE
from tritongrad._ops.selective.problem import (
    REQUIRED,
    Operands,
    Settings,
    argument_error,
    gradient_layouts,
    strides_like,
)
from tritongrad._ops.selective.tiling import MOST_STATES, geometry


@kept_in_graphs
class SelectiveScan(Function):
    """Mamba's scan, with no expanded state in memory.

    Forward saves the operands, and the state before each chunk of steps. Backward computes each chunk again.
    """

    op_name, operands, optional, Settings = "selective_scan", 10, 10 - REQUIRED, Settings
    batching = SELECTIVE

    @staticmethod
    def apply(
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        delta_softplus: bool = False,
        return_last_state: bool = False,
        initial: Tensor | None = None,
        resets: Tensor | None = None,
        reverse: bool = False,
    ) -> Any:
        options = bool(delta_softplus), bool(return_last_state), bool(reverse)
        return route(SelectiveScan, (u, delta, A, B, C, D, z, delta_bias, initial, resets, *options), True)

    @classmethod
    def reference(cls, *args: Any) -> Any:
        if error := argument_error(Operands(*args[: cls.operands])):
            raise error
        settings = cls.settings_for(*args)
        results = reference.scan(settings, settings.operands(_present(args[: cls.operands])))
        return results if settings.last_state else results[0]

    @classmethod
    def choose(cls, sized: bool, *args: Any) -> checks.Decision:
        given = Operands(*args[: cls.operands])
        if obstacle := kernel_obstacle(given.u) or kernel_obstacle(given.A):
            return "torch", obstacle
        if argument_error(given):
            return "torch", "the arguments are not valid"
        if given.A.is_complex():
            return "torch", f"no kernel for {given.A.dtype}"
        if given.A.shape[1] > MOST_STATES:
            return "torch", f"no kernel for more than {MOST_STATES} states"
        return checks.at_any_size(*[x for x in given if x is not None])

    @classmethod
    def settings_for(cls, *args: Any) -> Any:
        operands, (softplus, last_state, reverse) = args[: cls.operands], args[cls.operands :]
        given = tuple([x is not None for x in operands[REQUIRED:]])
        return Settings(softplus, last_state, reverse, given, checks.wanted(*[x for x in operands if x is not None]))

    @classmethod
    def plan_forward(cls, settings: Any, *operands: Tensor) -> Runnable:
        from tritongrad._ops.selective.plan import plan_forward

        return plan_forward(settings, settings.operands(operands))

    @classmethod
    def plan_backward(cls, settings: Any, *tensors: Tensor) -> Runnable:
        from tritongrad._ops.selective.plan import plan_backward

        # A compiled graph has no note of what was saved, so that must agree with the incoming gradients.
        dout, dlast, given, checkpoints = settings.for_backward(tensors)
        fits = not argument_error(given) and not given.A.is_complex() and all(x.device == dout.device for x in tensors)
        fits = fits and dout.shape == given.u.shape and (dlast is None or dlast.shape == given.last_shape())
        if not fits or (checkpoints.shape, checkpoints.dtype) != (geometry(given).checkpoints(), given.real()):
            raise RuntimeError("a tensor that was saved for backward came back with another shape, dtype or device")
        return packing(plan_backward(settings, dout, dlast, given, checkpoints), tensors, [len(tensors) - 1])

    @classmethod
    def forward_in_torch(cls, settings: Any, *operands: Tensor) -> list[Tensor]:
        return reference.forward(settings, settings.operands(operands))

    @classmethod
    def backward_in_torch(cls, settings: Any, *tensors: Tensor) -> list[Tensor]:
        dout, dlast, given, _ = settings.for_backward(tensors)
        return reference.gradients(settings, given, dout, dlast)

    @classmethod
    def empty_results(cls, settings: Any, *operands: Tensor) -> list[Tensor]:
        given, u = settings.operands(operands), operands[0]
        shapes = [given.last_shape()] * settings.last_state + [geometry(given).checkpoints()] * any(settings.wanted)
        return [u.new_empty_strided(u.shape, strides_like(u)), *[u.new_empty(x, dtype=given.real()) for x in shapes]]

    @classmethod
    def empty_gradients(cls, settings: Any, *tensors: Tensor) -> list[Tensor]:
        layouts = filter(None, gradient_layouts(settings.for_backward(tensors)[2]))
        return [tensors[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]

    @classmethod
    def run(cls, spec: Specialization, *operands: Any) -> Any:
        tensors = _present(operands)
        results = cls.apply_node(*tensors, spec) if spec.differentiable else spec.forward(*tensors)
        return (results[0], results[1]) if spec.settings.last_state else results[0]

    @staticmethod
    def forward(ctx: Any, *operands_and_spec: Any) -> Sequence[Tensor]:
        *operands, spec = operands_and_spec
        *results, checkpoints = spec.forward(*operands)
        spec.save(ctx, *operands, checkpoints)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlast: Tensor | None = None) -> tuple[Tensor | None, ...]:
        spec, settings, saved = ctx.spec, ctx.spec.settings, ctx.saved_tensors
        if dout is None and dlast is None:
            return (None,) * (len(settings.wanted) + 1)
        if dout is None:
            dout, given = settings.operands(saved).without_result()
            saved = *[x for x in given if x is not None], saved[-1]
        tensors = (dout, *saved) if dlast is None else (dout, dlast, *saved)
        results = spec.backward(*tensors) or SelectiveScan.backward_in_torch(settings, *tensors)
        return *[results[at] if wanted else None for at, wanted in enumerate(settings.wanted)], None


def _present(operands: Sequence[Any]) -> list[Tensor]:
    """The operands that are not None, with the resets as batch x length."""
    tensors = [x for x in operands if x is not None]
    if operands[-1] is not None:
        tensors[-1] = tensors[-1].expand(tensors[0].shape[0], tensors[0].shape[2])
    return tensors


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial: Tensor | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
) -> Any:
    """Mamba's scan, with the arguments of mamba_ssm's `selective_scan_fn`. For each channel, with n states h:

        dt[t] = delta[t] + delta_bias, through softplus if `delta_softplus`
        h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * u[t] * B[t]
        result[t] = (dot(C[t], h[t]) + D * u[t]) * silu(z[t])

    The kernels never store all the states. Every floating-point tensor gets a gradient, and their dtypes may differ.

    Args:
        u: The input, batch x channels x length. Either time or the channels may be contiguous.
        delta: The step sizes, of the same shape.
        A: The rates, channels x n, which are negative for a state that decays. They may be complex.
        B: The weights of the input: batch x n x length, or batch x groups x n x length where each group serves
            consecutive channels, or channels x n if they do not vary with time.
        C: The weights of the states, in any of the same three forms.
        D: The weight of the skip connection, one for each channel.
        z: The gate, of the shape of `u`.
        delta_bias: What is added to `delta`, one value for each channel.
        delta_softplus: Whether the step sizes then go through softplus.
        return_last_state: Whether to return the state after the last step too.
        initial: The state before the first step, batch x channels x n. By default it is zero.
        resets: A bool mask that broadcasts to batch x length. Where it is set, nothing earlier counts.
        reverse: Whether to scan from the end.

    Returns:
        A tensor of the shape and dtype of `u`. With `return_last_state`, a pair of that and the last state,
        batch x channels x n, which is fp32 beside half types and can be the next call's `initial`.

    Raises:
        TypeError: An operand is not a tensor.
        RuntimeError: A shape, dtype or device does not fit. The message names the argument.

    Example:
        >>> u, delta = torch.randn(2, 8, 100), torch.rand(2, 8, 100)
        >>> A, B, C = -torch.rand(8, 16), torch.randn(2, 16, 100), torch.randn(2, 16, 100)
        >>> y, state = tritongrad.selective_scan(u, delta, A, B, C, return_last_state=True)
        >>> y.shape, state.shape
        (torch.Size([2, 8, 100]), torch.Size([2, 8, 16]))
    """
    options = bool(delta_softplus), bool(return_last_state), bool(reverse)
    return route(SelectiveScan, (u, delta, A, B, C, D, z, delta_bias, initial, resets, *options))
