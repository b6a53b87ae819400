"""Patching against a plain Hugging Face forward pass with hooks."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits.tasks.task import Task
from tests.support import circuit_oracle
from tests.support.hooked import Hooked
from tests.support.observed import observe
from tests.support.patched import PatchedRun
from tests.support.small_tasks import LINED_UP, NAMES, PAIRED, PLAIN, UNEVEN


def at(position, new, old):
    return torch.where(torch.arange(len(old))[:, None] == position, new, old)


def restored(hf, task, row, nodes, position=None):
    """The change in the metric when these nodes write their clean outputs in the corrupt run."""
    clean, corrupt = PatchedRun(hf, task.clean[row]).outputs, PatchedRun(hf, task.corrupt[row])

    def write(node, output):
        if node not in nodes:
            return output
        return clean[node] if position is None else at(position, clean[node], corrupt.outputs[node])

    after = PatchedRun(hf, task.corrupt[row], write=write).logits
    return float(
        circuit_oracle.metric(task, row, after) - circuit_oracle.metric(task, row, corrupt.logits)
    )


def test_each_site_matches_a_patched_forward_pass(family, small, twin):
    hf = twin(family)
    heads = [[f"L{layer}H{head}" for head in range(4)] for layer in range(3)]
    cases = {
        "residual": (1, 5, ["embed", *heads[0], "MLP0"]),
        "attention": (1, 6, heads[1]),
        "mlp": (0, 5, ["MLP0"]),
    }
    for site, (layer, position, nodes) in cases.items():
        table = circuits.patch_activations(small(family), PAIRED, by=site, prompt=0).frame()
        effects = table.set_index(["layer", "position"])["effect"]
        assert effects[layer, position] == pytest.approx(
            restored(hf, PAIRED, 0, nodes, position), abs=2e-5
        )
        assert (effects[:, 2] == 0).all()  # before the pair first differs
    by_head = circuits.patch_activations(small(family), PAIRED, by="head").frame().set_index("head")
    expected = [restored(hf, PAIRED, row, ["L1H3"]) for row in range(3)]
    assert by_head.loc["L1H3", "effect"] == pytest.approx(np.mean(expected), abs=2e-5)
    assert by_head.loc["L1H3", "stderr"] == pytest.approx(
        np.std(expected, ddof=1) / 3**0.5, abs=2e-5
    )


def ablated_at(hf, task, edge, position):
    carried = circuit_oracle.ablated_outputs(hf, task)[0][edge[0]]
    runs = (
        PatchedRun(hf, task.clean[0], lambda e, x: at(position, carried, x) if e == edge else x),
        PatchedRun(hf, task.clean[0]),
    )
    after, before = (float(circuit_oracle.metric(task, 0, run.logits)) for run in runs)
    return after - before


def test_an_edges_positions_match_a_patched_forward_pass(family, small, twin):
    hf, task = twin(family), PAIRED.take([0])
    cases = {("L0H1", "L1H3", "K"): 5, ("embed", "MLP1", "in"): 5, ("MLP1", "logits", "in"): 8}
    for edge, position in cases.items():
        effects = circuits.patch_activations(small(family), task, edge=edge).frame()["effect"]
        assert effects[position] == pytest.approx(ablated_at(hf, task, edge, position), abs=2e-5)


def edges_into(reader, kinds):
    """All of a layer 2 head's edges, into these inputs."""
    heads = [f"L{layer}H{head}" for layer in range(2) for head in range(4)]
    return [f"{node}:{reader}:{k}" for node in ("embed", "MLP0", "MLP1", *heads) for k in kinds]


def effects(hf, task, remove, *lining):
    return [
        after - before for before, after, *_ in Hooked(hf, task, "resample", *lining).rows(remove)
    ]


@pytest.mark.parametrize(
    ("name", "direction"), [("gpt2", "restore"), ("qwen3", "corrupt"), ("olmo2", "restore")]
)
def test_a_heads_inputs_and_pattern_are_patched_in_both_directions(small, twin, name, direction):
    task = (
        PAIRED
        if direction == "corrupt"
        else replace(PAIRED, clean=PAIRED.corrupt, corrupt=PAIRED.clean)
    )
    for site, kinds in {"Q": "Q", "K": "K", "V": "V", "pattern": "QK"}.items():
        found = circuits.patch_activations(small(name), PAIRED, by=site, direction=direction)
        row = found.frame().set_index("head").loc["L2H1"]
        expected = effects(twin(name), task, edges_into("L2H1", kinds))
        assert (row["effect"], row["n"]) == pytest.approx((np.mean(expected), 3), abs=2e-5)


