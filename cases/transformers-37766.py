"""Trains a small GPT-NeoX with the Trainer. All sequences have one length, so accumulating should change nothing."""

import argparse
import tempfile

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()

transformers.set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=128, **sizes))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (32, 16))]
arguments = transformers.TrainingArguments(
    output_dir=tempfile.mkdtemp(),
    per_device_train_batch_size=options.batch,
    gradient_accumulation_steps=options.accumulate,
    max_steps=3,
    learning_rate=1e-3,
    max_grad_norm=0,
    save_strategy="no",
    report_to=[],
)
transformers.Trainer(model, arguments, train_dataset=samples).train()
