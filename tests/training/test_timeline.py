import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import circuits
from circuits import InputError
from circuits.core.errors import NotEnoughMemoryError
from circuits.tasks.builtin.prose import CALIBRATION, TASK
from circuits.training import checkpoint_jobs
from circuits.training.checkpoint_metrics import read_metrics
from tests.support.mock_hub import mock_hub  # noqa: F401
from tests.support.small_models import byte_tokenizer, save_small_model, small_model

COLUMNS = "step,loss,in_context,previous_token,induction,k_composition,k_max,baseline"
STEPS = (9, 100, 1000)  # not in the order of their names


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for step in STEPS:
        save_small_model(folder / f"checkpoint-{step}", "gpt_neox", seed=step)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A copy that has no saved results, and may be damaged."""
    return shutil.copytree(saved, tmp_path / "my run")


@pytest.fixture
def loads(monkeypatch):
    """The names that jobs load. Each checks that every earlier model has left memory."""
    names, models = [], weakref.WeakSet()

    def load(name, **options):
        assert not models
        names.append(name)
        models.add(model := circuits.load(name, **options))
        return model

    monkeypatch.setattr(checkpoint_jobs, "load", load)
    return names


@pytest.fixture(scope="module")
def of_toy(toy_cache):
    return circuits.timeline("toy", at_most=11)


def test_the_toy_has_a_phase_change_that_its_edge_explains(of_toy):
    table, edge = of_toy.frame().set_index("step"), of_toy.edge_frame().set_index("step")
    start, end = of_toy.phase_change
    assert ",".join(of_toy.frame()) == COLUMNS
    assert table.loc[:start, "induction"].max() < 0.25 < 0.5 < table.loc[end:, "induction"].min()
    assert table["in_context"].iloc[-1] < -1 and abs(table["in_context"].iloc[0]) < 0.05
    assert table["loss"].iloc[0] == pytest.approx(np.log(128), abs=0.05)
    assert edge["verdict"].iloc[[0, -1]].tolist() == ["weak", "confirmed"]
    assert table["k_composition"].tolist() == edge["score"].tolist()


def test_each_step_is_drawn_on_one_layout(of_toy):
    def places(step):
        tables = of_toy.chart(step).to_dict()["datasets"]
        nodes = next(rows for rows in tables.values() if rows and "role" in rows[0])
        return {row["id"]: (row["x"], row["y"]) for row in nodes}

    first, *_, last = of_toy.checkpoints
    assert "phase change" in circuits.chart(of_toy).to_json()
    assert places(first) == places(last)
    writer, reader, kind = of_toy.induction_edge.key
    assert of_toy.graph(last).nodes[reader]["label"] == "induction"
    assert of_toy.graph(last).has_edge(writer, reader, kind)
    assert "label" not in of_toy.graph(first).nodes[reader]
    with pytest.raises(InputError, match="Its steps are"):
        of_toy.graph(2)


@pytest.mark.parametrize("measure", ["frobenius", "calibrated"])
def test_each_row_is_what_the_other_verbs_say_of_that_checkpoint(saved, measure):
    timeline = circuits.timeline(
        saved, measure, edge="L0H1:L2H3:V", task=["one two", "three"], ablation="zero"
    )
    assert list(timeline.checkpoints) == list(STEPS)
    row, edge = timeline.frame().iloc[1], timeline.edge_frame().iloc[1]
    model = circuits.load(timeline.checkpoints[100])
    scores = circuits.score(model, measure).frame().set_index(["writer", "reader", "kind"])
    roles = circuits.head_roles(model).frame()
    last = circuits.head_roles(timeline.checkpoints[1000]).frame().set_index("head")

    assert str(timeline.induction_edge.reader) == last["induction"].iloc[4:].idxmax()
    assert row["k_composition"] == scores.loc[timeline.induction_edge.key, "score"]
    assert row["k_max"] == scores.xs("K", level="kind")["score"].max()
    assert row["baseline"] == scores["baseline"].iloc[0]
    for name in ("previous_token", "induction"):
        assert row[name] == pytest.approx(roles[name].max())
    assert edge["score"] == scores.loc[("L0H1", "L2H3", "V"), "score"]
    alone = circuits.verify(model, "L0H1:L2H3:V", ["one two", "three"], ablation="zero")
    assert edge["effect"] == alone.effect


@pytest.mark.parametrize("context", [96, 600])
def test_loss_in_context_score_and_rank_match_a_plain_forward_pass(tmp_path, context):
    save_small_model(tmp_path / "step1", "olmo2", max_position_embeddings=context)
    timeline = circuits.timeline(tmp_path)
    model = small_model("olmo2", max_position_embeddings=context)
    ring = byte_tokenizer().encode("\n\n".join([*TASK, *CALIBRATION]))[:1200]
    length = min(context, 512) - 1
    tokens = torch.tensor([[256, *np.roll(ring, -at)[:length]] for at in range(0, 1200, 150)])
    with torch.no_grad():
        losses = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    late, early = (
        (losses[:, 499:], losses[:, 49:61]) if context > 500 else (losses[:, -9:], losses[:, :9])
    )

    row = timeline.frame().iloc[0]
    assert row["loss"] == pytest.approx(losses.mean().item(), abs=1e-4)
    assert row["in_context"] == pytest.approx((late.mean() - early.mean()).item(), abs=1e-4)
    layer = model.model.layers[1]
    written = layer.self_attn.o_proj.weight[:, :12].T * layer.post_attention_layernorm.weight
    s = np.linalg.svd((layer.self_attn.v_proj.weight[:12].T @ written).detach().double())[1]
    rank = timeline.head_frame().set_index("head").loc["L1H0", "ov_rank"]
    assert rank == pytest.approx((s**2).sum() ** 2 / (s**4).sum(), 1e-4)


def test_an_interrupted_timeline_resumes_and_holds_one_model_at_a_time(folder, loads):
    def interrupt(label, done):
        if any(name.endswith("-9") for name in loads):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        circuits.timeline(folder, progress=interrupt)
    loads.clear()
    resumed = circuits.timeline(folder)
    assert loads == [str(folder / "checkpoint-100")]

    save_small_model(folder / "checkpoint-9", "gpt_neox", seed=1)
    changed = circuits.timeline(folder).frame() != resumed.frame()
    assert changed["loss"].tolist() == [True, False, False]
    assert len(loads) == 2


def test_damaged_checkpoints_are_named_and_the_rest_go_on(folder):
    (folder / "checkpoint-1000" / "model.safetensors").write_bytes(b"cut short")
    (folder / "checkpoint-50").mkdir()
    save_small_model(folder / "checkpoint-70", "gpt_neox", num_hidden_layers=2)
    save_small_model(folder / "final", "gpt_neox")
    (folder / "logs-2").mkdir()

    with pytest.warns(UserWarning), ThreadPoolExecutor(2) as pool:
        timeline = circuits.timeline(folder, executor=pool)

    assert list(timeline.checkpoints) == [9, 100]
    expected = ["final", "Step 50.*no config.json", "Step 70.*shape", "Step 1000.*damaged"]
    for note, pattern in zip(timeline.warnings, expected, strict=True):
        assert pd.Series([note]).str.contains(pattern).all()


def test_identical_steps_are_named_and_one_changed_shard_is_told_apart(tmp_path):
    model = small_model("llama")
    for step in (1, 2, 3):
        if step == 3:
            model.model.layers[1].self_attn.k_proj.weight.data[:12] *= -3
        model.save_pretrained(tmp_path / f"step{step}", max_shard_size="40KB")
    shards = [
        [p.read_bytes() for p in sorted(tmp_path.glob(f"step{n}/*.safetensors"))] for n in (2, 3)
    ]
    assert sum(a != b for a, b in zip(*shards, strict=True)) == 1 < len(shards[0])

    with pytest.warns(UserWarning, match="Steps 1 and 2 hold identical weights"):
        timeline = circuits.timeline(tmp_path)

    assert timeline.points[1].fingerprint != timeline.points[2].fingerprint
    assert timeline.frame()["loss"].diff().ne(0).tolist()[1:] == [False, True]


def test_hub_revisions_equal_the_same_folders_and_resume_offline(saved, mock_hub):  # noqa: F811
    mock_hub.add("lab/model", saved / "checkpoint-1000")
    for step in STEPS:
        mock_hub.add("lab/model", saved / f"checkpoint-{step}", f"step{step}")

    assert circuits.timeline("lab/model", at_most=2).checkpoints == {
        9: "lab/model@step9",
        1000: "lab/model@step1000",
    }
    assert {revision for _, revision, _ in mock_hub.downloads} == {"step9", "step1000"}
    table = circuits.timeline("lab/model").frame()
    pd.testing.assert_frame_equal(table, circuits.timeline(saved).frame())

    mock_hub.online = False
    with pytest.warns(UserWarning, match="already downloaded"):
        pd.testing.assert_frame_equal(circuits.timeline("lab/model").frame(), table)


def test_one_layer_has_behaviour_but_no_scores(tmp_path):
    timeline = circuits.timeline(circuits.train(tmp_path, layers=1, width=8, steps=1))
    assert timeline.frame().isna().all().tolist() == [False] * 5 + [True] * 3
    assert timeline.phase_change is None
    assert len(timeline.chart().vconcat) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge": "L0H0:L9H0:K"}, "no head L9H0"),
        ({"measure": "best"}, "Unknown measure"),
        ({"task": "absent.csv"}, "Unknown task"),
        ({"at_most": 1}, "from 2"),
        ({"executor": "dask"}, "Executor"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_a_bad_option_is_one_error_and_not_a_warning_a_step(saved, options, message):
    with pytest.raises(InputError, match=message):
        circuits.timeline(saved, **options)


def test_what_is_no_series_is_refused(saved, tmp_path):
    with pytest.raises(InputError, match="no numbered checkpoints"):
        circuits.timeline(saved / "checkpoint-9")
    with pytest.raises(InputError, match="no folder"):
        circuits.timeline(tmp_path / "absent")
    (tmp_path / "step5").mkdir()
    with pytest.raises(InputError, match="No checkpoint .* can be read"):
        circuits.timeline(tmp_path)
    (tmp_path / "step05").mkdir()
    with pytest.raises(InputError, match="both step 5"):
        circuits.timeline(tmp_path)


@pytest.mark.parametrize("error", [TypeError, MemoryError, NotEnoughMemoryError])
@pytest.mark.parametrize("workers", [False, True])
def test_an_error_that_is_not_the_checkpoints_is_raised(tmp_path, monkeypatch, error, workers):
    def failing(model, *options):
        if model.name.endswith("step-0"):
            raise error("the cause")
        return read_metrics(model, *options)

    monkeypatch.setattr("circuits.training.checkpoint_jobs.read_metrics", failing)
    run = circuits.train(tmp_path, width=16, heads=2, steps=1, device="cpu")
    with ThreadPoolExecutor(1) as pool, pytest.raises(error, match="the cause"):
        circuits.timeline(run, executor=pool if workers else None)
