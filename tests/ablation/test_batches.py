"""No result depends on the order of the rows, the size of the batches, or running out of memory."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits import Edit
from circuits.engine.loop import Pass
from circuits.tasks.task import Task

CASES = Path(__file__).parents[1] / "fixtures" / "tasks"
CIRCUIT = ["embed:L0H1:V", "L0H1:L1H2:K", "embed:L1H2:Q", "embed:L1H2:V", "L1H2:logits"]
EDITS = [Edit("L0H1@X1", to="mean", scale=2), Edit("L1N2", to="resample")]
EDITS += [Edit("MLP0:L2H0:K", add=torch.ones(32))]
# The model is the same for all, so a result's numbers differ only if the prompts were misused.
VERBS = {
    "ablate": lambda m, t: circuits.ablate(m, "L0H1", t, ablation="mean").summary()["mean"],
    "keep": lambda m, t: circuits.ablate(m, task=t, keep=CIRCUIT).summary()["mean"],
    "intervene": lambda m, t: circuits.intervene(m, EDITS, t).summary()["mean"],
    "verify": lambda m, t: circuits.verify(m, "L0H1:L1H2:K", t).frame()[["mean", "stderr"]],
    "sweep": lambda m, t: circuits.sweep(m, t, exact=0, cache=False).frame()["effect"],
    "sweep of the KL": lambda m, t: circuits.sweep(
        m, replace(t, metric="kl"), exact=0, cache=False
    ).frame()["effect"],
    "activations": lambda m, t: circuits.activations(
        m, t, "L2H0@END", corrupt=True, remove="L0H3", ablation="mean"
    )["L2H0@END"].mean(0),
    "generate": lambda m, t: sorted(
        ord(text[:1] or " ") for text in circuits.generate(m, t, edits=EDITS, tokens=2)
    ),
    "interchange": lambda m, t: circuits.interchange(m, "L0H1@X1", t).frame()[["kl", "effect"]],
    "evaluate": lambda m, t: circuits.evaluate_circuit(m, CIRCUIT, t).summary()["value"],
    "patch": lambda m, t: circuits.patch_activations(m, t, by="head").frame()["effect"],
    "patch a sample": lambda m, t: circuits.patch_activations(m, t, max_prompts=4).frame()[
        "effect"
    ],
    "ablate_heads": lambda m, t: circuits.ablate_heads(
        m, "L1H1", t, ablation="mean"
    ).effects.mean(),
    "attention": lambda m, t: circuits.attention(m, t).matrix().sort_index(axis=1),
    "decompose": lambda m, t: circuits.decompose(m, "L2H1", t, key="X1").matrix(),
    "attribute_logits": lambda m, t: circuits.attribute_logits(m, t).shares.mean(-1),
    "head_writes": lambda m, t: circuits.head_writes(m, "L1H1", t).tokens()["logit"],
    "lens": lambda m, t: (
        circuits.lens(m, ["L1N2", "resid2@X1"], t).summary()["logit"].sort_values()
    ),
    "head_roles": lambda m, t: circuits.head_roles(m).scores["induction"],
    "calibrated": lambda m, t: circuits.score(m, "calibrated", text=t, cache=False).values,
}


def random_task(count=9):
    rng, clean, corrupt = random.Random(0), [], []
    for _ in range(count):
        ids = rng.choices(range(256), k=rng.randint(5, 9))
        clean.append(tuple(ids))
        corrupt.append((*ids[:2], *rng.choices(range(256), k=rng.randint(1, 2)), *ids[3:]))
    answers, wrong = (tuple((x,) for x in rng.sample(range(256), count)) for _ in range(2))
    return Task("random", tuple(clean), tuple(corrupt), answers, wrong, "logit-difference")


@pytest.mark.parametrize("verb", VERBS)
def test_neither_the_rows_order_nor_the_memory_moves_a_result(small, monkeypatch, verb):
    model, task = small("llama"), random_task()
    expected = np.asarray(VERBS[verb](model, task), dtype=float)

    def check(given):
        found = np.asarray(VERBS[verb](model, given), dtype=float)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)

    check(task.take(random.Random(1).sample(range(len(task)), len(task))))
    advance, calls = Pass.advance, iter(range(10**9))

    def run_out_twice(self, layer, block):
        if next(calls) in (1, 4):
            raise torch.OutOfMemoryError
        advance(self, layer, block)

    with monkeypatch.context() as patch:
        patch.setattr(Pass, "advance", run_out_twice)
        check(task)
    assert next(calls) > 5
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.0003")
    check(task)


def test_a_sample_is_even_and_the_same_in_any_order():
    task = Task("numbered", tuple((1, number % 50) for number in range(100)))
    backwards = task.take(range(99, -1, -1))
    assert sorted(task.sample(10, 3).clean) == sorted(backwards.sample(10, 3).clean)
    counts = Counter(row for seed in range(400) for row in task.sample_rows(10, seed))
    assert len(counts) == 100 and min(counts.values()) > 20 and max(counts.values()) < 65


def test_the_mean_is_of_the_clean_prompts_whichever_are_run(toy):
    task, how = circuits.make_task(toy, CASES / "mean_corrupt.csv"), {"ablation": "mean"}
    found = circuits.activations(toy, task, "L0H3", corrupt=True, remove="L0H3", **how)["L0H3"]
    clean = circuits.activations(toy, task, "L0H3")["L0H3"][:, 1:].flatten(0, 1).nanmean(0)
    torch.testing.assert_close(found[0, 1], clean)
