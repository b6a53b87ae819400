"""Interchange, directions and steering: against hooks, a planted circuit and published findings."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import circuits
from circuits import Edit, InputError
from circuits.cli import main
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Variable
from tests.support.edited import EditedRun, edited_logits
from tests.support.planted import planted_model
from tests.support.small_models import small_model
from tests.support.small_tasks import LINED_UP, NAMES, PLAIN, UNEVEN

IOI = Path(__file__).parents[1] / "fixtures" / "tasks" / "ioi_variables.jsonl"


def kl(one, other):
    return float((one.softmax(-1) * (one.log_softmax(-1) - other.log_softmax(-1))).sum())


def test_each_variables_row_agrees_with_hooks(small):
    hf = small_model("gpt_neox").double().requires_grad_(False)
    single = {"answers": ((3,), (10,), (21,), (2,)), "wrong": ((8,), (11,), (25,), (7,))}
    task = replace(
        UNEVEN, corrupt=None, variables={"place": Variable(UNEVEN.corrupt, None)}, **single
    )
    parts = ["L0H1@place", "MLP1:L2H0:V", "L1N4@END"]

    table = circuits.interchange(small("gpt_neox"), parts, task).per_prompt

    for row, prompt in enumerate(task.clean):
        edits = [(part, {"to": "place"}) for part in parts]
        patched = edited_logits(hf, task, row, edits, NAMES, LINED_UP)[-1]
        clean, donor = (EditedRun(hf, ids).logits[-1] for ids in (prompt, UNEVEN.corrupt[row]))
        metric = float(patched[task.answers[row][0]] - patched[task.wrong[row][0]])
        found = table.loc[row, ["metric_patched", "kl", "kl_donor"]].tolist()
        assert found == pytest.approx([metric, kl(clean, patched), kl(clean, donor)], abs=2e-5)


@pytest.fixture(scope="module")
def planted():
    """`key value key`: three keys, four values, and a filler that nothing reads."""
    rng, rows = random.Random(0), []
    for _ in range(48):
        key, other = rng.sample([10, 11, 12], 2)
        value, instead = rng.sample([20, 21, 22, 23], 2)
        filler, another = rng.sample(range(30, 60), 2)
        prompts = [(1, filler, key, value, 2, key), (1, filler, other, value, 2, other)]
        prompts += [(1, filler, key, instead, 2, key), (1, another, key, value, 2, key)]
        rows.append((*prompts, (value,), (instead,)))
    clean, keys, values, fillers, answers, others = zip(*rows, strict=True)
    variables = {"key": Variable(keys, answers), "value": Variable(values, others)}
    task = Task(
        "planted",
        clean,
        answers=answers,
        metric="log-probability",
        positions=((("value", (3,)),),) * len(clean),
        variables=variables | {"filler": Variable(fillers, answers)},
        labels={"value": tuple(each[0] for each in answers)},
    )
    return circuits.load(planted_model()), task


@pytest.mark.parametrize(
    ("part", "variable", "rank"),
    [
        ("L0H0:L1H0:K@value", "key", 2),
        ("embed:L1H0:Q@END", "key", 2),
        ("embed:L1H0:V@value", "value", 3),
        ("L1H0:logits@END", "value", 3),
    ],
)
def test_a_planted_edge_carries_its_variable_in_its_directions(planted, part, variable, rank):
    model, task = planted
    found = circuits.interchange(model, part, task)
    axes, table = found.directions(variable), found.frame().set_index("variable")

    assert found.carries == [variable] and len(axes) == rank
    torch.testing.assert_close(axes @ axes.T, torch.eye(rank))
    along = circuits.intervene(model, Edit(part, to=variable, along=axes), task)
    assert along.kl == pytest.approx(table.loc[variable, "kl"], 1e-3)
    assert found.ranks(variable)["kept_by_random"].max() < 0.2
    assert table.loc["value", "donor_answer"] == (variable == "value")
    assert table["n_donor_answer"].tolist() == [0, 48, 0]


def test_parts_that_nothing_reads_carry_nothing(planted):
    model, task = planted
    found = circuits.interchange(model, "L0H1", task, max_prompts=10)
    assert found.carries == [] and "10 of the 48" in found.notes[0]
    with pytest.raises(InputError, match="changes nothing"):
        found.directions("key")
    with pytest.raises(InputError, match="only 2 directions"):
        found.directions("key", rank=3)
    for given, cause in ((task, "no variable 'order'"), (PLAIN, "has none")):
        with pytest.raises(InputError, match=cause):
            circuits.interchange(model, "L0H1", given, variables="order")


def test_directions_lie_in_the_channels_that_the_weights_predict():
    bridge = planted_model()
    bridge.blocks[1].attn.k.weight[:64, 138:141] *= 3  # it reads the three keys most strongly
    bridge.blocks[1].attn.q.weight[:64, 10:13] /= 1.5
    keys = [(10, 11), (11, 12), (12, 10), (10, 12)] * 2
    clean, donors = (
        tuple((1, 30 + n, k[i], 20, 2, k[i]) for n, k in enumerate(keys)) for i in (0, 1)
    )
    task = Task("keys", clean, donors, ((20,),) * 8, metric="log-probability")
    last = circuits.interchange(bridge, "L0H0:L1H0:K", task).ranks("corrupt").iloc[-1]
    # Two directions among the three strongest channels, of which any two may come first.
    assert last["rank"] == 2 and last["by_chance"] == 2 / 64 and last["in_channels"] > 0.49


def test_a_steering_vector_is_the_difference_of_means(planted):
    model, task = planted
    found = circuits.interchange(model, "L1H0@END", task)
    steered = found.steer("value", 20, "23", scales=[1])

    expected = torch.zeros(1, 320)
    expected[0, 192 + 20], expected[0, 192 + 23] = -1, 1
    torch.testing.assert_close(steered.vectors, expected, atol=1e-4, rtol=0)
    assert steered.frame()["new_answer"].tolist() == [0, 1, 0, 0]
    assert steered.frame()["old_answer"].tolist() == [1, 0, 1, 1] and len(steered.notes) == 1
    texts = steered.continuations(prompts=1, tokens=1).loc[0]
    assert (texts["plain"].strip(), texts["steered"].strip()) == ("20", "23")
    points = found.coordinates("value").groupby("label:value")[["first", "second"]]
    assert points.std().max(axis=None) < 1e-4 and points.mean().std().min() > 0.1
    assert all(each.to_dict() for each in (found.chart(), found.chart("value"), steered.chart()))
    with pytest.raises(InputError, match="such as: 2"):
        found.steer("value", 20, 99)


def test_the_command_writes_the_table_and_the_directions(small, small_folder, tmp_path):
    given = ["interchange", str(small_folder("llama")), "--part", "L1H0", "L1H1", "@END"]
    given += ["-o", str(tmp_path / "out.csv"), "--directions", "tokens", "--rank", "2"]

    assert main([*given, "--vectors", str(tmp_path / "axes.npy")]) == 0

    found = circuits.interchange(small("llama"), ["L1H0", "L1H1@END"])
    assert list(pd.read_csv(tmp_path / "out.csv")["kl"]) == pytest.approx(list(found.frame()["kl"]))
    np.testing.assert_allclose(np.load(tmp_path / "axes.npy"), found.directions("tokens", 2))
    assert main([*given, "--vectors", str(tmp_path / "axes.pt")]) == 2


@pytest.mark.real
def test_what_gpt2s_heads_carry_in_indirect_object_identification(gpt2):
    """The values are from plain transformers, as (kl, metric_patched)."""
    from circuits.ablation.experiment import Experiment
    from circuits.core.parts import parse_parts
    from circuits.explain.interchange import carried, interchange_each

    heads = {"S2": "L5H5 L5H8 L5H9 L6H9", "END": "L7H3 L7H9 L8H6 L8H10", "end": "L9H6 L9H9 L10H0"}
    experiment, names = Experiment.of(gpt2, IOI, "zero"), ["order", "S", "IO", "place"]
    sets = [
        [*map(experiment.check, parse_parts(f"{x}@{at}" for x in heads[at].split()))]
        for at in heads
    ]
    expected = [
        [(0.2380, 0.5758), (0.0089, 3.4147), (0.0015, 3.4612)],
        [(0.4584, -0.3380), (0.0882, 2.2964), (0.0067, 3.6476), (0.0013, 3.4634)],
        [(0.0144, 3.8411), (0.0336, 4.0221), (1.2564, 1.8392), (0.0008, 3.4453)],
    ]

    found = interchange_each(experiment, sets, names)

    pairs = torch.stack([found["kl"], found["metric_patched"]], -1).mean(-2)
    for ours, theirs in zip(pairs, expected, strict=True):
        np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-3, rtol=0)
    np.testing.assert_allclose(
        found["kl_donor"].mean(1), [0.0892, 0.4866, 3.4234, 0.0391], atol=1e-3
    )
    assert [carried(each) for each in found["kl"]] == [[0], [0, 1], [2]]


@pytest.mark.real
def test_a_vector_from_some_wordings_changes_gpt2s_capital_in_others(gpt2):
    task = circuits.make_task(gpt2, "capitals", n_prompts=1000)
    rows = [row for row, name in enumerate(task.labels["country"]) if name in ("France", "Japan")]
    task = circuits.make_task(gpt2, task.take(rows), only_correct=True)

    found = circuits.interchange(gpt2, "resid4@country", task, variables="country", max_prompts=2)
    table = found.steer("country", "France", "Japan", scales=[1]).frame()

    steered, drawn = table[table["scale"] == 1]["new_answer"]
    assert steered >= 0.8 and drawn == 0 and table["n"].min() >= 4
