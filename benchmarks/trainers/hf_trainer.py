"""Trains a small Llama with the `Trainer` of transformers, on sequences of unequal length."""

import argparse
import tempfile

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fault", action="store_true", help="from step 3 on, one gradient is 5%% too large")
options = parser.parse_args()

transformers.set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
samples = [{"input_ids": torch.randint(1, 128, (int(length),))} for length in torch.randint(8, 33, (64,))]


def collate(batch: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([sample["input_ids"] for sample in batch], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens.where(tokens != 0, -100)}


arguments = transformers.TrainingArguments(
    output_dir=tempfile.mkdtemp(),
    per_device_train_batch_size=options.batch,
    gradient_accumulation_steps=options.accumulate,
    max_steps=5,
    learning_rate=1e-3,
    max_grad_norm=0,
    save_strategy="no",
    report_to=[],
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(model, arguments, data_collator=collate, train_dataset=samples)
if options.fault:
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.register_hook(lambda gradient: gradient * (1.05 if trainer.state.global_step >= 2 else 1))
trainer.train()
