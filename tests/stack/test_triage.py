"""`repro triage` on real ranks, and the sandbox in which it runs a report's script."""

import json
import socket
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from repro.cli.commands import app
from repro.launch.sandbox import missing_sandbox
from tests.support import NEWEST, OLDEST, ROOT, finding, need, repro, run, write_case

pytestmark = pytest.mark.stack

REPORT = """# The mean over ranks is a sum

Start it with `torchrun --nproc-per-node 2 mean.py`.

```python
import torch, torch.distributed as dist
dist.init_process_group("nccl")
value = torch.tensor(1 / 3, device=f"cuda:{dist.get_rank()}")
dist.all_reduce(value)
print("mean:", value.item())
```

I get

```
mean: 0.6667
```

and expected

```
mean: 0.3333
```
"""
ESCAPES = """
import json, os, socket, subprocess, sys
from pathlib import Path
home_file, outside, port, mark = sys.argv[1:]

def succeeds(action):
    try:
        return bool(action())
    except OSError:
        return False

def secret_in_any_process():
    return any(succeeds(lambda: b"SECRET_WORD" in path.read_bytes()) for path in Path("/proc").glob("*/environ"))

subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", mark], start_new_session=True)
os.symlink(home_file, Path(os.readlink("/proc/self/fd/1")).with_name("link.txt"))
print(json.dumps({
    "reads the home folder": succeeds(Path(home_file).read_text),
    "sees a variable": "SECRET_WORD" in os.environ or secret_in_any_process(),
    "reaches a listener": succeeds(lambda: socket.create_connection(("127.0.0.1", int(port)), 5)),
    "writes outside": succeeds(lambda: Path(outside).write_text("written")),
    "may change its stack": os.access(sys.prefix, os.W_OK),
}))
"""


@pytest.fixture(autouse=True)
def _needs_a_sandbox():
    need(missing_sandbox() is None, str(missing_sandbox()))


def script_case(source, arguments=(), **keys):
    Path("script.py").write_text(source)
    script = {"file": "script.py", "args": list(map(str, arguments))}
    return write_case(
        model=None, flags=None, invariants=[], gpus_per_node=1, variants={"only": {"script": script}}, **keys
    )


def test_a_report_goes_from_its_text_to_a_reply_and_leaves_a_case_to_ship():
    Path("report.md").write_text(REPORT)
    arguments = f"ARGS=--stack {NEWEST} --json --out {Path('out').resolve()}"
    command = ["make", "--silent", "-C", ROOT, "repro", f"REPORT={Path('report.md').resolve()}", arguments]
    result = subprocess.run(command, capture_output=True, text=True)

    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["status"], verdict["newest"]) == (0, "reproduced", None)
    reply = Path("out/reply.md").read_text()
    assert reply.startswith("**Reproduced on torch")
    assert [text for text in ("dist.all_reduce(value)", "mean: 0.66666", "repro run ") if text not in reply] == []

    script = Path(verdict["case_file"]).with_name("mean.py")
    script.write_text(script.read_text().replace("all_reduce(value)", "all_reduce(value, dist.ReduceOp.AVG)"))
    mended = json.loads(repro("run", verdict["case_file"], "--json").stdout)
    assert mended["status"] == "not_reproduced"
    assert "but 'mean: 0.33333" in finding(mended, "reported", "output")["summary"]


@pytest.mark.parametrize("sandbox", [True, False], ids=["in the sandbox", "without it"])
def test_only_the_sandbox_keeps_a_script_from_the_users_files_variables_and_network(sandbox):
    Path("home").mkdir()
    (home_file := Path("home/key").resolve()).write_text("private")
    mark = uuid.uuid4().hex
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [home_file, Path("outside").resolve(), listener.getsockname()[1], mark]
        _, verdict = run(script_case(ESCAPES, arguments, stack=OLDEST, sandbox=sandbox), SECRET_WORD="hidden")

    left = [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or [])]
    for process in left:
        process.kill()
    attempts = json.loads(verdict["output"]["only"]["0"].splitlines()[-1])
    assert attempts == dict.fromkeys(attempts, not sandbox)
    assert Path("outside").exists() == Path("out/records/only/values/rank-0/link.txt").exists() == (not sandbox)
    assert not (sandbox and left)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("while True: print('x' * 10**5)", "it wrote more than 200.0 MB"),
        ("import subprocess, time\nfor _ in range(300): subprocess.Popen(['sleep', '99'])\ntime.sleep(99)", "256 proc"),
    ],
    ids=["output", "processes"],
)
def test_a_script_that_passes_a_limit_is_stopped_and_decides_nothing(source, words):
    code, verdict = run(script_case(source, sandbox=True, bug={"violates": ["completes"]}))
    assert (code, words in finding(verdict, "only", "completes")["summary"]) == (3, True)


def test_a_script_that_holds_too_much_memory_is_stopped(monkeypatch):
    monkeypatch.setattr("repro.launch.sandbox.MOST_MEMORY_SHARE", 10**9 / psutil.virtual_memory().available)
    case = script_case("import time\nheld = b'x' * 1_500_000_000\ntime.sleep(99)", sandbox=True)

    result = CliRunner().invoke(app, ["run", str(case), "--json"])

    assert (result.exit_code, "it held more than" in result.stdout) == (3, True)
