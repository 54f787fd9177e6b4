"""Models of transformers on real ranks, and at full size on the virtual GPU."""

import json

import pytest

from tests.hf_configs import BERT, GPT2, LLAMA, T5
from tests.support import NEWEST, finding, not_held, run, write_case

pytestmark = [pytest.mark.stack, pytest.mark.xdist_group("transformers")]
TEXTS = {f"{config['model_type']}.json": json.dumps(config) for config in (LLAMA, GPT2, BERT, T5)}


def test_causal_masked_and_seq2seq_models_hold_against_one_rank():
    variants = {
        "one": {},
        "ddp": {"flags": {"distributed_mode": "ddp"}},
        "fsdp2": {"flags": {"distributed_mode": "fsdp2"}},
        "tp": {"flags": {"tp_size": 2, "sequence_parallel": True}},
    }
    layouts = {"llama": "tp", "bert": "fsdp2", "t5": "ddp"}
    matrix = {name: {"hf_model": f"{name}.json", "variants": ["one", layout]} for name, layout in layouts.items()}
    keys = {"stack": NEWEST, "model": None, "texts": TEXTS, "dtype": "float32", "flags": {"max_iters": 2}}
    invariants = ["loss", "gradients", "weights", "reload"]

    code, verdict = run(write_case(variants=variants, matrix=matrix, invariants=invariants, **keys))

    assert code == 0, not_held(verdict)
    assert {finding(verdict, layout, "gradients")["limit_from"] for layout in layouts.values()} == {"calibration"}


@pytest.mark.further_stack  # The newest stack has a lock of its own for the virtual GPU.
def test_tensor_parallelism_halves_the_layers_of_a_full_size_model_on_the_virtual_gpu():
    variants = {"one": {}, "tp": {"flags": {"tp_size": 2}}}
    flags = {"max_iters": 2, "n_layers": 4, "block_size": 128, "global_batch_size": 2}
    keys = {"stack": NEWEST, "model": None, "hf_model": "llama.json", "texts": TEXTS, "config": {"vocab_size": 1024}}

    code, verdict = run(
        write_case(variants=variants, flags=flags, invariants=[{"check": "peak_memory", "max_ratio": 0.56}], **keys)
    )

    assert code == 0, not_held(verdict)
    weights_of_layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    whole, _ = (row["peak"]["allocated"] for row in verdict["memory"])
    assert whole == pytest.approx(4 * weights_of_layer * 2 * 4, rel=0.08), "weights, gradients and two moments"
