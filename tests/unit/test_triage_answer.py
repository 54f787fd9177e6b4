"""The answer that triage gives, from the results on the reporter's versions and on the newest."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.analysis.rounding import Assessment
from repro.importer.draft import Draft
from repro.importer.environment import load_release_index
from repro.triage import run
from repro.triage.reply import answer, bisect_command
from repro.triage.run import Triage
from tests.drafts import imported

ROUNDING = Assessment("rounding", "They differ by 1e-07.")


def result(torch, status="reproduced", assessment=None):
    verdict = SimpleNamespace(status=status, assessment=assessment, findings=[], reason="every invariant held")
    environment = SimpleNamespace(packages={"torch": torch})
    return SimpleNamespace(verdict=verdict, details=SimpleNamespace(environments={"reported": environment}))


def triaged(reported, newest):
    return Triage(Draft({"gpu": "H100"}, [], runnable=True), Path("bug.yaml"), reported, newest, ["torch"])


@pytest.mark.parametrize(
    ("reported", "newest", "sentence"),
    [
        (result("2.5.1"), result("2.9.0"), "It is still there on the newest versions, torch 2.9.0."),
        (result("2.5.1"), result("2.9.0", "not_reproduced"), "It has gone since: it does not show on the newest"),
        (result("2.5.1"), result("2.9.0", "inconclusive"), "Undecided on torch 2.9.0"),
        (result("2.9.0"), result("2.9.0"), "There are no newer versions to try."),
        (result("2.5.1", assessment=ROUNDING), result("2.9.0", assessment=ROUNDING), "It is still there"),
        (result("2.5.1"), result("2.9.0", assessment=ROUNDING), "Reproduced on torch 2.9.0, but it is only rounding."),
    ],
)
def test_the_second_sentence_says_what_the_newest_versions_do(reported, newest, sentence):
    assert answer(triaged(reported, newest))[1].startswith(sentence)


def test_only_a_bug_that_has_gone_gets_a_bisect_command():
    gone = triaged(result("2.5.1"), result("2.9.0", "not_reproduced"))
    assert bisect_command(gone) == "repro bisect bug.yaml --package torch --from 2.5.1 --to 2.9.0"
    assert bisect_command(triaged(result("2.5.1"), result("2.9.0", "inconclusive"))) is None


def test_a_bug_that_shows_on_neither_leaves_open_what_a_real_gpu_could_show():
    unseen = triaged(result("2.5.1", "inconclusive"), result("2.9.0", "inconclusive"))
    assert answer(unseen)[-1].startswith("A real GPU could still show")


def test_the_first_verdict_is_kept_if_the_newest_versions_lack_the_model(monkeypatch):
    report = "Tried on 2024-04-22:\n\n```\npython benchmark_litgpt.py --model_name Nous-Hermes-13b\n```\n"
    monkeypatch.setattr(run, "run_case", lambda plan, folder: result("2.4.0", "inconclusive"))

    outcome = run.triage(imported(report), "bug", load_release_index(), None, False, Path("out"))

    first, second, *_ = answer(outcome)
    assert first.startswith("Undecided on torch 2.4.0")
    assert second.startswith("The newest versions could not be tried: bug-newest.yaml:")
    assert "unknown model 'Nous-Hermes-13b'" in second


def test_generated_code_that_has_changed_is_not_taken_for_a_fix(monkeypatch):
    script, listing = "import torch\nprint(torch.fx.symbolic_trace(abs).code)", "def forward(x):\n    return x + 1"
    report = f"With torch 2.5.1:\n\n```\n{script}\n```\n\nOutput:\n\n```\n{listing}\n```\n"
    results = iter([result("2.5.1"), result("2.9.0", "inconclusive")])
    monkeypatch.setattr(run, "run_case", lambda plan, folder: next(results))

    outcome = run.triage(imported(report), "bug", load_release_index(), None, True, Path("out"))

    assert "shows_at" not in outcome.case_file.read_text()
    assert answer(outcome)[1].startswith("The script prints other code on the newest versions")


def test_a_report_that_quotes_nothing_is_not_left_to_a_real_gpu():
    draft = Draft({"gpu": "H100", "bug": {"unknown": True}}, [], runnable=True)
    unclaimed = Triage(draft, Path("bug.yaml"), result("2.5.1", "inconclusive"), None, ["torch"])
    assert answer(unclaimed)[-1].endswith("so read what the script printed.")
