"""A report's figure is the circuit that was tested, whatever the prompts and the model."""

import random
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits.ablation.experiment import Experiment
from circuits.core.devices import analysis_mode
from circuits.core.parts import Node, Part
from circuits.discovery.arrows import figure_circuit
from circuits.discovery.boxes import Members
from circuits.discovery.evidence import draw_swaps, swapped
from circuits.engine.loop import Pass
from circuits.graph.circuit_graphs import circuit_parts
from circuits.graph.figure import Figure
from circuits.reporting import neurons
from circuits.reporting.mechanism import held_out, measure_figure
from circuits.reporting.neurons import LEAST_PROMPTS
from tests.ablation.test_batches import random_task
from tests.discovery.test_positions import NAMED, evaluator_of

CASES = Path(__file__).parents[1] / "fixtures" / "tasks"
QUICK = {"steps": 4, "cache": False}


@pytest.fixture(scope="module")
def untrained(small):
    model = small("gpt_neox")
    task = circuits.make_task(model, "induction", n_prompts=12)
    return model, task, circuits.report(model, task, boxes=6, arrows=9, **QUICK)


def test_every_number_is_that_of_running_what_is_drawn(untrained):
    model, task, report = untrained
    about, figure = report.graph.graph, Figure.of(report.graph.graph)
    assert len(figure.boxes) <= 6 and len(figure.arrows) <= 9
    assert set(circuit_parts(report.graph)) == set(figure.pairs(parallel=True))
    test = held_out(report.graph, task)

    def kl_recovered(pairs):
        return circuits.evaluate_circuit(model, pairs, test).kl_recovered

    whole = kl_recovered(figure.pairs(True))
    assert about["kl_recovered"] == about["drawn"]["kl_recovered"] == pytest.approx(whole, abs=1e-4)
    for group, box in [*zip(about["groups"], figure.boxes, strict=True)][::2]:
        rest = [x for x in figure.pairs(True) if not (x.at == box.at and x.writer in box.members)]
        removed = group["removed"]
        assert removed["kl_recovered"]["mean"] == pytest.approx(
            kl_recovered(rest) - whole, abs=1e-4
        )
        effect = circuits.ablate(model, box.parts, test).effect
        assert removed["metric_in_model"]["mean"] == pytest.approx(effect, abs=1e-4)
    with analysis_mode():
        fewer = Figure(figure.boxes, figure.arrows[1:])
        edited = measure_figure(report.graph, fewer, report.experiment).graph
    change = about["arrows"][0]["removed"]["kl_recovered"]["mean"]
    assert edited["kl_recovered"] == pytest.approx(whole + change, abs=1e-4)
    assert edited["kl_recovered"] == pytest.approx(kl_recovered(fewer.pairs(True)), abs=1e-4)


def kls_with_only_leading(model, sample, mlps, leading, sizes):
    """As the report finds them, with one edit for all of an MLP's other neurons."""
    ranks = [
        torch.tensor([[*leading, f"L{x[3]}N{n}"].index(f"L{x[3]}N{n}") for n in range(48)])
        for x in mlps
    ]
    order = neurons._Order([*map(Part.parse, mlps)], ranks, torch.ones(48 * len(mlps)))
    order.next_sizes = lambda: sizes
    with analysis_mode():
        neurons._try_next(Experiment(model, sample), [order])
    return order.kl


def test_a_box_is_split_at_the_limit_if_two_others_can_merge():
    """An early and a late head of unlike traits share a box. Two MLPs differ a little."""
    parts = [*map(Part.parse, ["L0H0@a", "L1H0@a", "MLP0@b", "MLP1@b"])]
    traits = torch.tensor([[0.0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 0.1, 0]])
    flows = torch.zeros(4, 5, 4)
    flows[-1, -1] = 0.25
    members = Members(parts, torch.tensor([0, 0, 1, 1]), torch.full((4,), 0.25), traits, flows)
    boxes = members.rearranged(torch.tensor([0, 0, 1, 2]), 3, 25, (5.0, 0.3)).tolist()
    assert len(set(boxes)) == 3 and boxes[2] == boxes[3]


def test_a_box_of_mlps_says_what_its_neurons_hold_and_write(untrained):
    model, task, report = untrained
    group = next(x for x in report.graph.graph["groups"] if x.get("neurons", {}).get("enough"))
    found, sample = group["neurons"], held_out(report.graph, task).sample(LEAST_PROMPTS)
    mlps = [f"{name}@{group['at']}" for name in group["members"] if name.startswith("MLP")]
    assert found["kl"] == pytest.approx(circuits.ablate(model, mlps, sample).kl, abs=1e-4)
    leading = [x["name"] for x in found["leading"]]
    for size, kl in kls_with_only_leading(model, sample, mlps, leading, [1, 8]).items():
        others = {f"L{x[3]}N{n}" for x in mlps for n in range(48)} - set(leading[:size])
        named = circuits.ablate(model, [f"{name}@{group['at']}" for name in others], sample)
        assert kl == pytest.approx(named.kl, abs=1e-4)
    assert found["n"] == 48 * len(mlps) and found["kept"] >= 0.9
    assert {x["name"].split("N")[0][1:] for x in found["leading"]} <= {x[3] for x in mlps}
    summary = circuits.lens(model, mlps, sample).summary().groupby("word")["logit"].sum()
    means = {word: each["mean"] for word, each in found["writes"].items()}
    assert means == pytest.approx(summary[list(means)].to_dict(), abs=1e-4) and means
    assert found["leading"][0]["name"] in report.html()


