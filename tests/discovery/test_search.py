import math
from dataclasses import replace

import networkx as nx
import pytest
import torch

import circuits
from circuits.discovery.gates import open_gates
from circuits.discovery.prompts import split
from circuits.discovery.ranking import composition_ranking, grow, random_ranking
from circuits.graph.files import graph_bytes
from tests.support import circuit_oracle
from tests.support.small_models import small_model


def edges_of(graph):
    return set(graph.edges(keys=True))


def assert_connected(graph):
    assert nx.descendants(graph, "embed") == set(graph) - {"embed"}
    assert nx.ancestors(graph, "logits") == set(graph) - {"logits"}


@pytest.fixture(scope="module")
def on_toy(toy):
    return circuits.discover(toy, "induction")


def test_a_discovered_circuit_has_the_figures_of_a_patched_forward_pass(family, small, paired):
    found = circuits.discover(small(family), paired, edges=40, steps=6, baselines=False)
    hf = small_model(family).double()
    expected = circuit_oracle.figures(hf, found.held_out, edges_of(found.graph))
    assert (found.faithfulness, found.kl_recovered) == pytest.approx(expected, 2e-4, 2e-4)
    assert 30 <= found.graph.number_of_edges() <= 40
    assert not set(found.search.clean) & set(found.held_out.clean)
    assert_connected(found.graph)


def test_the_toys_circuit_is_its_induction_circuit(toy, on_toy):
    roles = circuits.head_roles(toy).frame().set_index("head")
    writer, reader = roles["previous_token"].idxmax(), roles["induction"].idxmax()
    path = {("embed", writer, "V"), (writer, reader, "K"), (reader, "logits", "in")}
    assert path <= edges_of(on_toy.graph)
    assert on_toy.graph.number_of_edges() <= 20


def test_the_default_is_the_first_circuit_to_reach_the_target(on_toy):
    curve = on_toy.frame().set_index(["method", "size"])["kl_recovered"]
    size = on_toy.graph.graph["size"]
    assert on_toy.kl_recovered == curve["discovered", size] >= 0.8
    assert (curve["discovered"].loc[: size - 1] < 0.8).all()
    assert curve["discovered", 81] == pytest.approx(1, abs=1e-4)
    assert curve["random", size] < 0.3
    assert set(curve.index.levels[0]) == {"discovered", "EAP-IG", "composition", "random"}
    assert on_toy.notes == ()
    assert len(on_toy.chart().to_dict()["hconcat"]) == 2


def test_a_missed_target_returns_the_best_and_says_so(small, paired, monkeypatch):
    monkeypatch.setattr("circuits.discovery.sizes.SIZES", (5, 20, 40))
    monkeypatch.setattr("circuits.discovery.sizes.SIZES_IF_SHORT", (60,))
    found = circuits.discover(small("gpt2"), paired, target=0.999, steps=0, baselines=False)
    assert list(found.graphs) == [5, 20, 40, 60]
    assert found.kl_recovered == found.frame()["kl_recovered"].max() < 0.999
    assert "No circuit recovered 0.999" in found.notes[0]


def test_learnt_gates_beat_the_shortlist_on_the_prompts_they_saw(small, paired):
    task = paired.take([0])
    quick, learnt = (
        circuits.discover(small("llama"), task, steps=steps, baselines=False) for steps in (0, 40)
    )
    gain = (learnt.frame()["kl_recovered"] - quick.frame()["kl_recovered"]).mean()
    assert gain > 0.03
    assert learnt.held_out is None and learnt.graph.graph["n_held_out"] == 0
    assert any("none can be held out" in note for note in learnt.notes)


