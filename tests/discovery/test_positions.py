"""Circuits by position: the sparse run against hooks, and what is measured of a circuit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits.ablation.circuit import full_graph_of
from circuits.ablation.experiment import Experiment
from circuits.core.parts import Node, Part
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.profiles import measure_profiles
from circuits.discovery.ranking import grow, random_ranking
from circuits.discovery.reasons import leading_parts
from circuits.graph.circuit_graphs import circuit_parts
from tests.support import circuit_oracle
from tests.support.hooked import Hooked
from tests.support.patched import PatchedRun
from tests.support.small_models import small_model
from tests.support.small_tasks import PAIRED, UNEVEN

CASES = Path(__file__).parents[1] / "fixtures" / "tasks"
NAMED = replace(PAIRED, positions=((("x", (4, 5)),), (("x", (2,)),), (("x", (3,)),)))
NAMES = [
    ["other"] * before + ["x"] * n + ["x+1"] + ["other"] * after + ["END"]
    for before, n, after in ((4, 2, 1), (2, 1, 0), (3, 1, 1))
]


def evaluator_of(model, task, ablation=None):
    experiment = Experiment(model, task, ablation)
    return Evaluator(experiment, full_graph_of(experiment, by_position=True))


def names_of(full_graph, circuit):
    parts = map(full_graph.part, circuit.flatten().nonzero()[:, 0].tolist())
    return [str(part).replace(":in", "") for part in parts]


@pytest.mark.parametrize("ablation", ["resample", "mean"])
def test_random_circuits_by_position_match_hooks(family, small, ablation):
    judge = evaluator_of(small(family), NAMED, ablation)
    draws = torch.rand(judge.full_graph.edges.shape, generator=torch.Generator().manual_seed(0))
    circuit = judge.full_graph.edges & (draws < 0.3)
    hooked = Hooked(small_model(family).double(), NAMED, ablation, names=NAMES)
    clean, kept, kl, top, own = np.array(hooked.rows(keep=names_of(judge.full_graph, circuit))).T
    found = judge.judge(circuit).per_prompt
    np.testing.assert_allclose(
        [found["metric_full"], found["metric"], found["kl"]], [clean, kept, kl], atol=2e-4
    )
    assert (found["agreement"] == (top == own)).all()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_gates_by_position_have_the_oracles_gradient(family, small):
    task, hf, names = NAMED.take([0]), small_model(family).double(), NAMES[0]
    judge = evaluator_of(small(family), task)
    full_graph, (batch,) = judge.full_graph, judge.batches
    support = grow(full_graph, random_ranking(full_graph, 1), 250)
    gates = support * torch.rand(support.shape, generator=torch.Generator().manual_seed(1))
    at = [full_graph.positions.index(name) for name in names]
    cells = {
        full_graph.edge(*cell).key: cell for cell in full_graph.edges.any(0).nonzero().tolist()
    }
    (ablated,), full = circuit_oracle.ablated_outputs(hf, task), PatchedRun(hf, task.clean[0])
    with torch.enable_grad():
        run = batch.run(judge.route(support), gates)
        found = run.gradient(batch.readout.measure(batch.read(run.final()), kl=True).kl.sum())
        own = gates.double().requires_grad_()

        def carry(edge, x):
            return ablated[edge[0]].lerp(x, own[at, *cells[edge], None])

        circuit_oracle.kl(task, full.logits, PatchedRun(hf, task.clean[0], carry).logits).backward(
            inputs=[own]
        )
    assert found[support].abs().max() > 1e-3
    torch.testing.assert_close(found[support].double(), own.grad[support], atol=1e-5, rtol=1e-3)


def test_with_uneven_pairs_the_ends_are_the_clean_and_the_corrupt_prompt(family, small):
    judge = evaluator_of(small(family), UNEVEN)
    full, empty = judge.judge(judge.full_graph.edges), judge.judge(judge.full_graph.nothing())
    swapped = replace(UNEVEN, clean=UNEVEN.corrupt, positions=None)
    corrupt = [row[0] for row in Hooked(small_model(family).double(), swapped, "zero").rows()]
    np.testing.assert_allclose(empty.per_prompt["metric"], corrupt, atol=1e-4)
    assert (full.kl_recovered, full.faithfulness) == pytest.approx((1, 1), abs=1e-3)


def test_a_grown_circuit_has_no_pair_that_cannot_reach_the_logits(small):
    full_graph = evaluator_of(small("gpt2"), NAMED).full_graph
    inputs = ["embed:L0H0:V@x", "L0H0:logits@END"]
    dead = ["embed:L0H0:Q@x", "L0H0:MLP1@x", "MLP1:logits@END", "embed:L1H0:K@END", "L1H0:L2H0:V@x"]
    circuit = full_graph.circuit(map(Part.parse, [*inputs, *dead, "L2H0:logits@END"]))
    assert sorted(names_of(full_graph, full_graph.connected(circuit))) == sorted(inputs)


def test_a_circuit_by_position_is_saved_evaluated_and_edited(small, tmp_path):
    model = small("llama")
    found = circuits.discover(model, UNEVEN, positions=True, edges=25, steps=3)
    circuits.save_graph(found.graph, tmp_path / "circuit.json")
    graph = circuits.load_graph(tmp_path / "circuit.json")
    parts = circuit_parts(graph)
    assert graph.graph["version"] == 2 and 3 < len(parts) <= 25
    for head in (name for name in graph if Node.parse(name).is_head):
        written = {part.at for part in parts if str(part.writer) == head}
        assert {role["at"] for role in graph.nodes[head]["roles"]} == written
    again = circuits.evaluate_circuit(model, tmp_path / "circuit.json", found.held_out)
    assert again.summary()["value"].tolist() == pytest.approx(
        found.summary()["value"].tolist(), abs=1e-4
    )
    last = next(part for part in parts if str(part.what.reader) == "logits")
    edited = circuits.evaluate_circuit(model, found, remove=[str(last)], add=["embed:MLP0@PLACE"])
    expected = {*parts, Part.parse("embed:MLP0@place")} - {last}
    assert set(circuit_parts(edited.graph)) == expected
    assert edited.kl == pytest.approx(
        circuits.ablate(model, task=found.held_out, keep=expected).kl, abs=1e-5
    )
    assert found.chart().to_dict() and edited.chart().to_dict()


def test_figures_have_intervals_that_cover_them_and_failures_that_are_real(small):
    model = small("gpt2")
    task = circuits.make_task(model, "induction", n_prompts=12)
    result = circuits.evaluate_circuit(model, ["embed:MLP0", "MLP0:logits", "embed:logits"], task)
    summary = result.summary().set_index("figure")
    assert ((summary["low"] <= summary["value"]) & (summary["value"] <= summary["high"])).all()
    assert result.kl == pytest.approx(result.prompts["kl"].mean())
    assert (result.failures()["agreement"] <= 0.5).all() and result.failures()[
        "kl"
    ].is_monotonic_decreasing
    logits = small_model("gpt2")(torch.tensor(task.clean)).logits[:, task.first_scored : -1]
    right = logits.argmax(-1) == torch.tensor(task.clean)[:, task.first_scored + 1 :]
    assert summary.loc["accuracy_full", "value"] == pytest.approx(float(right.float().mean()))


def test_accuracy_asks_for_every_token_of_some_right_answer(small):
    model, hf = small("gpt2"), small_model("gpt2")
    best = []
    for prompt in PAIRED.clean:
        first = int(hf(torch.tensor([prompt])).logits[0, -1].argmax())
        best.append((first, int(hf(torch.tensor([[*prompt, first]])).logits[0, -1].argmax())))
    answers = (best[0],), ((best[1][0], best[1][1] + 1),), ((best[2][0] + 1, 3), best[2])
    result = circuits.evaluate_circuit(model, [], replace(PAIRED, answers=answers))
    assert result.prompts["accuracy_full"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "olmo2"])
def test_attention_and_lifts_are_those_of_the_models_own_scores(family, small):
    model, task, head = small(family), NAMED.take([2]), Node.head(2, 1)
    experiment, prompt = Experiment(model, task), list(task.clean[0])
    own = small_model(family)(torch.tensor([prompt]), output_attentions=True).attentions[2][
        0, 1, -1
    ]
    looks = measure_profiles(experiment, ("other", "x", "x+1", "END")).looks(head, "END")
    expected = {
        "x": own[3],
        "other": own[[1, 2, 5]].sum(),
        "the previous token": own[5],
        "the first token": own[0],
    }
    assert {name: looks[name] for name in expected} == pytest.approx(
        {name: float(x) for name, x in expected.items()}, abs=1e-5
    )
    split = circuits.decompose(model, "L2H1", prompt)
    seen = own[1:] > 0  # a sliding window hides some keys
    weights = own[1:] / own[1:].sum() - seen / seen.sum()
    terms = split.scale * torch.einsum("am,bjm,j->ab", split.q[:, -1], split.k[:, 1:], weights)
    (found,) = leading_parts(experiment, [Part(head, "END")]).values()
    for side, lifts in (("query", terms.sum(1)), ("key", terms.sum(0))):
        expected = dict(zip(split.parts, lifts.tolist(), strict=True))
        expected["embed"] += expected.pop("pos", 0)
        assert found[side] and all(
            x["mean"] == pytest.approx(expected[x["part"]], abs=1e-4) for x in found[side]
        )


@pytest.mark.real
def test_a_circuit_that_recovers_the_kl_but_not_the_answers_says_so(gpt2):
    found = circuits.discover(gpt2, CASES / "capitals_one_token.csv", steps=0, baselines=False)
    short = [
        g.graph
        for g in found.graphs.values()
        if g.graph["kl_recovered"] >= 0.8 and g.graph["accuracy"] < 0.6
    ]
    assert short and all("does not do the task" in " ".join(about["notes"]) for about in short)
    assert not found.graphs[1000].graph["notes"]