def test_a_patched_pattern_is_the_other_runs_own(small, twin):
    hf, (ids, pair) = twin("llama"), (PAIRED.clean[0], PAIRED.corrupt[0])
    pattern, values = observe(hf, pair).patterns[1][3], []
    with hf.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *x: values.append(x[2])):
        before = observe(hf, ids).logits

    def edit(layer, z):
        if layer == 1:
            z[:, 3] = pattern.double() @ values[0][0, :, 12:]  # its group is the second
        return z

    ends = [circuit_oracle.metric(PAIRED, 0, x) for x in (before, observe(hf, ids, edit).logits)]
    found = circuits.patch_activations(
        small("llama"), PAIRED.take([0]), by="pattern", direction="corrupt"
    )
    effect = found.frame().set_index("head").loc["L1H3", "effect"]
    assert effect == pytest.approx(float(ends[1] - ends[0]), abs=2e-5)


@pytest.mark.parametrize(
    ("options", "label", "parts"),
    [
        ({"by": "head", "direction": "corrupt"}, {"head": "L1H2"}, ["L1H2"]),
        ({"by": "mlp", "direction": "corrupt"}, {"layer": 0}, ["MLP0"]),
        ({"by": "K", "direction": "corrupt"}, {"head": "L2H1"}, edges_into("L2H1", "K")),
        ({"edge": "MLP0:L1H3:V"}, {}, ["MLP0:L1H3:V"]),
        ({"into": ["L2H0:K", "MLP1"]}, {"head": "L1H1"}, ["L1H1:L2H0:K", "L1H1:MLP1"]),
    ],
)
def test_uneven_pairs_and_long_answers_are_pooled_by_name(small, twin, options, label, parts):
    table = circuits.patch_activations(small("mistral"), UNEVEN, positions=True, **options).frame()

    for position in ("place", "END"):
        cell = label | {"position": position}
        (row,) = table[(table[list(cell)] == list(cell.values())).all(axis=1)].to_dict("records")
        removed = [f"{part}@{position}" for part in parts]
        expected = effects(twin("mistral"), UNEVEN, removed, LINED_UP, NAMES)
        assert (row["effect"], row["n"]) == pytest.approx((np.mean(expected), 4), abs=5e-5)


def test_an_uneven_pair_is_restored_at_its_own_tokens_of_each_name(small, twin):
    swapped = replace(UNEVEN, clean=UNEVEN.corrupt, corrupt=UNEVEN.clean)
    lined_up = [[0, 1, 3, 4, 5, 6], [0, 1, 2, 2, 2, 3, 4], [0, 1, 3, 4], range(5)]
    names = [["other"] * 2 + ["place"] * n + ["place+1", "END"] for n in (2, 3, 0, 1)]

    found = circuits.patch_activations(small("gpt2"), UNEVEN, by="mlp")

    table = found.frame().query("layer == 0").set_index("position")
    ends = [[row[0] for row in Hooked(twin("gpt2"), x, "zero").rows()] for x in (UNEVEN, swapped)]
    for position, rows in (("place", [0, 1, 3]), ("END", [0, 1, 2, 3])):
        each = np.array(effects(twin("gpt2"), swapped, [f"MLP0@{position}"], lined_up, names))[rows]
        share = each.mean() / np.subtract(*ends)[rows].mean()
        expected = [each.mean(), share, len(rows)]
        assert table.loc[position, ["effect", "share", "n"]].tolist() == pytest.approx(
            expected, abs=2e-4
        )


def test_without_pairs_an_edge_is_mean_ablated_and_patching_is_refused(small, twin):
    edge = ("L0H1", "L2H0", "V")
    with pytest.warns(UserWarning, match="only these 3 prompts, so it leaks"):
        found = circuits.patch_activations(small("llama"), PLAIN, edge=edge, prompt=0)
    expected = [ablated_at(twin("llama"), PLAIN, edge, p) for p in (0, 3)]
    assert found.frame()["effect"][[0, 3]].tolist() == pytest.approx(expected, abs=2e-5)
    with pytest.raises(circuits.InputError, match="no corrupt prompts"):
        circuits.patch_activations(small("llama"), PLAIN)


