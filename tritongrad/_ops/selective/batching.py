"""The selective scan under `vmap`.

The parameters (A, D, the bias, and a B or C that does not vary with time) belong to channels, and their gradients are
sums over the batch. So samples that share them become more sequences of the batch. Samples that have their own, or
want their own gradients of them, become more channels, with groups of their own in B and C.
"""

from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from tritongrad._core.batching import BatchingRule, Run, expanded, one_by_one, samples_in
from tritongrad._ops.selective.problem import Operands, Settings, runs_along_channels


def _present(given: Operands) -> dict[str, Tensor]:
    return {name: x for name, x in given._asdict().items() if x is not None}


def _is_parameter(name: str, x: Tensor) -> bool:
    return name in ("A", "D", "delta_bias") or (name in ("B", "C") and x.ndim == 3)


def _into_batch(x: Tensor, samples: int) -> Tensor:
    return expanded(x, samples).flatten(0, 1)


def _into_channels(x: Tensor, samples: int) -> Tensor:
    """From samples x batch x channels x anything. Where that takes a copy, the contiguous dim stays the same."""
    x = expanded(x, samples).transpose(0, 1)
    if x.ndim == 4 and runs_along_channels(x.stride()[1:]):
        return x.movedim(3, 1).flatten(2).mT
    return x.flatten(1, 2)


def _out_of(x: Tensor, dim: int, samples: int) -> Tensor:
    """With the samples, which are part of `dim`, in front again."""
    return x.unflatten(dim, (samples, x.shape[dim] // samples)).movedim(dim, 0)


def _operands_as_batch(given: Operands, samples: int) -> list[Tensor]:
    return [x[0] if _is_parameter(name, x) else _into_batch(x, samples) for name, x in _present(given).items()]


def _operands_as_channels(given: Operands, samples: int) -> list[Tensor]:
    def folded(name: str, x: Tensor) -> Tensor:
        if name == "resets":
            return x[0]
        if _is_parameter(name, x):
            return _into_batch(x, samples)
        return _into_channels(x.unsqueeze(2) if name in ("B", "C") and x.ndim == 4 else x, samples)

    return [folded(name, x) for name, x in _present(given).items()]


def _shares_parameters(given: Operands) -> bool:
    return all(x.shape[0] == 1 for name, x in _present(given).items() if _is_parameter(name, x))


def _fits_channels(given: Operands) -> bool:
    """All channels share the resets. The checkpoints are laid out by groups, which only a varying B or C can have."""
    return (given.resets is None or given.resets.shape[0] == 1) and max(given.B.ndim, given.C.ndim) > 3


def _forward(run: Run, settings: Settings, *operands: Tensor) -> Sequence[Tensor]:
    given, samples = settings.operands(operands), samples_in(operands)
    if _shares_parameters(given):
        return [_out_of(x, 0, samples) for x in run(settings, *_operands_as_batch(given, samples))]
    if not _fits_channels(given):
        return one_by_one(run, settings, *operands)
    results = run(settings, *_operands_as_channels(given, samples))
    dims = 1, *[1] * settings.last_state, 2  # in the checkpoints, the chunks come before the channels
    return [_out_of(x, dim, samples) for x, dim in zip(results, dims, strict=False)]


def _backward(run: Run, settings: Settings, *tensors: Tensor) -> Sequence[Tensor]:
    dout, dlast, given, checkpoints = settings.for_backward(tensors)
    incoming, samples, operands = [dout] if dlast is None else [dout, dlast], samples_in(tensors), _present(given)
    parameters = [_is_parameter(name, x) for name, x in operands.items()]
    if _shares_parameters(given) and not any(compress(parameters, settings.wanted)):
        *incoming, checkpoints = [_into_batch(x, samples) for x in (*incoming, checkpoints)]
        results = run(settings, *incoming, *_operands_as_batch(given, samples), checkpoints)
        # The parameters' gradients are sums over all the samples here, but nothing reads them.
        both = zip(results, parameters, strict=False)
        return [expanded(x[None], samples) if shared else _out_of(x, 0, samples) for x, shared in both]
    if not _fits_channels(given):
        return one_by_one(run, settings, *tensors)
    incoming, checkpoints = [_into_channels(x, samples) for x in incoming], expanded(checkpoints, samples).movedim(0, 2)
    results = run(settings, *incoming, *_operands_as_channels(given, samples), checkpoints.flatten(2))
    return [
        (x if parameter else _out_of(x, 1, samples)).reshape(samples, *operand.shape[1:])
        for x, operand, parameter in zip(results, operands.values(), parameters, strict=False)
    ]


SELECTIVE = BatchingRule(_forward, _backward)