def test_without_pairs_edges_are_mean_ablated(small, unpaired):
    found = circuits.discover(small("gemma2"), unpaired, edges=50, steps=4, baselines=False)
    hf = small_model("gemma2").double()
    expected = circuit_oracle.figures(hf, found.held_out, edges_of(found.graph), unpaired)
    assert (found.faithfulness, found.kl_recovered) == pytest.approx(expected, 2e-4, 2e-4)
    assert found.graph.graph["ablation"] == "mean"
    again = circuits.evaluate_circuit(small("gemma2"), found)
    assert again.kl_recovered == pytest.approx(found.kl_recovered, abs=1e-5)
    for result in (found, again):
        assert any("only these 3 prompts" in note for note in result.notes)


def test_the_shortlist_is_offered_before_gates_are_learnt(toy):
    events = []
    circuits.discover(
        toy,
        steps=2,
        baselines=False,
        cache=False,
        on_shortlist=events.append,
        progress=lambda label, done: events.append((label, done)),
    )
    at = next(i for i, event in enumerate(events) if not isinstance(event, tuple))
    assert list(events[at].columns) == ["writer", "reader", "kind", "score", "kl_share"]
    assert len(events[at]) == 81
    assert (events[at - 1][0], events[at + 1][0]) == ("Shortlisting edges", "Learning gates")
    shares = [event[1] for event in events if isinstance(event, tuple)]
    assert shares == sorted(shares)


def test_the_same_search_gives_the_same_bytes(toy):
    first, second = (circuits.discover(toy, steps=5, baselines=b).graph for b in (True, False))
    assert graph_bytes(first) == graph_bytes(second)


def test_removing_the_induction_edge_and_adding_it_back(toy, on_toy):
    edge = next(key for key in on_toy.graph.edges(keys=True) if key[2] == "K" and key[0] != "embed")
    before = edges_of(on_toy.graph)
    without = circuits.evaluate_circuit(toy, on_toy, remove=[":".join(edge).lower()])
    again = circuits.evaluate_circuit(toy, without, on_toy.held_out, add=[edge])
    assert without.kl_recovered < on_toy.kl_recovered - 0.1
    assert without.faithfulness < on_toy.faithfulness - 0.1
    assert again.kl_recovered == pytest.approx(on_toy.kl_recovered, abs=1e-6)
    assert edges_of(on_toy.graph) == edges_of(again.graph) == before


def test_a_saved_circuit_is_judged_the_same_and_only_on_its_model(toy, on_toy, small, tmp_path):
    circuits.save_graph(on_toy.graph, tmp_path / "circuit.json")
    judged = circuits.evaluate_circuit(toy, tmp_path / "circuit.json", on_toy.held_out)
    assert judged.faithfulness == pytest.approx(on_toy.faithfulness, abs=1e-6)
    with pytest.raises(circuits.InputError, match="other weights"):
        circuits.evaluate_circuit(small("gpt2"), on_toy)


def test_edges_may_be_listed_in_any_spelling(small, paired):
    names = ["INPUT:m0", "mlp0:a1.h2:v", ("1.2", "logits", "in"), "embed:logits"]
    judged = circuits.evaluate_circuit(small("gpt2"), names, paired)
    keys = {("embed", "MLP0", "in"), ("MLP0", "L1H2", "V"), ("L1H2", "logits", "in")}
    keys.add(("embed", "logits", "in"))
    expected = circuit_oracle.figures(small_model("gpt2").double(), paired, keys)
    assert edges_of(judged.graph) == keys
    assert (judged.faithfulness, judged.kl_recovered) == pytest.approx(expected, 2e-4, 2e-4)
    assert circuits.evaluate_circuit(small("gpt2"), [], paired).kl_recovered == 0


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"add": ["L0H0:L1H1"]}, "is not an edge"),
        ({"add": ["L0H0:MLP1:Q"]}, "is not an edge"),
        ({"add": ["L0H0:L9H1:K"]}, "has no head L9H1"),
        ({"add": ["logits:MLP1"]}, "MLP1 cannot read logits"),
        ({"add": ["L1H0:MLP1"]}, "MLP1 cannot read L1H0"),  # they run in parallel in this family
        ({"add": 3}, "not a list of edges"),
        ({"remove": ["embed:MLP0"]}, "has no edge embed:MLP0:in"),
    ],
)
def test_a_wrong_edge_is_refused(small, paired, edits, message):
    with pytest.raises(circuits.InputError, match=message):
        circuits.evaluate_circuit(small("gpt_neox"), ["embed:logits"], paired, **edits)


