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


def build_mamba(
    device: str, toy: bool, batch: tuple[int, int] = (4, 512), layers: int = 2, autocast: bool = False
) -> tuple[nn.Module, Tensor]:
    """Layers of Mamba-130m, which has 24. Without the `mamba_ssm` kernels it loops over the positions."""
    from transformers import MambaConfig

    if toy:
        config = MambaConfig(vocab_size=16, num_hidden_layers=1, hidden_size=4, state_size=2, **_COMMON)
        return _build(config, torch.float32, (1, 3), device)
    config = MambaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **_COMMON)
    return _build(config, torch.float32, batch, device, autocast)


def build_recurrent_gemma(device: str, toy: bool, batch: tuple[int, int] = (16, 512)) -> tuple[nn.Module, Tensor]:
    """Three layers of RecurrentGemma-2B, under autocast. Two read two tensors and write one at every position."""
    from transformers import RecurrentGemmaConfig

    if toy:
        sizes: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = RecurrentGemmaConfig(vocab_size=16, num_hidden_layers=3, **sizes, **_COMMON)
        return _build(config, torch.float32, (1, 12), device)
    config = RecurrentGemmaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, **_COMMON)
    return _build(config, torch.float32, batch, device, autocast=True)


def checkpointed(model: nn.Module, *batch: Tensor) -> tuple[Any, ...]:
    """What a builder returned, with each layer under a gradient checkpoint."""
    inner: Any = model.model
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    return model, *batch


def build_mamba2(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """Two layers of Mamba2-130m. Without the `mamba_ssm` kernels it takes running sums within chunks."""
    from transformers import Mamba2Config

    sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "hidden_size": 768, "num_heads": 24}
    if toy:
        sizes = {"vocab_size": 16, "num_hidden_layers": 1, "hidden_size": 4, "num_heads": 2}
        sizes |= {"head_dim": 4, "state_size": 2, "chunk_size": 2}
    return _build(Mamba2Config(n_groups=1, **sizes, **_COMMON), torch.float32, (1, 4) if toy else (2, 512), device)


def build_qwen3_next(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """One layer of each kind of Qwen3-Next, with dense MLPs. Without `fla` the delta rule loops over chunks."""
    from transformers import Qwen3NextConfig

    sizes: dict[str, Any] = {"vocab_size": VOCABULARY}
    if toy:
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
        sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        sizes |= {"linear_key_head_dim": 2, "linear_value_head_dim": 2}
    kinds = ["linear_attention", "full_attention"]
    config = Qwen3NextConfig(num_hidden_layers=2, layer_types=kinds, mlp_only_layers=[0, 1], **sizes, **_COMMON)
    return _build(config, torch.float32 if toy else torch.bfloat16, (1, 4) if toy else (4, 2048), device)


def build_llama(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """Two layers of Llama-3.2-1B, whose only views are its rotary halves."""
    from transformers import LlamaConfig

    sizes: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    if toy:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1 if toy else 2, **sizes, **_COMMON)
    return _build(config, torch.float32 if toy else torch.bfloat16, (1, 4) if toy else (8, 2048), device)


def build_gpt2(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    """Four layers of GPT-2, under autocast and without dropout. It splits its fused QKV projection."""
    from transformers import GPT2Config

    sizes: dict[str, Any] = {"n_layer": 1, "n_embd": 8, "n_head": 2} if toy else {"n_layer": 4}
    config = GPT2Config(vocab_size=VOCABULARY, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes, **_COMMON)
    return _build(config, torch.float32, (1, 4) if toy else (16, 1024), device, autocast=not toy)


class ImageClassifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            return self.model(pixel_values=images, labels=labels).loss


def build_vit(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    """Four layers of ViT-B/16, under autocast. Its one view is the class token."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes: dict[str, Any] = {"num_hidden_layers": 4}
    if toy:
        sizes = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8, "image_size": 16}
    config, batch = ViTConfig(num_labels=1000, **sizes), 2 if toy else 128
    with torch.device(device):
        images, labels = torch.randn(batch, 3, config.image_size, config.image_size), torch.randint(1000, (batch,))
        model = ViTForImageClassification(config)
    return ImageClassifier(model.to(device)), images, labels
