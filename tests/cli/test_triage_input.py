"""What `repro triage` does before any rank starts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support import repro

SCRIPT = "# It fails\n\n```python\nimport torch\nopen('ran', 'w')\n```\n"


def test_a_report_with_nothing_to_run_is_undecided_and_leaves_a_skeleton():
    Path("report.md").write_text("# The loss differs between two runs\n\nI ran `./train.sh` twice.\n")
    result = repro("triage", "report.md", "--json", "--out", "out")

    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["status"], verdict["newest"]) == (3, "inconclusive", None)
    assert "no Python script" in Path("out/reply.md").read_text().splitlines()[0]
    assert "raise NotImplementedError" in Path(verdict["case_file"]).with_name("bug.py").read_text()


def test_without_a_sandbox_it_refuses_and_names_the_package_and_the_way_round():
    Path("report.md").write_text(SCRIPT)
    result = repro("triage", "report.md", PATH="/nonexistent")
    assert (result.returncode, "bubblewrap" in result.stderr, "--trust" in result.stderr) == (3, True, True)
    assert [path.name for path in Path().iterdir()] == ["report.md"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report.md", "--trust", "--stack", "2026_07"], "did you mean '2026-07'?"),
        (["missing.md"], "missing.md"),
        (["https://github.com/some/project/pull/1"], "is not the URL of an issue"),
    ],
)
def test_bad_input_is_named(arguments, words):
    Path("report.md").write_text(SCRIPT)
    result = repro("triage", *arguments)
    assert (result.returncode, words in result.stderr) == (2, True)


def test_an_issue_is_fetched_by_its_url():
    class Issues(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/repos/some/project/issues/7" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"title": "A fetched title", "body": "It has no script."}).encode())

    with HTTPServer(("127.0.0.1", 0), Issues) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        fetched = repro("triage", "https://github.com/some/project/issues/7#top", "--out", "out", **variables)
        absent = repro("triage", "https://github.com/some/project/issues/8", **variables)
        server.shutdown()

    assert "project-7: A fetched title" in fetched.stdout
    assert (absent.returncode, "gh issue view" in absent.stderr) == (3, True)
