"""Listing a package's versions, from a package index that the test serves."""

import base64
import json
import threading
import zipfile
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from repro.stack.pin_sources import published
from repro.utils.errors import CannotRun

LOGIN = "someone:hidden-word"
UPLOADS = {
    "/default/gate/": {
        "0.9-py3": "2024-01-01",
        "1.0-1-py3": "2024-03-11",
        "1.0-py3": "2024-01-21",
        "1.10-py3": "2024-06-01",
        "1.2-py3": "yanked",
        "1.3.dev1-py3": "2024-04-01",
        "1.4+cpu-py3": None,
        "1.4+cu121-py3": None,
        "2.0-py3": "2024-07-01",
    },
    "/nightly/gate/": {"1.5-py3": "2024-05-01"},
}


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            return self.send_error(401)
        if self.path.startswith("/portal/"):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            return self.end_headers()
        if self.path not in UPLOADS:
            return self.send_error(403 if self.path.startswith("/forbidding/") else 404)
        files = [
            {"filename": f"gate-{build}-none-any.whl", "url": "unused", "hashes": {}, "yanked": day == "yanked"}
            | ({"upload-time": f"{day}T12:00:00Z"} if day not in (None, "yanked") else {})
            for build, day in UPLOADS[self.path].items()
        ]
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps({"meta": {"api-version": "1.1"}, "name": "gate", "files": files}).encode())


@pytest.fixture
def server(monkeypatch):
    """The address of the server, with its credentials. Its `default` index is uv's default."""
    with HTTPServer(("127.0.0.1", 0), Index) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        address = f"http://{LOGIN}@127.0.0.1:{http.server_port}"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{address}/default")
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"):
            monkeypatch.delenv(name, raising=False)
        yield address
        http.shutdown()


def test_versions_are_in_order_and_dated_by_their_first_file(server):
    assert list(published("gate", "1.0", "1.10", print).items()) == [
        ("1.0", date(2024, 1, 21)),
        ("1.3.dev1", date(2024, 4, 1)),
        ("1.4+cu121", None),
        ("1.10", date(2024, 6, 1)),
    ]


def test_the_first_index_that_has_the_package_is_used_with_the_find_links_folders(server, monkeypatch):
    Path("gate-1.6-py3-none-any.whl").touch()
    Path("other-1.7-py3-none-any.whl").touch()
    monkeypatch.setenv("UV_FIND_LINKS", str(Path.cwd()))
    monkeypatch.setenv("UV_INDEX", f"{server}/empty {server}/forbidding {server}/nightly")

    assert published("gate", "1.0", None, print) == {"1.5": date(2024, 5, 1), "1.6": None}


def test_an_index_that_is_a_folder_is_listed_through_uv(server, monkeypatch):
    Path("simple/gate").mkdir(parents=True)
    for version in ("0.9", "1.0", "1.1.dev1", "1.1", "2.0"):
        with zipfile.ZipFile(f"simple/gate/gate-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"gate-{version}.dist-info/METADATA", f"Name: gate\nVersion: {version}\n")
    links = [f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in Path("simple/gate").iterdir()]
    Path("simple/gate/index.html").write_text("".join(links))
    monkeypatch.setenv("UV_DEFAULT_INDEX", Path("simple").resolve().as_uri())

    assert list(published("gate", "1.0", "1.1", print)) == ["1.0", "1.1.dev1", "1.1"]


def test_a_page_that_is_no_index_is_an_error_that_shows_no_password(server, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server}/portal")

    with pytest.raises(CannotRun, match=r"(?s)could not find gate.*text/plain") as error:
        published("gate", "1.0", None, print)

    assert "hidden-word" not in str(error.value)


def test_an_index_that_refuses_the_login_is_an_error_that_shows_no_password(server, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server}/default".replace("hidden", "wrong"))

    with pytest.raises(CannotRun, match=r"(?s)could not find gate.*401") as error:
        published("gate", "1.0", None, print)

    assert "wrong-word" not in str(error.value)
