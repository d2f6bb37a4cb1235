"""Unmodified Hugging Face models, built from a config. They need `transformers`; nothing is downloaded."""

from typing import Any

import torch
from torch import Tensor, nn

# A small vocabulary keeps the embedding and the loss from hiding the layers.
VOCABULARY = 1024
_COMMON: dict[str, Any] = {"use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class LanguageModel(nn.Module):
    def __init__(self, model: nn.Module, autocast: bool) -> None:
        super().__init__()
        self.model, self.autocast = model.train(), autocast

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
            return self.model(input_ids=tokens, labels=tokens).loss


def _build(
    config: Any, dtype: torch.dtype, batch: tuple[int, int], device: str, autocast: bool = False
) -> tuple[nn.Module, Tensor]:
    from transformers import AutoModelForCausalLM

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        return LanguageModel(model, autocast), torch.randint(3, config.vocab_size, batch)


def build_phi3(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """Two layers of Phi-3-mini, which slices its fused QKV projection and its rotary halves."""
    from transformers import Phi3Config

    if toy:
        config = Phi3Config(
            vocab_size=16, num_hidden_layers=1, hidden_size=16, intermediate_size=8, num_attention_heads=2, **_COMMON
        )
        return _build(config, torch.float32, (1, 4), device)
    return _build(Phi3Config(vocab_size=VOCABULARY, num_hidden_layers=2, **_COMMON), torch.bfloat16, (4, 2048), device)


def build_mamba(device: str, toy: bool, batch: tuple[int, int] = (4, 512)) -> tuple[nn.Module, Tensor]:
    """Two layers of Mamba-130m. Without the `mamba_ssm` kernels it indexes three tensors at every position."""
    from transformers import MambaConfig

    if toy:
        config = MambaConfig(vocab_size=16, num_hidden_layers=1, hidden_size=4, state_size=2, **_COMMON)
        return _build(config, torch.float32, (1, 3), device)
    return _build(MambaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **_COMMON), torch.float32, batch, device)


def build_recurrent_gemma(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """Three layers of RecurrentGemma-2B, under autocast. Two read two tensors and write one at every position."""
    from transformers import RecurrentGemmaConfig

    if toy:
        sizes: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = RecurrentGemmaConfig(vocab_size=16, num_hidden_layers=3, **sizes, **_COMMON)
        return _build(config, torch.float32, (1, 12), device)
    config = RecurrentGemmaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, **_COMMON)
    return _build(config, torch.float32, (16, 512), device, autocast=True)
