"""What MIB finds when it ranks an export again, and what an import keeps of its files."""

import io
import json
import random
import zipfile
from pathlib import Path

import pytest
import torch

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.core.computation_graph import ComputationGraph
from circuits.graph import eap_tensors
from circuits.graph.build import new_graph
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.exchange import export_bytes
from tests.support import mib_oracle
from tests.support.mutations import mutate

SHAPE = {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 8}
NEURONS = Path(__file__).parents[1] / "fixtures/eap-neurons.json"


def exported(graph):
    return json.loads(export_bytes(graph, "eap"))


def opened(content):
    return graph_from_bytes("g.json", json.dumps(content).encode())


def own_scores(graph):
    return {(u, v, kind): score for u, v, kind, score in graph.edges(keys=True, data="score")}


def searched(mlps=True, listed=None, inside=range(6)):
    """A circuit whose scores have both signs, and every edge in its search's order."""
    full_graph, rng = ComputationGraph(2, [mlps] * 2), random.Random(0)
    edges = [full_graph.edge(*cell).key for cell in full_graph.edges.nonzero().tolist()]
    order = rng.sample(range(len(edges)), len(edges))
    kept = [(edges[order[rank]], {"score": rng.gauss()}) for rank in inside]
    record = SHAPE | {"order": order[:listed], "n_edges": len(edges)}
    return new_graph(record, kept), [edges[index] for index in order]


def scored_file(sign=1):
    content, rng = exported(new_graph(SHAPE)), random.Random(1)
    for number, edge in enumerate(content["edges"].values()):
        edge.update(score=sign * rng.randint(-20, 99) / 64, in_graph=number % 7 == 0)
    return content


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize(("mlps", "listed"), [(True, None), (False, None), (True, 9), (False, 9)])
def test_mibs_ranking_of_an_export_is_the_searchs_order(absolute, mlps, listed):
    graph, order = searched(mlps, listed)
    graph.graph["order"][0] += 0.0  # as some editors write it
    expected = order[:listed]
    assert mib_oracle.ranking(exported(graph), absolute)[: len(expected)] == expected


@pytest.mark.parametrize("absolute", [False, True])
def test_the_graphs_own_edges_lead_whatever_their_place_in_the_order(absolute):
    graph, order = searched(inside=[0, 2, 30])
    leading = [order[rank] for rank in (0, 2, 30, 1, 3)]
    assert mib_oracle.ranking(exported(graph), absolute)[:5] == leading
    del graph.graph["order"]
    graph.edges[order[2]]["score"], graph.edges[order[30]]["score"] = -9.0, None
    assert mib_oracle.ranking(exported(graph), absolute)[:3] == [order[2], order[0], order[30]]


def test_an_export_opens_with_the_graphs_own_scores_and_is_written_again_alike():
    graph, _ = searched()
    back = graph_from_bytes("ours.json", graph_bytes(opened(exported(graph))))
    assert own_scores(back) == own_scores(graph)
    assert exported(back) == exported(graph)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"order": [0, 46]}, "order is damaged.*46 edges"),
        ({"source": "eap-ig", "eap_scores": {"MLP0:MLP1:in": "1"}}, "eap_scores is damaged"),
        ({"source": "eap-ig", "eap_scores": {"MLP0:MLP7:in": 1}}, "MLP0:MLP7"),
    ],
)
def test_a_damaged_ranking_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        exported(new_graph(SHAPE | record))


def test_import_then_export_loses_no_score():
    content = scored_file()
    graph = graph_from_bytes("ours.json", graph_bytes(opened(content)))
    assert (graph.number_of_edges(), "notes" in graph.graph) == (7, False)
    assert exported(graph)["edges"] == content["edges"]


def test_the_other_sign_gets_a_note():
    assert "negative sign" in opened(scored_file(-1)).graph["notes"][0]


def test_masks_over_neurons_get_a_note_that_the_command_shows(tmp_path, capsys):
    assert "masks over neurons" in circuits.load_graph(NEURONS).graph["notes"][0]
    assert main(["export", str(NEURONS), "-o", str(tmp_path / "g.dot")]) == 0
    assert "masks over neurons" in capsys.readouterr().err


def torch_file(changes=(), **options):
    """`scored_file` in the layout of EAP-IG's `to_pt`."""
    content = scored_file()
    writers = ["input", "a0.h0", "a0.h1", "m0", "a1.h0", "a1.h1", "m1"]
    readers = []
    for layer in range(2):
        readers += [f"a{layer}.h{h}<{kind}>" for kind in "qkv" for h in range(2)] + [f"m{layer}"]
    readers.append("logits")
    absent = {"score": 5.0, "in_graph": True}  # node-level files mark edges that do not exist
    cells = [[content["edges"].get(f"{u}->{v}", absent) for v in readers] for u in writers]
    saved = {"cfg": SHAPE, "src_nodes": writers, "dst_nodes": readers}
    saved["edges_scores"] = torch.tensor([[cell["score"] for cell in row] for row in cells])
    saved["edges_in_graph"] = torch.tensor([[cell["in_graph"] for cell in row] for row in cells])
    saved["nodes_in_graph"] = torch.zeros(7, dtype=torch.bool)
    torch.save(saved | dict(changes), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pt_file_gives_the_same_graph_as_its_json(zipped):
    graph = graph_from_bytes("g.pt", torch_file(_use_new_zipfile_serialization=zipped))
    assert graph_bytes(graph) == graph_bytes(opened(scored_file()))


def test_a_pt_files_masks_get_a_note():
    graph = graph_from_bytes("g.pt", torch_file({"neurons_in_graph": torch.ones(7, 8)}))
    assert "masks over neurons" in graph.graph["notes"][0]


def test_a_pt_file_runs_no_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="never unpickled"):
        graph_from_bytes("g.pt", torch_file({"cfg": Touches()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cfg": None}, "no object called cfg"),
        ({"cfg": SHAPE | {"parallel_attn_mlp": torch.ones(2)}}, "not true or false"),
        ({"cfg": SHAPE | {"n_layers": 100, "n_heads": 100}}, "which is the limit"),
        ({"edges_scores": torch.zeros(15, 7)}, "edges_scores is not a tensor of 7 by 15"),
        ({"edges_scores": torch.full((7, 15), torch.inf)}, "not a finite number"),
        ({"edges_in_graph": torch.full((7, 15), 0.5)}, "not true or false"),
    ],
)
def test_a_damaged_pt_file_is_refused_with_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        graph_from_bytes("g.pt", torch_file(changes))


def test_a_pt_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(eap_tensors, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("g/data.pkl", bytes(20_000))
    with pytest.raises(InputError, match="unpacks to over"):
        graph_from_bytes("g.pt", buffer.getvalue())


def test_fuzzed_pt_files_are_refused_or_savable():
    original, rng, refused = torch_file(), random.Random(0), 0
    for _ in range(150):
        try:
            graph = graph_from_bytes("g.pt", mutate(original, rng))
        except InputError:
            refused += 1
        else:
            assert graph_bytes(graph)
    assert 0 < refused < 150
