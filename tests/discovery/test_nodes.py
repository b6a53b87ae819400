"""Circuits of nodes: the run against hooks, its gradient, and the verbs that take one."""

import json

import numpy as np
import pytest
import torch

import circuits
from circuits.ablation.circuit import full_graph_of, in_units
from circuits.ablation.experiment import Experiment
from circuits.cli import main
from circuits.core.computation_graph import NodeGraph
from circuits.discovery.attribution import NODE_POINTS, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.graph.circuit_graphs import circuit_parts
from tests.discovery.test_positions import NAMED, NAMES, names_of
from tests.support.hooked import Hooked
from tests.support.small_models import small_model
from tests.support.small_tasks import UNEVEN


def evaluator_of(model, task, ablation=None):
    experiment = Experiment(model, task, ablation)
    return Evaluator(experiment, NodeGraph(full_graph_of(experiment, by_position=True)))


def random_gates(full_graph):
    draws = torch.rand(full_graph.edges.shape, generator=torch.Generator().manual_seed(0))
    return draws * full_graph.edges * (draws > 0.5)


@pytest.mark.parametrize("ablation", ["resample", "mean"])
def test_a_circuit_of_nodes_is_the_model_with_all_others_removed(family, small, ablation):
    judge = evaluator_of(small(family), NAMED, ablation)
    circuit = random_gates(judge.full_graph) > 0
    others = names_of(judge.full_graph, judge.full_graph.edges & ~circuit)
    hooked = Hooked(small_model(family).double(), NAMED, ablation, names=NAMES)
    _, metric, kl, *_ = np.array(hooked.rows(remove=others)).T
    found = judge.judge(circuit).per_prompt
    np.testing.assert_allclose([found["metric"], found["kl"]], [metric, kl], atol=2e-4)


@pytest.mark.parametrize(("family", "stream"), [("gpt_neox", False), ("gemma2", True)])
def test_a_nodes_gradient_is_the_sum_of_its_edges(small_folder, family, stream):
    judge = evaluator_of(circuits.load(small_folder(family), device="cpu", stream=stream), UNEVEN)
    (batch,), gates = judge.batches, random_gates(judge.full_graph)
    by_edge, spread = judge.of(judge.full_graph.of_edges), gates.clone()
    spread[..., 0] = 1
    found = []
    for each, own in ((judge, gates), (by_edge, spread * by_edge.full_graph.edges)):
        with torch.enable_grad():
            run = batch.run(each.route(own > 0), own)
            metric = batch.readout.metric(batch.read(run.final())).sum()
            found.append((metric.detach(), run.gradient(metric).sum(1, True) * (gates > 0)))
    assert found[0][1].abs().max() > 0.01
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)


def test_the_command_finds_nodes_that_every_verb_runs_alike(toy, tmp_path):
    path = tmp_path / "nodes.json"
    typed = ["discover", "toy", "--prompts", "8", "--unit", "node", "--nodes", "6", "--steps", "6"]
    assert main([*typed, "-o", str(path)]) == 0
    saved = json.loads(path.read_text())
    about, graph = saved["graph"], circuits.load_graph(path)
    assert (about["version"], about["unit"], saved["edges"]) == (3, "node", [])
    assert sum(len(node["at"]) for node in saved["nodes"]) <= 6 and about["kl_recovered"] > 0.8
    task = circuits.make_task(toy, "induction", n_prompts=8).take(about["test_rows"])
    judged, kept = (
        circuits.evaluate_circuit(toy, path, task),
        circuits.ablate(toy, (), task, keep=path),
    )
    assert (judged.kl, kept.kl) == pytest.approx((about["kl"],) * 2, abs=1e-5)
    assert circuit_parts(judged.graph) == circuit_parts(graph) and "nodes" in repr(kept)
    first = "{node}@{at}".format(**judged.frame().iloc[0])
    without = circuits.evaluate_circuit(toy, path, task, remove=[first])
    assert without.kl > 2 * judged.kl
    assert circuits.ablate(toy, first, task, keep=path).kl == pytest.approx(without.kl, abs=1e-5)
    unused = circuits.ablate(toy, "embed:logits", task, keep=path)  # the last tokens are alike
    assert unused.kl == pytest.approx(judged.kl, abs=1e-4)
    with pytest.raises(circuits.InputError, match="not a head or an MLP"):
        circuits.evaluate_circuit(toy, path, task, add=["embed:logits"])


