"""The hub's own client, against a local server that refuses or stalls."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub as hf
import pytest

import circuits
from circuits import InputError
from circuits.models import hub


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.answer is None:
            self.server.finished.wait()
            return
        status, headers = self.server.answer
        self.send_response(status)
        for header in (headers | {"Content-Length": "0"}).items():
            self.send_header(*header)
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.finished = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def client(server, tmp_path, monkeypatch):
    address = f"http://127.0.0.1:{server.server_port}"
    api = hf.HfApi(endpoint=address, token=False)
    for name in ("model_info", "list_repo_refs"):
        monkeypatch.setattr(hf, name, getattr(api, name))
    download = partial(hf.hf_hub_download, endpoint=address, token=False)
    monkeypatch.setattr(hf, "hf_hub_download", download)
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between retries


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {}, "token may not read it"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "not accept your",
        ),
        (401, {"X-Error-Code": "RepoNotFound"}, "Check the spelling"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no such revision"),
        (429, {}, "too many requests"),
        (503, {}, "status 503"),
    ],
)
def test_each_request_names_the_cause_of_a_refusal(server, status, headers, cause):
    server.answer = status, headers
    for request in (
        circuits.load,
        circuits.timeline,
        partial(hub.download_file, filename="a.json"),
    ):
        with pytest.raises(InputError, match=cause):
            request("lab/model")


@pytest.mark.parametrize("verb", ["load", "timeline"])
def test_a_stalled_hub_times_out(server, verb, monkeypatch):
    server.answer = None
    monkeypatch.setattr(hub, "TIMEOUT", 0.1)
    with pytest.raises(InputError, match="the hub timed out"):
        getattr(circuits, verb)("lab/model")
