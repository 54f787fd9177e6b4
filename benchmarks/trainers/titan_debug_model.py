"""Trains torchtitan's debug model with its own trainer, on a text and a tokenizer that are made up here.

All arguments but `--fault` are torchtitan's. The text is one global batch, so that every layout trains on the same.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torchtitan import train
from torchtitan.config import ConfigManager

SEQUENCE, BATCH = 32, 4
HAS_FAULT = "--fault" in sys.argv


class SeededTrainer(train.Trainer):  # type: ignore[misc]
    """Starts from one set of weights, as a seed checkpoint would. torchtitan's own depend on the layout."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        (model,), generator = self.model_parts, torch.Generator().manual_seed(0)
        matrices = {name: weight.shape for name, weight in model.named_parameters() if weight.ndim == 2}
        weights = {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in matrices.items()}
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True, strict=False))
        if HAS_FAULT:
            self.optimizers.optimizers[0].register_step_post_hook(self._disturb)

    def _disturb(self, *_: Any) -> None:
        if self.step == 3:
            self.model_parts[0].layers["4"].feed_forward.w2.weight.detach().mul_(1.05)


assets, words = Path(tempfile.mkdtemp()), [f"w{number}" for number in range(200)]
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer.save(str(assets / "tokenizer.json"))
texts = [" ".join(random.Random(row).choices(words, k=SEQUENCE + 1)) for row in range(BATCH)]
(assets / "text").mkdir()
(assets / "text" / "train.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
arguments = [
    *("--model.name", "llama3", "--model.flavor", "debugmodel", "--model.hf-assets-path", str(assets)),
    *("--training.dataset", "c4_test", "--training.dataset-path", str(assets / "text")),
    *("--training.seq-len", str(SEQUENCE), "--training.global-batch-size", str(BATCH), "--training.steps", "5"),
    *("--training.mixed-precision-param", "float32", "--lr-scheduler.warmup-steps", "2"),
    *("--job.dump-folder", str(assets), "--activation-checkpoint.mode", "none"),
    *(argument for argument in sys.argv[1:] if argument != "--fault"),
]
trainer = SeededTrainer(ConfigManager().parse_args(arguments))
trainer.train()
trainer.close()
torch.distributed.destroy_process_group()
