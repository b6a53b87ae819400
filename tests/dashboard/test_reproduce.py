"""Every page's "Reproduce in Python" runs, prints, draws, and gives the page's own numbers."""

import re
from pathlib import Path

import pandas as pd
import pytest

from circuits.charts.export import chart_spec
from circuits.dashboard import display
from tests.support.dashboard import PAGES, ROOT, Page

EDGE = "L0H1:L2H3:K"
RUN = ROOT / "tests/fixtures/run-v1"
TINY = {"train_width": 8, "train_heads": 1, "train_steps": 4, "train_folder": "run"}
CASES = [  # a page, its choices, and the buttons to press
    ("scores", {"measure": "tight"}, []),
    ("graph", {"edges": 12}, []),
    ("graph", {"edges": 12, "first": 1, "ablation": "zero", "min_effect": 0.001}, ["Verify 12"]),
    ("graph", {"edges": 9, "edge": EDGE, "pins": f"{EDGE} L1H1", "task_seed": 1}, ["Verify"]),
    ("graph", {"source": "effects", "edges": 30, "task_seed": 2}, ["Ablate every edge"]),
    ("graph", {"rule": "threshold", "threshold": 0, "task": "typed", "weak": True}, ["Verify "]),
    ("graph", {"focus": "L2H1", "task_seed": 3}, []),
    ("verify", {"edge": EDGE, "scope": "head", "prompts_induction": 3}, ["Verify"]),
    ("verify", {"edge": "MLP0:logits"}, ["Verify", "Ablate each other writer"]),
    ("verify", {"edge": f"{EDGE}@x1"}, ["Verify"]),
    ("graph", {"source": "effects", "position": "X1", "weak": True}, ["Ablate every", "Verify"]),
    ("trust", {"measure": "tight"}, ["Ablate every edge"]),
    ("task", {"task": "typed"}, []),
    ("discover", {"prompts_induction": 4, "search_steps": 2}, ["Find the circuit"]),
    ("patching", {"site": "head"}, ["Run the patches"]),
    ("patching", {"site": "edge"}, ["Run the patches"]),
    ("discover", {"prompts_induction": 4, "search_steps": 2, "positions": True}, ["Find the"]),
    ("report", {"prompts_induction": 4, "report_steps": 2, "boxes": 4}, ["Make the report"]),
    ("discover", {"prompts_induction": 4, "search_steps": 2, "unit": "node"}, ["Find the"]),
    ("discover", {"prompts_induction": 4, "search_steps": 0, "unit": "neuron"}, ["Find the"]),
    ("ablate", {"parts": "L0H1, MLP0:logits @END", "temperature": 1}, ["Ablate", "Continue"]),
    ("ablate", {"ablation": "mean", "reference": "text"}, ["Ablate", "Continue"]),
    ("ablate", {"change": "scale", "parts": "L0N3 resid2@END", "factor": -1}, ["Run", "Continue"]),
    ("compare", {"first_from": "frobenius", "second_from": "tight"}, []),
    *(
        ("roles", {"roles_view": view}, [])
        for view in ("Roles", "One head's attention", "A layer's attention")
    ),
    ("roles", {"roles_view": "Search from token to token", "text_source": "typed"}, []),
    *(
        ("head", {"head": "L2H1", "head_view": view, "path_kind": "K"}, [])
        for view in (
            *("Why it attends", "One cell", "Norms", "OV circuit", "Token QK", "Positional QK"),
            "Paths into it",
        )
    ),
    *(
        ("edge", {"edge": "L1H1:L2H3:K" if view == "Erasers" else EDGE, "edge_view": view}, [])
        for view in ("Channels", "Full circuit", "Paths between them", "Erasers")
    ),
    ("edge", {"edge": EDGE, "edge_view": "Ablate a channel"}, ["Ablate the channel"]),
    ("patching", {"site": "path", "by_position": True, "patched_at": "END"}, ["Run the patches"]),
    ("roles", {"roles_view": "Attention on the task", "pair": "corrupt"}, []),
    *(
        ("head", {"head_view": view, "text_source": "task", "neurons_apart": True}, [])
        for view in ("Why it attends", "What it writes")
    ),
    ("output", {"text_source": "task", "shares_of": "all", "neurons_apart": True}, []),
    ("output", {"output_view": "Lens", "prompts_induction": 2}, []),
    ("edge", {"edge": "MLP0:L2H3:K", "prompts_induction": 2}, []),
    ("output", {"text_source": "typed"}, []),
    (
        "output",
        {"output_view": "Ablate each head", "text_source": "task", "prompts_induction": 2},
        [],
    ),
    ("output", {}, []),
    ("output", {"output_view": "Ablate each head"}, []),
    ("output", {"output_view": "Ablate a set of heads", "together": "L1H0,L2H1"}, []),
    ("train", TINY, ["Train"]),
    ("timeline", {"run": RUN, "timeline_ablation": "zero"}, ["Build the timeline"]),
    ("timeline", {"run": RUN, "task": "typed"}, ["Build the timeline"]),
]


def same(mine, theirs):
    """Whether the page's table holds the program's, in any order of rows."""
    if len(mine) != len(theirs) or not set(mine) <= set(theirs):
        return False
    flat = [
        table[list(mine)].map(lambda x: str(x) if isinstance(x, list) else x)
        for table in (mine, theirs)
    ]
    by = [name for name in mine if flat[0][name].dtype.kind != "f"]
    one, other = (table.sort_values(by, kind="stable", ignore_index=True) for table in flat)
    try:
        pd.testing.assert_frame_equal(one, other, check_dtype=False, rtol=1e-3, atol=1e-5)
    except AssertionError:
        return False
    return True


def marks(chart):
    """A chart's tables. A graph's tooltips hold its numbers as rounded text."""
    tables = chart_spec(chart)["datasets"].values()
    return [
        table.drop(columns=["effect", "output_change"] * ("look" in table), errors="ignore")
        for table in tables
    ]


@pytest.mark.parametrize(
    ("name", "choices", "buttons"), CASES, ids=[f"{n}-{case[0]}" for n, case in enumerate(CASES)]
)
def test_the_program_gives_the_pages_table_and_chart(
    name, choices, buttons, small_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    page = Page(name, model=small_folder("gpt2"), **choices)
    for label in buttons:
        page.press(label)
    tables, charts = [], []
    monkeypatch.setattr(display, "offer_csv", lambda _, data, __: tables.append(data))
    monkeypatch.setattr(display, "chart_spec", lambda c: charts.append(c) or chart_spec(c))
    assert page.run().said("error") == ""

    names = {}
    for file in re.findall(r"load_graph\('(.*?)'", page.app.code[-1].value):
        Path(file).write_bytes(page.download("report.json"))
    exec(page.app.code[-1].value, names)

    printed = capsys.readouterr().out
    assert len(names["table"]) and all(str(column) in printed for column in names["table"])
    for texts in (table for table in tables if "changed" in getattr(table, "columns", ())):
        assert all(str(list(texts[name])) in printed for name in ("clean", "changed"))
    assert any(same(names["table"], data() if callable(data) else data) for data in tables)
    if "chart" in names:
        assert Path("figure.svg").read_text().count("<path") > 2
        assert names["chart"].to_dict()  # as a notebook shows it
        drawn = marks(names["chart"])
        assert any(
            len(drawn) == len(shown) and all(map(same, drawn, shown))
            for shown in map(marks, charts)
        )


def test_every_page_has_a_case():
    assert {case[0] for case in CASES} == PAGES.keys() - {"app.py"}
