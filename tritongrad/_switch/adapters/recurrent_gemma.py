"""The recurrence of transformers' RecurrentGemma."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._ops.scans.api.linear import linear_scan
from tritongrad._switch.adapters.binding import Adapter


def _scan(
    self: object,
    hidden_states: Tensor,
    recurrent_gate: Tensor,
    reset: Tensor,
    recurrent_states: Tensor | None,
    acc_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    # The layer keeps its last state, so a checkpoint's second pass may find one where the first had none. Both must
    # save the same tensors.
    if recurrent_states is None:
        recurrent_states = hidden_states.new_zeros(hidden_states.shape[::2], dtype=acc_dtype)
    initial = recurrent_states.to(recurrent_gate.device)
    states, last = linear_scan(recurrent_gate, hidden_states, 1, initial=initial, resets=reset, return_last_state=True)
    return states.to(hidden_states.dtype), last.to(acc_dtype)


def _example(rand: Callable[..., Tensor]) -> dict[str, Any]:
    return {
        "self": None,
        "hidden_states": rand(2, 5, 3),
        "recurrent_gate": rand(2, 5, 3),
        "reset": torch.eye(5, dtype=torch.bool, device="cpu")[[0, 3], :, None],
        "recurrent_states": rand(2, 3),
    }


def _obstacle(given: dict[str, Any]) -> str | None:
    if given["hidden_states"].shape[1] == 1:
        return "a single step has no loop"
    return None if given.get("acc_dtype", torch.float32) == torch.float32 else "acc_dtype is not float32"


RECURRENT_GEMMA = Adapter("linear_scan", "RecurrentGemmaRglru", "_rnn_scan", _scan, _example, _obstacle)