@pytest.mark.parametrize("options", [{"nodes": 5}, {"unit": "node", "edges": 5}, {"unit": "box"}])
def test_a_size_must_be_in_the_searchs_unit(options):
    with pytest.raises(circuits.InputError, match="unit"):
        circuits.discover("no-such-folder/model", **options)


def neurons_of(model, task, ablation=None):
    experiment = Experiment(model, task, ablation)
    return Evaluator(experiment, in_units(experiment, full_graph_of(experiment, True), "neuron"))


@pytest.mark.parametrize(
    ("family", "ablation"),
    [("gpt2", "zero"), ("gpt_neox", "mean"), ("llama", "resample"), ("gemma2", "mean")],
)
def test_a_circuit_of_neurons_is_the_model_with_all_others_edited(family, small, ablation):
    """`ablate` is held to hooks by its own tests, and shares nothing with the circuit's run."""
    model = small(family)
    judge = neurons_of(model, UNEVEN, ablation)
    graph = judge.full_graph
    circuit = random_gates(graph) > 0
    others = map(graph.part, (graph.edges & ~circuit).flatten().nonzero()[:, 0].tolist())
    expected = circuits.ablate(model, others, UNEVEN, ablation=ablation).frame()
    found = judge.judge(circuit).per_prompt
    np.testing.assert_allclose(found["metric"], expected["metric_ablated"], atol=2e-4)
    np.testing.assert_allclose(found["kl"], expected["kl"], atol=2e-4)
    assert judge.judge(graph.edges).kl_recovered == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("family", "stream"), [("gpt2", False), ("olmo2", True)])
def test_an_mlps_attribution_is_the_sum_of_its_neurons(small_folder, family, stream):
    model = circuits.load(small_folder(family), device="cpu", stream=stream)
    whole, apart = evaluator_of(model, UNEVEN), neurons_of(model, UNEVEN)
    by_node, by_neuron = (attribute(each, NODE_POINTS).metric for each in (whole, apart))
    for ours, theirs in zip(apart.full_graph.stages, whole.full_graph.stages, strict=True):
        sums = by_neuron[..., ours.writers].sum(-1), by_node[..., theirs.writers].sum(-1)
        torch.testing.assert_close(*sums, atol=1e-4, rtol=1e-3)


def test_a_saved_circuit_of_neurons_is_run_alike_by_every_verb(small, small_folder, tmp_path):
    model, path = small("llama"), tmp_path / "neurons.json"
    typed = ["discover", str(small_folder("llama")), "--prompts", "4", "--unit", "neuron"]
    assert main([*typed, "--nodes", "40", "--steps", "4", "-o", str(path)]) == 0
    graph = circuits.load_graph(path)
    about, parts = graph.graph, circuit_parts(graph)
    assert (about["version"], about["unit"]) == (3, "neuron") and len(parts) <= 40
    task = circuits.make_task(model, n_prompts=4).take(about["test_rows"])
    judged, kept = (
        circuits.evaluate_circuit(model, path, task),
        circuits.ablate(model, (), task, keep=path),
    )
    assert (judged.kl, kept.kl) == pytest.approx((about["kl"],) * 2, abs=1e-5)
    assert circuits.chart(graph).to_dict()
    neuron = next(part for part in parts if part.what.is_neuron)
    assert circuits.evaluate_circuit(model, path, task, remove=[neuron]).kl != judged.kl
    with pytest.raises(circuits.InputError, match="heads and neurons"):
        circuits.ablate(model, "MLP1", task, keep=path)

    experiment = Experiment(model, task)
    every = in_units(experiment, full_graph_of(experiment, True, last=True), "neuron")
    others = every.edges & ~every.circuit(parts)
    removed = [*map(every.part, others.flatten().nonzero()[:, 0].tolist())]
    texts = (
        circuits.generate(model, task, tokens=3, **x) for x in ({"keep": path}, {"remove": removed})
    )
    assert next(texts) == next(texts)
