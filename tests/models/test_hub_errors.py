"""The hub's own client, against a local server that refuses, stalls or is left halfway."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import circuits
from circuits import InputError
from circuits.core.progress import reporting_to
from circuits.models import hub
from tests.support.local_hub import local_hub  # noqa: F401

WEIGHTS = random.Random(0).randbytes(1_000_000) * 44  # over HTTP, the client reports every 10 MB


class Stop(BaseException):
    pass


@pytest.fixture
def server(local_hub):  # noqa: F811
    return local_hub


@pytest.fixture(params=["http", "xet"])
def serving(server, request):
    server.xet, server.files = request.param == "xet", {"model.safetensors": WEIGHTS}
    return server


def stop_when(event):
    def progress(label, done):
        if event.is_set():
            raise Stop

    return progress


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
def test_each_request_names_the_cause_of_a_refusal(server, status, headers, cause, monkeypatch):
    server.refusal = status, headers
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between retries
    for request in (
        circuits.load,
        circuits.timeline,
        partial(hub.download_file, filename="a.json"),
    ):
        with pytest.raises(InputError, match=cause):
            request("lab/model")


@pytest.mark.parametrize("verb", ["load", "timeline"])
def test_a_stalled_hub_times_out(server, verb, monkeypatch):
    server.silent = True
    monkeypatch.setattr(hub, "TIMEOUT", 0.1)
    with pytest.raises(InputError, match="the hub timed out"):
        getattr(circuits, verb)("lab/model")


def test_a_model_is_downloaded_and_then_needs_no_hub(serving, small_folder, small):
    serving.files = {path.name: path.read_bytes() for path in small_folder("llama").iterdir()}
    serving.resume.set()

    assert circuits.load("lab/model").fingerprint == small("llama").fingerprint

    assert any("generation_config.json" in path for _, path in serving.asked)
    assert any("/xorb/" in path for _, path in serving.asked) == serving.xet
    serving.refusal = 503, {}
    assert circuits.load("lab/model").name == "lab/model"


def test_the_bar_only_advances(serving):
    shares = []

    def progress(label, done):
        shares.append(done)
        if done > 0.2:
            serving.resume.set()

    with reporting_to(progress):
        assert hub.download_file("lab/model", "model.safetensors").read_bytes() == WEIGHTS
    assert shares == sorted(shares) and shares[-1] == 1
    assert any(0.2 < share < 0.6 for share in shares)


def test_stop_ends_the_transfer_and_the_next_try_succeeds(serving, tmp_path, capfd):
    with pytest.raises(Stop), reporting_to(stop_when(serving.sending)):
        hub.download_file("lab/model", "model.safetensors")

    if not serving.xet:
        serving.resume.set()  # over HTTP, the client hangs up at its next report
    assert serving.dropped.wait(20)
    serving.resume.set()
    assert not list(tmp_path.glob("hub/*/snapshots/*/*"))
    assert hub.download_file("lab/model", "model.safetensors").read_bytes() == WEIGHTS
    assert not list(tmp_path.glob("hub/**/*.incomplete")) and capfd.readouterr().err == ""


def test_stop_leaves_another_download_to_finish(serving):
    serving.files["other.safetensors"] = WEIGHTS[:300_000]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(hub.download_file, "lab/other", "other.safetensors")
        assert serving.sending.wait(20)
        serving.sending.clear()
        try:
            with pytest.raises(Stop), reporting_to(stop_when(serving.sending)):
                hub.download_file("lab/model", "model.safetensors")
        finally:
            serving.resume.set()
        assert other.result(20).read_bytes() == WEIGHTS[:300_000]


def test_a_model_whose_tokenizer_is_out_of_reach_says_so(server, small_folder, monkeypatch):
    server.files = {path.name: path.read_bytes() for path in small_folder("llama").iterdir()}
    server.resume.set()
    for path in hub.locate("lab/model").folder.glob("*token*"):
        path.unlink()
    server.refusal = 503, {}
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    with pytest.warns(UserWarning, match="no start token is added"):
        assert circuits.load("lab/model").vocabulary.bos is None
