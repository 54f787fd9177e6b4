"""How a case names a transformers model, and how that is downscaled."""

import json
from pathlib import Path

import pytest

from repro.case.hf_config import config_file_name
from repro.run.prepare import save_case
from repro.utils.errors import BadInput
from tests.hf_configs import GPT2, LLAMA, T5
from tests.synthetic import prepare

FSDP2 = {"distributed_mode": "fsdp2", "max_iters": 3}


def planned(config, stated="config.json", text=None, **keys):
    Path("config.json").write_bytes(text or json.dumps(config).encode())
    return prepare(**{"model": None, "hf_model": stated, "flags": FSDP2, "stack": "2026-07"} | keys)


def trained_config(config, **keys):
    return config | planned(config, **keys).variants[0].launches[0].job.model.config


def test_grouped_queries_stay_grouped_and_divisible_by_tp_size():
    small = trained_config(LLAMA, gpus_per_node=8, flags=FSDP2 | {"tp_size": 4})
    heads, groups = small["num_attention_heads"], small["num_key_value_heads"]
    assert (small["num_hidden_layers"], small["block_size"], small["vocab_size"]) == (2, 32, 256)
    assert small["hidden_size"] <= 128 and heads > groups and groups % 4 == 0


def test_each_architecture_is_downscaled_under_its_own_keys():
    gpt2, t5 = trained_config(GPT2), trained_config(T5 | {"num_decoder_layers": 6})
    assert (gpt2["n_embd"], gpt2["n_layer"], gpt2["vocab_size"]) == (64, 2, 257), "the vocabulary stays odd"
    assert (t5["d_model"], t5["num_layers"], t5["num_decoder_layers"], t5["d_kv"] * t5["num_heads"]) == (64, 2, 2, 64)


def test_a_layer_of_each_kind_and_a_short_window_are_kept():
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    small = trained_config(LLAMA | {"layer_types": (kinds * 6)[:32], "sliding_window": 512})
    assert (small["layer_types"], small["sliding_window"]) == (["sliding_attention", "full_attention"], 8)


@pytest.mark.parametrize("stated", ["config.json", ".", "./config.json"])
def test_the_config_travels_with_the_run_and_the_stack_gains_transformers(stated):
    plan = planned(LLAMA, stated, text=b"\xef\xbb\xbf" + json.dumps(LLAMA, indent=1).replace("\n", "\r\n").encode())
    save_case(plan, Path("run"))

    name = config_file_name(stated)
    assert json.loads(Path("run/case.files", name).read_text()) == LLAMA and config_file_name(name) == name
    assert plan.variants[0].variant.stack.spec.packages[-1] == "transformers"


def test_use_hf_names_the_model_that_a_litgpt_config_was_made_from():
    Path("case.files").mkdir()
    Path("case.files/meta-llama-Meta-Llama-3-8B.json").write_text(json.dumps(LLAMA))
    job = prepare(flags=FSDP2 | {"use_hf": True}, stack="2026-07").variants[0].launches[0].job
    assert (job.model.kind, job.model.config["hidden_size"]) == ("huggingface", 64)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"text": b"{"}, "config.json cannot be used: Expecting"),
        ({"text": b"[]"}, "it has no model_type"),
        ({"text": b'{"model_type": "vit", "hidden_size": 8}'}, "it has no num_hidden_layers"),
        ({"text": b"\xff"}, "is not UTF-8 text"),
        ({"config": {"hidden_size": "wide"}}, "hidden_size must be a whole number"),
        ({"stated": "other.json"}, "other.json cannot be read"),
        ({"stated": "no/such/folder"}, "neither a file or folder beside the case, nor a name on the hub"),
        ({"flags": {"distributed_mode": "ddp", "tp_size": 2}}, "tp_size goes only with distributed_mode none"),
        ({"flags": {"tp_size": 3}}, "tp_size 3 does not divide the 2 ranks"),
    ],
)
def test_bad_input_is_named(keys, words):
    Path("config.json").write_bytes(keys.pop("text", json.dumps(LLAMA).encode()))
    stated = keys.pop("stated", "config.json")
    with pytest.raises(BadInput, match=words):
        prepare(**{"model": None, "hf_model": stated, "flags": FSDP2} | keys)
