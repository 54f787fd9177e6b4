"""Small configurations of published architectures, with their dropout and norms as their libraries set them.

The variable ARCHITECTURE chooses one. The model's code is entirely that of transformers, timm or torchvision.
"""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

NAME = os.environ["ARCHITECTURE"]
OTHER_KERNELS = "OTHER_KERNELS" in os.environ
"""Whether to compute the same with other kernels of attention and convolution, which round differently."""
VOCABULARY, LENGTH, IMAGE, CLASSES = 500, 16, 32, 10
_ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_TEXT = _ENCODER | {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH}
_DECODER = _TEXT | {"num_key_value_heads": 2, "use_cache": False}
_GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
_T5 = {"d_model": 48, "d_kv": 12, "d_ff": 96, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}

TRANSFORMERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", "BertLayer", _TEXT),
    "gpt2": ("GPT2LMHeadModel", "GPT2Block", _GPT2 | {"vocab_size": VOCABULARY, "use_cache": False}),
    "t5": ("T5ForConditionalGeneration", "T5Block", _T5 | {"vocab_size": VOCABULARY, "use_cache": False}),
    "mixtral": ("MixtralForCausalLM", "MixtralDecoderLayer", _DECODER | {"num_local_experts": 4}),
    "vit": (
        "ViTForImageClassification",
        "ViTLayer",
        _ENCODER | {"image_size": IMAGE, "patch_size": 8, "num_labels": 10},
    ),
}
"""The model class, the block class and the configuration of each architecture from transformers."""


def _library_model() -> nn.Module:
    if NAME in TRANSFORMERS:
        model_class, _, config = TRANSFORMERS[NAME]
        architecture = getattr(_modeling(), model_class)
        kernel = "eager" if OTHER_KERNELS else None
        return architecture(architecture.config_class(**config, attn_implementation=kernel))
    if NAME == "resnet":
        return import_module("timm").create_model("test_resnet", num_classes=CLASSES)
    if NAME == "mobilenet":
        mobilenet = import_module("torchvision.models").MobileNetV2
        return mobilenet(CLASSES, 0.25, inverted_residual_setting=[[1, 32, 1, 1], [6, 64, 2, 2]])
    return import_module("timm").create_model("test_convnext", num_classes=CLASSES, drop_path_rate=0.1)


def _modeling() -> Any:
    return import_module(f"transformers.models.{NAME}.modeling_{NAME}")


class Model(nn.Module):
    """Returns the loss of the library's model."""

    def __init__(self) -> None:
        super().__init__()
        self.net = _library_model()

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if NAME in TRANSFORMERS:
            return self.net(inputs, labels=labels).loss
        return nn.functional.cross_entropy(self.net(inputs), labels)


BLOCKS = [getattr(_modeling(), TRANSFORMERS[NAME][1]) if NAME in TRANSFORMERS else nn.Conv2d]


def build_model() -> nn.Module:
    torch.backends.mkldnn.enabled = not OTHER_KERNELS  # type: ignore[assignment, unused-ignore]
    return Model()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    if NAME in ("bert", "gpt2", "t5", "mixtral"):  # Most rows of the embedding are not hit in any one step.
        tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=generator)
        return tokens, tokens.clone()
    return torch.randn(4, 3, IMAGE, IMAGE, generator=generator), torch.randint(CLASSES, (4,), generator=generator)
