import subprocess
import sys

from tests.support.dashboard import ROOT

SCRIPT = """
import sys
from streamlit.testing.v1 import AppTest

page = AppTest.from_file(sys.argv[1], default_timeout=60).run()
labels = [button.label for button in page.button]
print(len(page.exception), "gpt2" in labels, "torch" in sys.modules)
"""


def test_the_first_page_is_drawn_before_torch_is_imported(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path))  # no study that would resume a model
    command = [sys.executable, "-c", SCRIPT, str(ROOT / "app.py")]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == [
        "0",
        "True",
        "False",
    ]