@pytest.mark.parametrize(
    "options", [{"edges": 0}, {"edges": 2.5}, {"target": 80}, {"target": math.nan}, {"steps": -1}]
)
def test_a_wrong_option_is_refused_before_the_model_loads(options):
    with pytest.raises(circuits.InputError, match=r"must be|is a share"):
        circuits.discover("no-such-folder/model", **options)


def test_pairs_that_change_nothing_are_refused(small, paired):
    with pytest.raises(circuits.InputError, match="nothing for a circuit to explain"):
        circuits.discover(small("gpt2"), replace(paired, corrupt=paired.clean), baselines=False)


def test_a_metric_that_never_moves_has_no_faithfulness(small, paired):
    task = replace(paired, wrong=paired.answers)
    found = circuits.discover(small("gpt2"), task, steps=2, baselines=False)
    assert math.isnan(found.faithfulness) and found.kl_recovered >= 0.8
    assert b'"faithfulness": null' in graph_bytes(found.graph)


def test_a_task_too_large_for_memory_is_refused(small, paired, monkeypatch):
    monkeypatch.setattr("circuits.models.memory.free_memory", lambda device: 1000)
    with pytest.raises(circuits.InputError, match="Use fewer or shorter prompts"):
        circuits.discover(small("gpt2"), paired, baselines=False)


def test_copies_of_a_prompt_are_never_on_both_sides_and_a_large_task_is_sampled(paired):
    task = paired.take([0, 1, 2, 0, 1, 2, 0])
    for seed in range(5):
        search, held_out = split(task, 100, seed)
        assert len(search) + len(held_out) == 7
        assert not set(task.take(search).clean) & set(task.take(held_out).clean)
    assert sum(map(len, split(task, 4, 0))) == 4
    assert split(paired.take([1, 1]), 100, 0)[1] == []


@pytest.mark.parametrize("size", [1, 4, 25, 150])
def test_grown_circuits_are_connected_and_fill_their_size(small, size):
    full_graph = small("gpt2").full_graph
    circuit = grow(full_graph, random_ranking(full_graph, seed=3), size)
    graph = nx.MultiDiGraph()
    graph.add_edges_from((*full_graph.edge(*cell).key, {}) for cell in circuit.nonzero().tolist())
    assert_connected(graph)
    assert size // 2 < graph.number_of_edges() <= size


def test_the_composition_baseline_ranks_edges_between_heads_by_their_score(small):
    scores, full_graph = circuits.score(small("llama")), small("llama").full_graph
    table = scores.frame().sort_values("score", ascending=False)
    expected = list(zip(table["writer"], table["reader"], table["kind"], strict=True))
    order = composition_ranking(full_graph, scores.excess).tolist()
    keys = [full_graph.edge(*divmod(edge, len(full_graph.writers))).key for edge in order]
    assert [key for key in keys if key in set(expected)] == expected


def test_gates_add_up_to_the_budget():
    gates = open_gates(torch.tensor([9.0, 1.5, 0.5, -9.0]), budget=2, ramp=2)
    assert gates.tolist() == pytest.approx([1, 0.75, 0.25, 0], abs=1e-5)


@pytest.mark.real
def test_gpt2_has_32491_edges_and_its_published_ioi_heads_lead(gpt2):
    assert gpt2.full_graph.n_edges == 32_491
    task = circuits.make_task(gpt2, "ioi", n_prompts=8)
    found = circuits.discover(gpt2, task, edges=100, steps=0, baselines=False)
    assert {"L3H0", "L5H5", "L8H6", "L8H10", "L9H9"} <= set(found.graph)
    assert found.kl_recovered > 0.25
