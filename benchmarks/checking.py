"""Each provider's outputs and gradients against a reference, before anything is timed."""

import math
import traceback
from collections.abc import Sequence
from typing import Any

import torch

import tritongrad
from benchmarks.case import Case
from benchmarks.libraries import LIBRARIES
from benchmarks.workload import Unavailable, Workload

OURS = ("ours", "always")

Measured = dict[str, dict[str, Any]]  # one case: provider -> quantity -> value

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_MODEL_PACKAGES = ("transformers", "torchdiffeq", "gpytorch", "torch_geometric")


def _relative_error(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if got.shape != expected.shape:
        raise ValueError(f"shape {tuple(got.shape)} where {tuple(expected.shape)} was expected")
    if got.is_complex():
        got, expected = (torch.view_as_real(x.resolve_conj()) for x in (got, expected))
    if not got.is_floating_point():
        return (got != expected).any().float()
    # Rounding the reference first forgives overflow and underflow that the dtype itself forces.
    expected = expected.to(got.dtype)
    wide = torch.promote_types(got.dtype, torch.float32)
    difference = (got.to(wide) - expected).masked_fill_(got == expected, 0)
    scale = torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0), dtype=wide)
    return (torch.linalg.vector_norm(difference) / scale.clamp_min(1e-30)).float()


@torch.no_grad()
def worst_error(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest |got - expected| / |expected| over the tensors. A wrong index counts as 1 and a NaN as huge."""
    error = torch.stack([_relative_error(a, b) for a, b in zip(got, expected, strict=True)]).max().item()
    return error if math.isfinite(error) else 1e38


def failure(error: Exception) -> dict[str, Any]:
    optional = isinstance(error, ModuleNotFoundError) and error.name in _MODEL_PACKAGES
    if optional or isinstance(error, Unavailable):
        return {"status": "unavailable", "message": str(error)}
    frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
    return {"status": "error", "message": f"{type(error).__name__}: {error}"[:2000] + f"\n{frames}"}


def _tolerance(case: Case, eager_error: float) -> float:
    # A whole step amplifies rounding, and its convolutions run in TF32.
    tolerance = max(_TOLERANCES[case.dtype.to_real()], 1e-3 if case.op == "step" else 0)
    # Rounding can move an argmax or a sign, in eager as much as here.
    return max(tolerance, 1.5 * eager_error if eager_error < 1e38 and not case.exact else 0)


def check(workload: Workload, names: Sequence[str]) -> Measured:
    """Runs one step of each provider, which also compiles it. One that fails does not stop the others."""
    case = workload.case
    results: Measured = {}
    expected: list[torch.Tensor] = []

    def run(name: str) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        provider = workload.provider(name)
        with provider.scope():
            outputs, gradients = provider.step()
        if case.table == "models":  # as one vector, since some are zero but for rounding, like that of a key's bias
            gradients = [torch.cat([gradient.flatten() for gradient in gradients])]
        return [y.detach() for y in outputs], gradients

    def check_one(name: str) -> dict[str, Any]:
        result: dict[str, Any] = {"status": "ok"}
        if name == case.reference and expected:
            return result
        with tritongrad.record() as calls:
            outputs, gradients = run(name)
        if name in LIBRARIES:
            return result
        if name in OURS:
            result["path"] = "+".join(sorted({call.path for call in calls}))
        if name == "ours" and case.memory_bound:
            result["least_bytes"] = case.least_traffic(workload.inputs, outputs)
        # Computed last, so that a provider that compiles for a long time holds little memory meanwhile.
        if not expected:
            expected.extend(x for tensors in run(case.reference) for x in tensors)
        result["error"] = worst_error([*outputs, *gradients], expected)
        return result

    for name in names:
        try:
            results[name] = check_one(name)
        except Exception as error:
            results[name] = failure(error)

    tolerance = _tolerance(case, results.get("eager", {}).get("error", 0))
    for name, result in results.items():
        if result.get("error", 0) > tolerance:
            result["message"] = f"relative error {result['error']:.2g} exceeds {tolerance:.2g}"
            if name in OURS:
                result["status"] = "wrong"
    return results
