"""Neither the order of a task's rows nor the memory at hand moves a result."""

import random
from pathlib import Path

import pandas as pd
import pytest
import torch

import circuits
from circuits.engine.weights import Embedding
from circuits.explain.edge_share import edge_share
from tests.support.small_tasks import UNEVEN

pytestmark = pytest.mark.filterwarnings("ignore::circuits.ablation.leaks.LeakWarning")

SORTED_ROWS = Path(__file__).parents[1] / "fixtures/tasks/sorted_rows.csv"
VERBS = {
    "attention": lambda m, t: circuits.attention(m, t).frame(),
    "decompose": lambda m, t: circuits.decompose(m, "L2H1", t, key="place").frame(),
    "attribute_logits": lambda m, t: circuits.attribute_logits(m, t).frame(),
    "head_writes": lambda m, t: circuits.head_writes(m, "L1H1", t).by_position(),
    "ablate_heads": lambda m, t: circuits.ablate_heads(m, "L1H1", t, ablation="mean").frame(),
    "patch": lambda m, t: circuits.patch_activations(m, t, by="mlp").frame(),
    "patch a sample": lambda m, t: circuits.patch_activations(m, t, by="V", max_prompts=2).frame(),
    "edge_share": lambda m, t: pd.DataFrame([edge_share(m, f"L0H0:L1H1:{x}", t) for x in "QV"]),
    "head_roles": lambda m, t: circuits.head_roles(m).frame(),
    "calibrated": lambda m, t: circuits.score(m, "calibrated", text=t, cache=False).frame(),
}


def assert_same(one, other):
    """An interval is itself drawn at random, and a token is the first prompt's."""

    def findings(table):
        table = table.drop(
            columns=["low", "high", "attention_low", "attention_high", "token"], errors="ignore"
        )
        names = list(table.select_dtypes(exclude="float"))
        return table.sort_values(names, kind="stable", ignore_index=True)

    pd.testing.assert_frame_equal(findings(one), findings(other), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", VERBS)
def test_row_order_and_memory_move_no_result(small, name, monkeypatch):
    model, verb, embed = small("gpt2"), VERBS[name], Embedding.__call__
    expected = verb(model, UNEVEN)

    assert_same(verb(model, UNEVEN.take([2, 0, 3, 1])), expected)
    with monkeypatch.context() as patch:
        patch.setenv("CIRCUITS_MEMORY_GB", "0.0001")
        assert_same(verb(model, UNEVEN), expected)

    def runs_out(self, ids):
        if len(ids) > 3:  # the most sequences that one of these prompts needs
            raise torch.OutOfMemoryError
        return embed(self, ids)

    monkeypatch.setattr(Embedding, "__call__", runs_out)
    assert_same(verb(model, UNEVEN), expected)


def test_row_order_does_not_choose_the_noise_of_responsive(small):
    tasks = UNEVEN, UNEVEN.take([2, 0, 3, 1])
    assert_same(
        *(circuits.score(small("gpt2"), "responsive", text=t, cache=False).frame() for t in tasks)
    )


def test_patching_a_file_whose_halves_differ_sees_both(toy):
    task = circuits.make_task(toy, SORTED_ROWS)
    head, whole = "L0H3", circuits.ablate(toy, "L0H3", task).effect
    assert whole < -1

    def patched(task, **options):
        found = circuits.patch_activations(toy, task, by="head", direction="corrupt", **options)
        return found.frame().set_index("head").loc[head]

    for rows in (
        range(256),
        [*range(128, 256), *range(128)],
        random.Random(0).sample(range(256), 256),
    ):
        assert patched(task.take(rows))[["effect", "n"]].tolist() == pytest.approx(
            [whole, 256], abs=1e-3
        )
        some = patched(task.take(rows), max_prompts=32)
        assert some["n"] == 32 and some["low"] < whole < some["high"]

    cue = circuits.patch_activations(toy, task, positions="cue", max_prompts=8)
    assert set(cue.frame()["n"]) == {8} and "8 of 256 prompts" in repr(cue)
    one = circuits.patch_activations(toy, task, positions=["cue", "value"], max_prompts=1)
    assert "No prompt in the sample" in one.notes[0]
