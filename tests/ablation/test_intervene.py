"""`Edit` and `intervene`, against hooks on Hugging Face."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import circuits
from circuits import Edit, InputError
from circuits.cli import main
from circuits.tasks.token_ids import Variable
from tests.support.edited import EditedRun, edited_logits
from tests.support.small_models import save_small_model, small_model
from tests.support.small_tasks import LINED_UP, NAMES, PAIRED, UNEVEN

DONORS = ((1, 6, 9, 14, 3, 22, 7, 30, 11), (1, 8, 2, 18, 6), (4, 12, 19, 25, 33, 3, 8))
VARIED = replace(PAIRED, variables={"other": Variable(DONORS, None)})


def every_kind(width, n_prompts):
    """Sets of edits that are each made together."""
    draw = torch.randn(4 + n_prompts, width, generator=torch.Generator().manual_seed(0))
    one, each = draw[0], draw[4:]
    along = torch.stack([draw[1], 50 * draw[2], draw[1] - draw[2]])  # only two are independent
    return [
        [("L1H2@END", {"to": "zero", "scale": -1}), ("MLP0", {"to": "mean", "scale": 0.5})],
        [("resid1", {"add": one, "scale": 4}), ("L0H1", {"to": "resample", "along": along})],
        [("L0H3", {"to": each}), ("L0H3:L2H1:K", {"to": "other", "scale": 2})],
        [("embed@END", {"add": each}), ("resid3@END", {"to": "other", "along": along})],
        [("L1N5", {"to": "resample"}), ("L1N7", {"add": one}), ("L0N2:L2H0:V", {"to": "mean"})],
        [("MLP1:logits", {"to": one, "along": along}), ("L0H0:MLP1@END", {"add": one})],
        [("L1H0", {"to": "zero"}), ("L1H0", {"add": one}), ("L1H0", {"to": "other", "scale": 0.3})],
        [("L0H2:L1H1:Q", {"add": one}), ("L0H2:L1H1:Q", {"to": "mean", "scale": 0.5})],
        [("resid2:L2H3:V", {"to": "resample"}), ("resid2@END", {"to": "mean"})],
    ]


def as_edits(pairs):
    return [Edit(part, **how) for part, how in pairs]


def check(model, hf, task, pairs, rows):
    edits = as_edits(pairs)
    logits = circuits.activations(model, task, "logits", edits=edits)["logits"]
    table = circuits.intervene(model, edits, task).frame()
    for row in rows:
        expected = edited_logits(hf, task, row, pairs).double()
        tolerance = 1e-4 * float(expected.abs().max())
        found = logits[row, : len(expected)].double()
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        difference = expected[-1, task.answers[row][0]] - expected[-1, task.wrong[row][0]]
        assert table["metric_ablated"][row] == pytest.approx(float(difference), abs=tolerance)
    assert table["kl"].max() > 1e-6


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_each_kind_of_edit_agrees_with_hooks(family, small):
    hf = small_model(family).double()
    for number, pairs in enumerate(every_kind(32, 3)):
        check(small(family), hf, VARIED, pairs, [number % 3])


@pytest.mark.real
def test_each_kind_of_edit_agrees_with_hooks_on_gpt2(gpt2):
    from transformers import AutoModelForCausalLM

    hf = AutoModelForCausalLM.from_pretrained(gpt2.name, attn_implementation="eager")
    pairs = [pair for together in every_kind(768, 1) for pair in together]
    deeper = [(part.replace("L2H", "L9H"), how) for part, how in pairs]
    check(gpt2, hf, VARIED.take([1]), deeper, [0])


def test_edits_follow_named_positions_and_pairs_of_other_lengths(small):
    hf, one = small_model("llama").double(), torch.ones(32)
    pairs = [("L0H1@place", {"to": "resample", "scale": 2}), ("MLP1@place+1", {"add": one})]
    found = circuits.activations(small("llama"), UNEVEN, "logits@END", edits=as_edits(pairs))
    for row in range(len(UNEVEN)):
        expected = edited_logits(hf, UNEVEN, row, pairs, NAMES, LINED_UP)[-1].float()
        torch.testing.assert_close(found["logits@END"][row], expected, atol=1e-4, rtol=0)


def test_activations_are_those_after_the_edits(small):
    model, one = small("gpt2"), torch.ones(32)
    names = ["embed", "resid0", "L1H2", "L1N3", "L1N3:z", "MLP1", "resid3"]
    plain = circuits.activations(model, PAIRED.take([0]), names)
    for name in ("embed", "resid0", "L1H2", "L1N3", "MLP1", "resid3"):
        found = circuits.activations(model, PAIRED.take([0]), names, edits=Edit(name, add=one))
        torch.testing.assert_close(found[name], plain[name] + 1)
    run = EditedRun(small_model("gpt2").double(), PAIRED.clean[0], named=["L1N3"])
    torch.testing.assert_close(plain["L1N3"][0], run.values["L1N3"].float())
    torch.testing.assert_close(plain["L1N3:z"][0, :, 0], run.hidden[1][:, 3].float())


def test_a_circuit_is_the_model_with_every_other_edge_edited(small):
    model, graph = small("gemma2"), small("gemma2").full_graph
    edges = graph.edges_at(range(graph.n_edges))
    kept = circuits.ablate(model, task=PAIRED, keep=edges[::2])
    edited = circuits.intervene(model, [Edit(x, to="resample") for x in edges[1::2]], PAIRED)
    pd.testing.assert_frame_equal(kept.frame(), edited.frame(), atol=1e-4)
    assert edited.settings["ablation"] == "resample"


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "olmo2"])
def test_all_of_an_mlps_neurons_are_the_mlp_but_for_its_bias(family, small):
    model = small(family)
    neurons = [f"L1N{index}" for index in range(model.n_neurons(1))]
    for ablation in ("resample", "mean"):  # in which the bias cancels
        apart, whole = (
            circuits.ablate(model, x, PAIRED, ablation=ablation) for x in (neurons, "MLP1")
        )
        pd.testing.assert_frame_equal(apart.frame(), whole.frame(), atol=1e-4)
    found = circuits.activations(model, PAIRED.take([0]), [*neurons, "MLP1"])
    bias = model.network.block(1).mlp.down.bias
    total = sum(found[name] for name in neurons) + (0 if bias is None else bias)
    torch.testing.assert_close(total, found["MLP1"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_an_edge_into_a_neuron_changes_that_neuron_alone(family, small):
    hf, task = small_model(family).double(), PAIRED.take([0])
    tokens, (right,), (wrong,) = task.clean[0], task.answers[0], task.wrong[0]
    clean = EditedRun(hf, tokens)
    whole = EditedRun(hf, tokens, lambda name, x: x * (name != "L0H1:MLP1"))
    run = EditedRun(hf, tokens, named=["L1N4"], spliced={"L1N4": whole.hidden[1][:, 4]})
    before, after = clean.hidden[1][1:, 4], whole.hidden[1][1:, 4]

    found = circuits.verify(small(family), "L0H1:L1N4", task, ablation="zero", controls=True)

    expected = run.logits[-1, right] - run.logits[-1, wrong]
    assert found.metric_ablated == pytest.approx(float(expected), abs=2e-5)
    assert found.output_change == pytest.approx(
        float((after - before).norm() / before.norm()), 1e-3
    )
    control = found.controls.set_index("writer").loc["L0H1"]
    assert control["output_change"] == pytest.approx(found.output_change, 1e-3)
    assert control["effect_estimate"] == pytest.approx(found.effect, 0.3)


def test_streaming_several_devices_and_small_batches_change_nothing(small_folder, monkeypatch):
    edits = [edit for pairs in every_kind(32, 3) for edit in as_edits(pairs)]
    folder = small_folder("llama")
    expected = circuits.intervene(circuits.load(folder, device="cpu"), edits, VARIED).frame()
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.00001")
    for placement in ({"device": "cpu", "stream": True}, {"device": "cpu,cpu"}):
        found = circuits.intervene(circuits.load(folder, **placement), edits, VARIED).frame()
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("part", "how", "cause"),
    [
        ("L0H0", {}, "either `to` or `add`"),
        ("L0H0", {"to": "zero", "add": torch.ones(32)}, "not both"),
        ("L0H0", {"add": torch.ones(32), "along": torch.ones(32)}, "no use for `along`"),
        ("L0H0", {"add": torch.ones(31)}, r"shape \(31,\)"),
        ("L0H0", {"to": torch.ones(2, 32)}, r"\(3, 32\) with a row for each prompt"),
        ("L0H0", {"to": torch.ones(3, 9, 32)}, "shape"),
        ("L0H0", {"to": "zero", "along": torch.ones(32, 2)}, r"\(directions, 32\)"),
        ("L0H0", {"to": "zero", "along": torch.zeros(2, 32)}, "spans nothing"),
        ("L0H0", {"add": torch.full([32], torch.nan)}, "NaN or infinity"),
        ("L0H0", {"add": np.full(32, 1e300)}, "NaN or infinity"),
        ("L0H0", {"add": ["a"] * 32}, "real numbers"),
        ("L0H0", {"to": "zero", "scale": float("nan")}, "finite number"),
        ("L0H0", {"to": "zero", "scale": "2"}, "finite number"),
        ("L0H0", {"to": "order"}, "variable of paired.*other"),
        ("L0H0@where", {"to": "zero"}, "no position 'where'"),
        ("L9H0", {"to": "zero"}, "no head L9H0"),
        ("L1N999", {"to": "zero"}, "from L1N0 to L1N127"),
        ("resid4", {"to": "zero"}, "resid0 to resid3"),
        ("L0H0:resid2", {"to": "zero"}, "not a reader"),
        ("logits", {"to": "zero"}, "writes nothing"),
    ],
)
def test_a_wrong_edit_is_refused_before_any_run(small, monkeypatch, part, how, cause):
    monkeypatch.setattr("circuits.engine.loop.Pass.advance", None)
    with pytest.raises(InputError, match=cause):
        circuits.intervene(small("gpt2"), Edit(part, **how), VARIED)


def test_names_and_values_are_each_sent_to_their_own_verb(small):
    model = small("gpt2")
    for remove in ({"MLP1": torch.ones(32)}, [Edit("MLP1", to="zero")], Edit("MLP1", to="zero")):
        with pytest.raises(InputError, match="use intervene"):
            circuits.ablate(model, remove, PAIRED)
    for edits in ("MLP1", {"MLP1": torch.ones(32)}):
        with pytest.raises(InputError, match="is not an edit"):
            circuits.intervene(model, edits, PAIRED)
    for spaced in ("L0H1 @END", ["L0H1", "@END"]):
        assert circuits.ablate(model, spaced, PAIRED).removed == ("L0H1@END",)


def test_a_mixtures_neurons_are_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="mixture of experts"):
        circuits.ablate(save_small_model(tmp_path, "mixtral"), "L1N0", PAIRED)


def test_vectors_come_from_files_but_never_from_a_pickle(tmp_path):
    vector = torch.arange(32.0)
    np.save(tmp_path / "v.npy", vector.numpy().astype(">f8"))
    save_file({"a": vector.bfloat16()}, tmp_path / "one.safetensors")
    save_file({"a": -vector, "b": vector}, tmp_path / "two.safetensors")
    for name in ("v.npy", "one.safetensors", "two.safetensors:b"):
        assert torch.equal(Edit("MLP0", to=str(tmp_path / name)).to, vector)
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "renamed.npy").write_bytes(pickle.dumps(vector))
    (tmp_path / "empty.safetensors").touch()
    refused = {"v.pt": "pickles", "two.safetensors": "holds a, b", "missing.npy": "No such file"}
    refused |= dict.fromkeys(("objects.npy", "renamed.npy", "empty.safetensors"), "cannot be read")
    for name, cause in refused.items():
        with pytest.raises(InputError, match=cause):
            Edit("MLP0", add=tmp_path / name)


def test_the_commands_make_the_same_edits(small, small_folder, tmp_path, capsys):
    np.save(tmp_path / "a vector.npy", np.ones(32))
    given = [str(small_folder("gpt2")), "--task", "induction", "-o", str(tmp_path / "out.csv")]
    flags = ["--edit", "L1H2", "@END", "to=zero", "scale=-1"]
    flags += ["--edit", "L0H0:L1H1:V", f"add={tmp_path / 'a vector.npy'}"]
    edits = [Edit("L1H2@END", to="zero", scale=-1), Edit("L0H0:L1H1:V", add=torch.ones(32))]

    assert main(["intervene", *given, *flags]) == 0

    expected = circuits.intervene(small("gpt2"), edits).frame()["metric_ablated"]
    assert list(pd.read_csv(tmp_path / "out.csv")["metric_ablated"]) == pytest.approx([*expected])
    assert "L1H2@END to zero at scale -1" in capsys.readouterr().err
    assert main(["generate", *given, "--edit", "L1H2", "by=2"]) == 2
    assert "is not an edit" in capsys.readouterr().err
