"""The built wheel works outside the checkout, and serves only this machine."""

import subprocess
import sys

import psutil
import pytest

import circuits
from tests.support.dashboard import ROOT, Tab, serve

pytestmark = pytest.mark.browser


@pytest.mark.real
def test_the_installed_commands_work_from_any_folder(browser, tmp_path, monkeypatch):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    site, pip = tmp_path / "site", (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", ROOT)
    run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    command = sys.executable, str(site / "bin/circuits")

    assert str(site) in run(sys.executable, "-c", "import circuits; print(circuits.__file__)")
    run(*command, "graph", "gpt2", "-o", "gpt2.json")
    assert circuits.load_graph(tmp_path / "gpt2.json").has_edge("L4H11", "L5H1", "K")

    with serve(tmp_path / "log", (*command, "dashboard"), tmp_path, tmp_path / "cache") as url:
        tab = Tab(browser, url)
        requested = []
        tab.page.on("request", lambda request: requested.append(request.url))
        tab.open("graph", model="gpt2").mark("L4H11:L5H1:K").wait_for(state="attached")
        (server,) = [p for p in psutil.Process().children() if str(site) in " ".join(p.cmdline())]
        assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        assert all(address.startswith((url, "data:", "blob:")) for address in requested)
        tab.close()
    assert "Traceback" not in (tmp_path / "log").read_text()
