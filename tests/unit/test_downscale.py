import pytest

from repro.models.downscale import downscale
from repro.models.litgpt.catalogue import Catalogue, with_derived_sizes
from repro.utils import paths
from tests.support import NEWEST
from tests.synthetic import prepare

CATALOGUES = sorted(paths.LOCKS.glob("*.models.json"))


def traits(config, ranks):
    heads, groups, size = config["n_head"], config["n_query_groups"], config["head_size"]
    rows = [config["n_embd"], (heads + 2 * groups) * size, config["intermediate_size"], config["padded_vocab_size"]]
    window = config.get("sliding_window_size")
    return {
        "divides": [length % ranks == 0 for length in [*rows, config.get("moe_intermediate_size") or 0]],
        "attention": (groups == heads, groups == 1),
        "experts": (config["n_expert"], config["n_expert_per_token"]),
        "window": bool(window and window < config["block_size"]),
        "layer kinds": set(config.get("sliding_window_indices") or []),
        "even rotation": int(config["rotary_percentage"] * size) % 2,
    }


@pytest.mark.parametrize("path", CATALOGUES, ids=lambda path: path.name)
@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 8, 24, 64])
def test_every_model_shrinks_and_keeps_its_traits(path, ranks):
    catalogue = Catalogue.read(path)
    assert len(catalogue.models) > 50
    for name in catalogue.models:
        full = with_derived_sizes(catalogue.config(name))
        small = with_derived_sizes(full | downscale(full, {ranks}))
        assert traits(small, ranks) == traits(full, ranks), name
        assert small["n_embd"] <= 256, name
        assert small["n_layer"] <= 2, name


def model(**keys):
    plan = prepare(**{"gpus_per_node": 8, "flags": {"distributed_mode": "fsdp", "bucketing_mode": "block"}} | keys)
    return plan.variants[0].launches[0].job.model


def test_llama_3():
    assert model().config == {
        "n_layer": 2,
        "n_embd": 64,
        "n_head": 8,
        "n_query_groups": 2,
        "head_size": 8,
        "intermediate_size": 224,
        "padded_vocab_size": 256,
        "block_size": 32,
    }


def test_an_odd_vocabulary_and_a_tie_survive():
    job_model = model(config={"padded_vocab_size": 32001, "tie_embeddings": True})
    assert (job_model.config["padded_vocab_size"], job_model.tie_embeddings, job_model.on_meta) == (257, True, False)


def test_a_case_overrides_the_rule():
    config = model(stack=NEWEST, model="Gemma-3-1b-it", cpu_config={"n_layer": 5, "block_size": 128}).config
    assert (config["n_layer"], config["block_size"], config["rope_indices"]) == (5, 128, [1, 0, 1, 0, 1])


def test_a_difference_that_shrinking_erases_is_a_caveat():
    plan = prepare(variants={"first": {}, "second": {"flags": {"block_size": 2048}, "config": {"norm_eps": 0.1}}})
    assert plan.run_spec().doubts == ["shrinking erased a difference between the variants' models"]
