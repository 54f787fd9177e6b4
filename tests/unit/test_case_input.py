"""Cases as people really save and mistype them."""

import codecs
import contextlib
import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from repro.case.schema import case_json_schema
from repro.run.describe import plan_data
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.utils.errors import BadInput
from tests.support import ROOT
from tests.synthetic import LAPTOP

CLEAN = """\
format: 1
title: A clean case
stack: "2024-07"
model: Llama-3-8B
flags:
  max_iters: 10
  distributed_mode: fsdp
  skip_data_sync: true
  learning_rate: 0.001
variants:
  eager: {}
  thunder: {flags: {compile: thunder}}
invariants:
  - check: weights
  - {check: loss, rtol: 0.001}
  - {check: peak_memory, max: 80 GB}
bug:
  violates: [loss]
"""


def read(content):
    Path("case.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan_data(make_plan(RunOptions("case.yaml"), LAPTOP))


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n  ", "\n\t"),
        f"```yaml\n{CLEAN}```\n",
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        f"---\n{CLEAN}...\n",
        edited("80 GB", "80GB"),
        edited("80 GB", "80000 mb"),
        edited("0.001", "1e-3"),
        edited("true", "True"),
        edited('"2024-07"', "2024-07"),
        edited("max_iters", "max-iters"),
        edited("max_iters", "--max_iters"),
        edited("learning_rate", "lr"),
        edited("flags:\n", "date: None\nflags:\n  sharding_size: None\n  low_precision_mode: None\n  use_hf: False\n"),
        edited("Llama-3-8B", "llama-3-8b"),
        edited("Llama-3-8B", "meta-llama/Meta-Llama-3-8B"),
        edited("model: Llama-3-8B\nflags:\n", "flags:\n  model_name: Llama-3-8B\n"),
        edited("eager: {}", "eager:"),
        edited("check: weights", "weights"),
        edited("eager: {}\n  thunder: {", "eager: &base {dtype: bfloat16}\n  thunder: {<<: *base, "),
    ],
    ids=lambda _: "",
)
def test_reads_like_the_clean_case(content):
    assert read(content) == read(CLEAN)


def test_gibibytes_are_not_gigabytes():
    assert read(edited("80 GB", "80 GiB"))["invariants"][2]["max"] == 80 * 2**30