def test_an_untrained_model_gets_a_warning_and_no_named_role(untrained):
    about = untrained[2].graph.graph
    assert "does this task poorly" in about["warnings"][0]
    names = [group["name"] for group in about["groups"]]
    assert len(set(names)) == len(names)
    assert not any("attends" in group for group in about["groups"])


@pytest.mark.parametrize(("family", "ablation"), [("gemma2", "resample"), ("gpt_neox", "mean")])
def test_a_rerun_without_some_edges_is_a_fresh_run(small, family, ablation):
    judge, generator = (
        evaluator_of(small(family), NAMED, ablation),
        torch.Generator().manual_seed(0),
    )
    graph = judge.full_graph
    circuit = graph.edges & (torch.rand(graph.edges.shape, generator=generator) < 0.2)
    draws = torch.rand(6, *circuit.shape, generator=generator)
    removals = [draw < 0.5**power for power, draw in enumerate(draws, 4)]
    with analysis_mode():
        found = judge.judge_without(circuit, [x.clone for x in removals], "")
        fresh = [judge.judge(circuit & ~x) for x in removals]
    kls = [[each.per_prompt["kl"] for each in runs] for runs in (found, fresh)]
    np.testing.assert_allclose(*kls, atol=1e-5)
    assert np.ptp(kls[0], axis=0).max() > 1e-3


def test_the_control_keeps_the_figures_shape_with_other_heads(small):
    graph = evaluator_of(small("gpt2"), NAMED).full_graph

    def figure(first, second):
        groups = [("x", ["embed", first, "MLP0"]), ("END", [second])]
        arrows = [("G0", "G1", ["K", "V"]), ("G1", "logits", ["in"])]
        about = {
            "groups": [{"id": f"G{n}", "at": x, "members": y} for n, (x, y) in enumerate(groups)]
        }
        about["arrows"] = [{"source": x, "target": y, "kinds": z} for x, y, z in arrows]
        return figure_circuit(graph, Figure.of(about))

    heads = [Node.head(0, 1), Node.head(2, 0)]
    swaps = draw_swaps(graph, heads, random.Random(0))
    assert all(new.layer == old.layer and new != old for old, new in swaps.items())
    assert torch.equal(swapped(graph, figure(*heads), swaps), figure(*map(swaps.get, heads)))


@pytest.mark.parametrize(
    ("case", "warning"),
    [
        ("cannot_do", "does this task poorly"),
        ("repeated_rows", "Only 3 of the 90 prompts are distinct"),
        ("mean_four_rows", "comes from only these 4 prompts"),
    ],
)
def test_a_warning_travels_with_the_report(toy, tmp_path, case, warning):
    circuits.report(toy, CASES / f"{case}.csv", **QUICK).save(tmp_path / "report.json")
    about = circuits.load_graph(tmp_path / "report.json").graph
    assert any(warning in note for note in about["warnings"])
    assert set(about["warnings"]) <= set(about["notes"])
    assert (about["intervals"]["kl_recovered"] is None) == (case != "cannot_do")


def test_the_rows_order_changes_no_finding(toy, tmp_path):
    task = circuits.make_task(toy, CASES / "sorted_rows.csv")
    found = []
    for given in (task, task.take(range(len(task))[::-1])):
        report = circuits.report(toy, given, max_prompts=48, **QUICK)
        report.save(tmp_path / "report.json")
        found.append(report.graph.graph)
    assert Figure.of(found[0]) == Figure.of(found[1])
    effects = [[x["removed"]["metric_in_model"]["mean"] for x in each["groups"]] for each in found]
    np.testing.assert_allclose(*effects, atol=1e-4)


@pytest.mark.parametrize(
    "verb",
    [
        lambda model, task: circuits.discover(model, task, edges=20, baselines=False, **QUICK),
        lambda model, task: circuits.report(model, task, boxes=5, arrows=8, **QUICK),
    ],
)
def test_a_search_goes_on_in_smaller_batches_when_memory_runs_out(small, monkeypatch, verb):
    model, task, advance, calls = small("llama"), random_task(12), Pass.advance, count()

    def run_out(self, layer, block):
        """Whenever it holds gradients of over two prompts, and once while they are prepared."""
        held = torch.is_grad_enabled() and len(self.layout.prompts.unique()) > 2
        if held or next(calls) == 4:
            raise torch.OutOfMemoryError
        advance(self, layer, block)

    with monkeypatch.context() as patch:
        patch.setattr(Pass, "advance", run_out)
        graph = verb(model, task).graph
    again = circuits.evaluate_circuit(model, graph, task.take(graph.graph["test_rows"]))
    assert again.kl == pytest.approx(graph.graph["kl"], abs=1e-4)