def test_restoring_the_only_changed_token_restores_everything(small):
    clean = ((1, 5, 9, 14), (1, 6, 8, 14), (1, 2, 3), (1, 7, 7, 7))
    corrupt = ((1, 3, 9, 14), (1, 4, 8, 14), (1, 4, 3), (1, 7, 8, 7))
    task = Task("t", clean, corrupt, ((2,),) * 4, metric="log-probability")
    pooled = circuits.patch_activations(small("qwen2"), task).frame().query("layer == 0")
    assert pooled["position"].tolist() == ["other", "X1", "X1+1", "END"]
    assert pooled["share"].tolist() == pytest.approx([0, 1, 0, 0], abs=1e-3)
    assert pooled["n"].tolist() == [4, 4, 2, 4]  # in two prompts, END follows the change
    found = circuits.patch_activations(small("qwen2"), task, prompt=0)
    first_layer = found.frame().query("layer == 0")["share"]
    assert found.rows == (0, 1)  # the others do not line up with these
    assert first_layer.tolist() == pytest.approx([0, 1, 0, 0], abs=1e-3)
    assert circuits.patch_activations(small("qwen2"), task, prompt=2).rows == (2,)


def test_the_toys_induction_edge_acts_in_the_first_block(toy):
    roles = circuits.head_roles(toy).frame().set_index("head")
    edge = f"{roles['previous_token'].idxmax()}:{roles['induction'].idxmax()}:K"
    task = circuits.make_task(toy, "induction")
    effects = circuits.patch_activations(toy, task, edge=edge, max_prompts=8).frame()["effect"]
    first_block = effects[2 : task.period + 1]
    assert (first_block < 0).all() and first_block.sum() < 0.9 * effects.sum()
    whole = circuits.verify(toy, edge, task=task).effect
    assert effects.sum() == pytest.approx(whole, rel=0.5)
    by_head = circuits.patch_activations(toy, task, by="head").frame().set_index("head")
    assert roles.loc[by_head["share"].idxmax(), "label"] == "induction"


@pytest.mark.parametrize("options", [{}, {"by": "head"}, {"edge": "embed:L1H0:V"}])
def test_every_view_has_a_chart_even_if_the_metric_never_moves(small, options):
    for task in (PAIRED, replace(PAIRED, wrong=PAIRED.answers)):
        found = circuits.patch_activations(small("gpt2"), task, **options)
        (rows,) = circuits.chart(found).to_dict()["datasets"].values()
        assert len(rows) == len(found.frame())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "neuron"}, "Unknown site"),
        ({"by": "mlp"}, "has no MLPs"),
        ({"by": "head", "edge": "embed:logits"}, "not both"),
        ({"edge": "MLP0:logits"}, "has no MLP0"),
        ({"by": "pattern", "positions": True}, "patched whole"),
        ({"direction": "back"}, "Unknown direction"),
        ({"positions": "IO"}, "no position 'IO'"),
        ({"into": "L1H0"}, "does not name inputs"),
        ({"into": "L0H0:Q"}, "No head comes before"),
        ({"into": "L1H0:Q", "by": "K"}, "Leave the site"),
        ({"ablation": "zero"}, "Only an edge"),
        ({"prompt": 8}, "from 0 to 7"),
    ],
)
def test_a_mistake_is_refused(toy, options, message):
    with pytest.raises(circuits.InputError, match=message):
        circuits.patch_activations(toy, **options)


def test_patching_a_file_whose_halves_differ_sees_both(toy):
    task = circuits.make_task(toy, Path(__file__).parents[1] / "fixtures/tasks/sorted_rows.csv")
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


@pytest.mark.real
def test_in_gpt2_ioi_moves_from_the_second_name_to_the_end(gpt2):
    task = circuits.make_task(gpt2, "ioi", n_prompts=2)
    table = circuits.patch_activations(gpt2, task).frame()
    share = table.pivot(index="layer", columns="position", values="share")
    name = next(i for i, token in enumerate(task.clean[0]) if token != task.corrupt[0][i])
    assert share.loc[0, name] == pytest.approx(1, abs=1e-3)
    assert share.loc[4].idxmax() == name and share.loc[10].idxmax() == task.longest - 1