def test_environment_values_stay_as_typed():
    env = read(CLEAN + "env: {A: 1.10, B: off, C: 010}\n")["variants"]["eager"]["env"]
    assert env == {"A": "1.10", "B": "off", "C": "010"}


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (edited("title", "titel"), 2, "unknown key 'titel'; did you mean 'title'?"),
        (edited("max_iters", "max_itres"), 6, "did you mean 'max_iters'?"),
        (edited("compile:", "complie:"), 12, "did you mean 'compile'?"),
        (edited("compile: thunder", "compile: thunder_cudn"), 12, "did you mean 'cudnn'?"),
        (edited("compile: thunder", "compile: inducter"), 12, "did you mean 'inductor'?"),
        (edited("check: weights", "check: wieghts"), 14, "did you mean 'weights'?"),
        (edited("mode: fsdp", "mode: fdsp"), 7, "did you mean 'fsdp'?"),
        (edited("Llama-3-8B", "Lama-3-8B"), 4, "did you mean 'Llama-3-8B'?"),
        (edited("2024-07", "2024_07"), 3, "did you mean '2024-07'?"),
        (edited('"2024-07"', "{as_of: 2024-07-29,\n  packages: [torch=2.4]}"), 4, "not a requirement"),
        (edited('"2024-07"', "{packages: [torch]}"), 3, "'as_of' is required"),
        (CLEAN + "model: phi-2\n", 19, "'model' is repeated; it is also on line 4"),
        (edited("flags:\n", "flags:\n  max-iters: 3\n"), 7, "repeated"),
        (edited("flags:\n", "flags:\n  lr: 3\n"), 10, "repeats"),
        (edited("format: 1", "format: 2\nnovelty: 1"), 1, "format 2 is not one that this version reads"),
        (edited("flags:\n", "flags:\n  low_precision_mode: fp8-delayed-te\n"), 6, "'low_precision_mode' cannot be"),
        (edited("flags:\n", "flags:\n  nsys-enabled: true\n"), 6, "'nsys_enabled' cannot be honoured"),
        (edited("compile: thunder", "compile: thunder+transformerengine"), 12, "'transformerengine' cannot be"),
        (edited("flags:\n", "flags:\n  sharding_size: 4\n"), 6, "did you mean 'hybrid_zero2'?"),
        (edited("flags:\n", "flags:\n  shard_mode: hybrid_zero3\n"), 6, "Thunder's FSDP has no shard_mode"),
        (edited("flags:\n", "flags:\n  bucketing_mode: layer\n"), 6, "variant 'eager': PyTorch's FSDP has no"),
        (edited("flags:\n", "flags:\n  global_batch_size: 15\n"), 6, "did you mean 16?"),
        (edited("flags:\n", "flags:\n  warmup_iters: 10\n"), 6, "below max_iters"),
        (edited("mode: fsdp", "mode: fsdp2"), 7, "cannot go with compile 'thunder'"),
        (edited("max_iters: 10", "max_iters: ten"), 6, "max_iters: should be a valid integer (found 'ten')"),
        (edited("max_iters: 10", "max_iters: 0"), 6, "greater than 0"),
        (edited("rtol: 0.001", "rtol: inf"), 15, "finite"),
        (edited("80 GB", "80"), 16, "with a unit"),
        (edited(", max: 80 GB", ""), 16, "could never fail"),
        (edited("rtol:", "max_ratio:"), 15, "does not apply to loss"),
        (edited("[loss]", "[gradients]"), 18, "not among the invariants"),
        (edited("[loss]", "[{check: loss, variant: thundr}]"), 18, "did you mean 'thunder'?"),
        (edited("  eager: {}\n", ""), 13, "the case has only one"),
        (edited("eager: {}", "../up: {}"), 11, "a name is"),
        (edited("title: A clean case\n", ""), 1, "'title' is required"),
        (edited("model: Llama-3-8B\n", ""), 10, "'model' is required"),
        (CLEAN + "config: {n_embed: 64}\n", 19, "did you mean 'n_embd'?"),
        (CLEAN + "config: {n_head: 33}\n", 19, "not a multiple of n_head 33"),
        (CLEAN + "cpu_config: {n_layer: few}\n", 19, "whole number"),
        (CLEAN + "config: {vocab_size: 32001}\n", 19, "did you mean 'padded_vocab_size'?"),
        (CLEAN + "config: {n_layer: 1000000000}\n", 19, "from 1 to 4096"),
        (edited("2024-07", "2026-07") + "config: {rope_indices: 3}\n", 19, "a list of 0s and 1s"),
        (edited("flags:\n", "config: {n_layer: 5}\nflags:\n  n_layers: 2\n"), 5, "contradicts the flag"),
        (CLEAN + "executors: [nvfusr]\n", 19, "did you mean 'nvfuser'?"),
        (CLEAN + "depths: [1, 2, 2]\n", 19, "three different"),
        (CLEAN + "matrix: {a: {variants: [eagr]}}\n", 19, "did you mean 'eager'?"),
        (CLEAN + "matrix:\n  a: {}\n  b: {model: phi-22}\n", 21, "variant 'b/eager': unknown model"),
        (CLEAN + "matrix: {a: {}}\nreported: [{variant: eager, peak_memory: OOM}]\n", 20, "'cell' is required"),
        (CLEAN + "reported: [{variant: eager, peak_memory: 0 GB}]\n", 19, "greater than 0"),
        (CLEAN + "pins: [torch>=2]\n", 19, "PACKAGE==VERSION"),
        (CLEAN + "env: {RANK: 0}\n", 19, "the launcher sets this"),
        (CLEAN + "---\ntitle: Another\n", 20, "second YAML document"),
        (edited("  max_iters", "\tmax_iters"), 6, "not tabs"),
        (edited("A clean case", "!!python/object/apply:os.getpid []"), 2, "tags"),
        (edited("A clean", "Caf\xe9").encode("latin-1"), 2, "save the file as UTF-8"),
        (f"```yaml title=case\n{CLEAN}```\n", 1, "Markdown fence"),
        (CLEAN + "date: 07/08/2024\n", 19, "year-month-day"),
        (CLEAN + "matrix:\n" + "".join(f"  c{n}:\n" for n in range(129)), 19, "limit of 256 variants"),
        ("", 1, "empty"),
        ("a: " + "[" * 50_000, 1, "limit of 20 levels"),
        ("a: &a [*a]", 1, "no finished anchor"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30)), 20, "limit of 20 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), 6, "aliases expanded"),
    ],
    ids=lambda _: "",
)
def test_bad_input_is_named_with_its_line(content, line, words):
    with pytest.raises(BadInput) as error:
        read(content)
    assert str(error.value).startswith(f"case.yaml:{line}: ")
    assert words in str(error.value)


def test_a_file_past_the_size_limit_is_refused():
    with pytest.raises(BadInput, match="limit of 128 KiB"):
        read(CLEAN + "#" * 128 * 1024)


JUNK = ["", "None", "[]", "{}", "-1", "1e999", "[[a]]", "{a: {b: c}}", "*x", "'", "\0", "9" * 5000]


@given(st.integers(0, CLEAN.count("\n") - 1), st.sampled_from(JUNK) | st.text(max_size=8))
def test_no_value_gives_a_traceback(index, junk):
    lines = CLEAN.splitlines()
    lines[index] = f"{lines[index].rpartition(':')[0]}: {junk}"
    with contextlib.suppress(BadInput):
        assert read("\n".join(lines))["variants"]


def test_the_editors_schema_is_current_and_tells_good_from_bad():
    schema = json.loads((ROOT / "cases" / "case.schema.json").read_text())
    assert schema == case_json_schema(), "run: make schemas"
    for text in [CLEAN, *(path.read_text() for path in (ROOT / "cases").glob("*.yaml"))]:
        jsonschema.validate(json.loads(json.dumps(yaml.safe_load(text), default=str)), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(edited("max_iters", "max_itres")), schema)
