"""Fetching the config of a model from a hub, for which a local server stands in."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.hf_configs import GPT2
from tests.support import NEWEST, repro, write_case


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        is_there = self.path == "/team/small/resolve/main/config.json"
        self.body = json.dumps(GPT2).encode() if is_there else b""
        self.send_response(200 if is_there else 401)
        headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40} if is_there else {"X-Error-Code": "GatedRepo"}
        for name, value in (headers | {"Content-Length": str(len(self.body))}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(Path("hub").resolve()),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def show(name, **variables):
    return repro("show", write_case(stack=NEWEST, model=None, hf_model=name), **variables)


def test_only_the_config_is_fetched(hub):
    shown = show("team/small", **hub.variables)
    assert "team-small, shrunk: width 768 -> 64" in shown.stdout, shown.stderr
    assert {path for path in hub.asked if "team/small" in path} == {"/team/small/resolve/main/config.json"}


def test_a_gated_model_and_a_hub_that_is_out_of_reach_are_told_apart(hub):
    gated, offline = show("team/gated", **hub.variables), show("team/small", **hub.variables | {"HF_HUB_OFFLINE": "1"})
    assert (gated.returncode, "set HF_TOKEN" in gated.stderr) == (2, True)
    assert (offline.returncode, "check the network" in offline.stderr) == (3, True)
