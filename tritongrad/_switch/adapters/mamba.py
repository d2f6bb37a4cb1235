"""The scan of transformers' Mamba, FalconMamba, Jamba and Zamba. Their decoding steps call another function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad._ops.selective.api import selective_scan
from tritongrad._switch.adapters.binding import Adapter


def _scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Any:
    """The last two choose among the library's ways to the same result.

    Like mamba_ssm's, the result has the dtype of `hidden_states`. The loop's is fp32, which the model then rounds.
    """
    return selective_scan(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


def _example(rand: Callable[..., Tensor]) -> dict[str, Any]:
    batch, channels, length, n = 2, 3, 5, 4
    return {
        "hidden_states": rand(batch, channels, length),
        "dt": rand(batch, channels, length),
        "A": -rand(channels, n),
        "B": rand(batch, n, length),
        "C": rand(batch, n, length),
        "D": rand(channels),
        "z": rand(batch, channels, length),
        "delta_bias": rand(channels),
        "delta_softplus": True,
        "return_last_state": True,
    }


MAMBA = Adapter("selective_scan", None, "mamba_selective_scan", _scan, _example)
