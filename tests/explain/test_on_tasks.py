"""Attention, lifts, shares, writes and ablations over a task, against Hugging Face with hooks."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuits
from circuits.ablation.experiment import LeakWarning
from circuits.charts.export import chart_bytes
from circuits.tasks.task import Task
from tests.support.direct import direct_logits
from tests.support.hooked import Hooked
from tests.support.observed import observe
from tests.support.small_models import small_native
from tests.support.small_tasks import LINED_UP, NAMES, PAIRED, PLAIN, UNEVEN

KEYS = [["first token", *names[1:]] for names in NAMES]
CORRUPT_KEYS = [
    ["first token", "other", *["place"] * n, "place+1", "END"] for n in (2, 3, 0, 1)
]  # the third pair lacks the place


@pytest.fixture(params=["gpt2", "gpt_neox", "qwen3", "gemma2"])
def family(request):
    """Biases, parallel blocks, grouped queries, windows, extra norms and soft caps."""
    return request.param


def at(names, name):
    return [index for index, each in enumerate(names) if each == name]


@pytest.mark.parametrize("query", ["END", "place"])
def test_attention_is_summed_over_a_keys_tokens_and_averaged_over_a_querys(
    small, twin, family, query
):
    found = circuits.attention(small(family), UNEVEN, query=query.upper())
    table = found.frame().set_index(["run", "head", "key"])

    assert found.keys == ("first token", "place", "place+1", "END", "other")
    for run, keys in (("clean", KEYS), ("corrupt", CORRUPT_KEYS)):
        patterns = [observe(twin(family), ids).patterns[2][1] for ids in getattr(UNEVEN, run)]
        for key in found.keys:
            expected = [
                float(pattern[at(names, query)][:, at(names, key)].sum(1).mean())
                for pattern, names in zip(patterns, keys, strict=True)
                if query in names and key in names
            ]
            row = table.loc[run, "L2H1", key]
            assert (row["attention"], row["n"]) == pytest.approx(
                (np.mean(expected), len(expected)), abs=1e-5
            )
            assert min(expected) - 1e-5 <= row["low"] <= row["high"] <= max(expected) + 1e-5
            each = found.by_prompt("L2H1", key, run == "corrupt").sort_values("row")
            np.testing.assert_allclose(each["attention"], expected, atol=1e-5)


@pytest.mark.parametrize("first_token", [True, False])
def test_lifts_between_positions_match_their_definition(small, twin, family, first_token):
    found = circuits.decompose(
        small(family), "L2H3", UNEVEN, query="END", key="place", first_token=first_token
    )

    for row, ids in enumerate(UNEVEN.clean):
        text, own = circuits.decompose(small(family), "L2H3", ids), observe(twin(family), ids)
        terms = text.scale * torch.einsum("ad,bkd->abk", text.q[:, -1], text.k).double()
        counted = own.scores[2][3, -1] > -1e30
        counted[0] &= first_token
        weights = own.patterns[2][3, -1] * torch.tensor([n == "place" for n in NAMES[row]])
        expected = terms @ weights.double() / weights.sum() - terms[..., counted].mean(-1)
        torch.testing.assert_close(found.values[..., row].double(), expected, atol=1e-5, rtol=0)
    lifts, pair = found.part_lifts(), found.frame(3).iloc[0]
    np.testing.assert_allclose(lifts["key_lift"], found.matrix().sum(axis=0), atol=1e-5)
    np.testing.assert_allclose(lifts["query_lift"], found.matrix().sum(axis=1), atol=1e-5)
    assert pair["lift"] == pytest.approx(found.matrix().loc[pair.iloc[0], pair.iloc[1]], abs=1e-6)


def test_without_the_first_token_every_statistic_leaves_key_0_out(small, twin, family):
    result = circuits.decompose(small(family), "L1H2", "the cat, the cat", first_token=False)
    terms = result.scale * np.einsum("aim,bjm->abij", result.q.double(), result.k.double())
    terms = np.where(result.visible, terms, np.nan)[..., 1:, 1:]
    centred = terms - np.nanmean(terms, -1, keepdims=True)
    pattern = observe(twin(family), result.text.ids).scores[1][2][1:, 1:].softmax(-1).numpy()

    lift = np.nansum(centred * pattern, -1).mean(-1)
    np.testing.assert_allclose(result.matrix("lift"), lift, atol=1e-5)
    np.testing.assert_allclose(result.matrix("centred_std"), np.nanstd(centred, (2, 3)), atol=1e-6)
    np.testing.assert_allclose(
        result.pair("embed", "embed", True)[1:, 1:], centred[0, 0], atol=1e-9
    )
    assert result.cell(3, 2)["lead"].sum() == pytest.approx(centred[..., 2, 1].sum(), abs=1e-5)
    pooled = circuits.decompose(small(family), "L1H2", task=result.text.as_task())
    np.testing.assert_allclose(pooled.matrix(), lift, atol=1e-5)


@pytest.mark.parametrize("part", ["L1H2", "MLP2"])
def test_a_share_of_a_logit_difference_is_what_the_part_writes_to_it(small, twin, family, part):
    found, expected = circuits.attribute_logits(small(family), PAIRED), []
    for ids, (right,), (wrong,) in zip(PAIRED.clean, PAIRED.answers, PAIRED.wrong, strict=True):
        logits, written = (x[-1] for x in direct_logits(twin(family), ids, part))
        slope = 1 - (logits / 6).square() if family == "gemma2" else 1  # of its soft cap
        expected.append(float((slope * written)[right] - (slope * written)[wrong]))

    np.testing.assert_allclose(
        found.by_prompt(part).sort_values("row")["share"], expected, atol=2e-5
    )
    metrics = [row[0] for row in Hooked(twin(family), PAIRED, "zero").rows()]
    np.testing.assert_allclose(found.explained, metrics, atol=2e-5)
    assert bool(found.notes) == (family == "gemma2")
    if not found.notes:
        np.testing.assert_allclose(found.shares.sum(0), metrics, atol=2e-5)


@pytest.mark.parametrize(
    "task",
    [UNEVEN, replace(PLAIN, first_scored=2), replace(PAIRED, wrong=None, metric="log-probability")],
    ids=["long answers", "next token", "log-probability"],
)
def test_a_share_of_any_other_metric_is_its_slope_as_the_parts_logits_are_scaled(small, twin, task):
    hf, found = twin("gpt2"), circuits.attribute_logits(small("gpt2"), task)

    def metric(row, step):
        def run(ending):
            logits, written = direct_logits(hf, task.clean[row] + ending, "L2H0")
            return (logits + step * written).log_softmax(-1)

        return Hooked(hf, task, "zero").metric(row, run)

    slopes = [(metric(row, 1e-4) - metric(row, -1e-4)) / 2e-4 for row in range(len(task))]
    np.testing.assert_allclose(found.shares[found.parts.index("L2H0")], slopes, atol=2e-5)
    assert "first order" in found.notes[0]


def test_a_function_of_the_logits_is_split_as_the_metric_that_it_spells_out(small):
    def difference(logits, batch):
        rows = zip(logits[:, -1], batch.answers, batch.wrong, strict=True)
        return torch.stack([row[right[0]] - row[wrong[0]] for row, right, wrong in rows])

    own = circuits.make_task(small("opt"), PAIRED, metric=difference)

    ours, theirs = (circuits.attribute_logits(small("opt"), task).shares for task in (PAIRED, own))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_an_unembeddings_bias_has_its_share_too():
    bridge = small_native()
    bridge.unembed.bias.data = torch.linspace(-1, 1, len(bridge.unembed.bias))

    found = circuits.attribute_logits(bridge, PAIRED)

    logits = [bridge(torch.tensor([ids]))[0, -1].detach() for ids in PAIRED.clean]
    rows = zip(logits, PAIRED.answers, PAIRED.wrong, strict=True)
    np.testing.assert_allclose(found.shares.sum(0), [x[a] - x[b] for x, a, b in rows], atol=1e-5)


def test_a_bare_prompt_has_its_next_prediction_explained(small, twin, family):
    found = circuits.attribute_logits(small(family), task="the cat and the")
    ids = found.task.clean[0]
    logits, written = (x[-1] for x in direct_logits(twin(family), ids, "L2H1"))
    top = logits.softmax(-1)[:257].topk(10)

    assert found.predictions()["id"].tolist() == top.indices.tolist()
    np.testing.assert_allclose(found.predictions()["probability"], top.values, atol=1e-5)
    other = circuits.attribute_logits(small(family), ids, token=int(top.indices[3]))
    for result, token in ((found, top.indices[0]), (other, top.indices[3])):
        share = result.frame(heads_only=True).set_index("part")["share"]
        assert share["L2H1"] == pytest.approx(
            float(written[token] - written[:257].mean()), abs=2e-5
        )
        assert (len(share), result.notes) == (12, ())


def test_what_a_head_writes_is_its_output_unembedded(small, twin, family):
    found = circuits.head_writes(small(family), "L1H2", UNEVEN)
    written = torch.stack(
        [direct_logits(twin(family), x, "L1H2")[1][-1, :257] for x in UNEVEN.clean]
    )
    written -= written.mean(-1, keepdim=True)
    patterns = [observe(twin(family), ids).patterns[1][2, -1] for ids in UNEVEN.clean]

    order = written.mean(0).argsort(descending=True)
    ends = torch.cat([order[:3], order[-3:]])
    assert found.tokens(3)["id"].tolist() == ends.tolist()
    np.testing.assert_allclose(found.tokens(3)["logit"], written.mean(0)[ends], atol=2e-5)
    places = []
    for row, (ids, pattern) in enumerate(zip(UNEVEN.clean, patterns, strict=True)):
        own, token = found.frame().iloc[row], ids[1 + pattern[1:].argmax()]
        assert (own["id"], own["rank"]) == (token, 1 + (written[row] > written[row, token]).sum())
        assert own["lowers"][0] == found.vocabulary.piece(int(written[row].argmin()))
        place = at(NAMES[row], "place")
        places.append((pattern[place].sum(), written[row, ids[place[pattern[place].argmax()]]]))
    pooled = found.by_position().set_index("key").loc["place", ["attention", "logit", "n"]]
    assert pooled.tolist() == pytest.approx([*np.mean(places, 0), 4], abs=2e-5)


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
@pytest.mark.parametrize("position", [None, "place"])
def test_heads_and_sets_are_ablated_as_hooks_would(small, twin, position, ablation):
    name = "qwen3" if position else "gpt2"
    sets, oracle = (
        [["L1H3"], ["L0H1", "L1H0"]],
        Hooked(twin(name), UNEVEN, ablation, LINED_UP, NAMES),
    )
    options = {"ablation": ablation, "reference": UNEVEN if ablation == "mean" else None}

    found = circuits.ablate_heads(small(name), sets, UNEVEN, position=position, **options)

    for heads in sets:
        rows = oracle.rows([f"{head}@{position or ''}" for head in heads])
        table = found.by_prompt(heads).sort_values("row")[["metric_clean", "metric_ablated"]]
        np.testing.assert_allclose(table, [row[:2] for row in rows], atol=5e-5)
    assert found.frame()["n"].tolist() == [4, 4]


def test_each_head_in_turn_on_a_task_equals_ablate(small):
    effects = circuits.ablate_heads(small("llama"), task=PAIRED).frame().set_index("head")["effect"]

    assert len(effects) == 12 and effects.is_monotonic_increasing
    for head in ("L0H0", "L2H3"):
        alone = circuits.ablate(small("llama"), head, PAIRED).effect
        assert effects[head] == pytest.approx(alone, abs=2e-5)


def test_a_mean_of_the_text_itself_warns_and_reference_prompts_do_not(small, twin):
    model, ids = small("gpt2"), PLAIN.clean[0]
    for given in ({"text": ids}, {"task": PLAIN}, {"ablation": "mean"}):
        with pytest.warns(LeakWarning, match="leaks") as caught:
            assert circuits.ablate_heads(model, "L1H0", **given).notes
        assert caught[0].filename == __file__
    others = PLAIN.take([1, 2])

    with warnings.catch_warnings(action="error"):
        found = circuits.ablate_heads(model, "L1H0", ids, reference=others)

    (row,) = Hooked(twin("gpt2"), PLAIN.take([0]), "mean", reference=others.clean).rows(["L1H0"])
    assert found.frame()["loss"].item() == pytest.approx(-row[1], abs=2e-5)


def test_only_tokens_that_were_hurt_are_listed_as_hurt(small):
    found = circuits.ablate_heads(small("gpt2"), "L1H0", "the cat sat", ablation="zero")
    changes = found.by_token()["loss_change"]

    assert (changes < 0).any()
    assert sorted(found.most_hurt(count=99)["loss_change"]) == sorted(changes[changes > 0])


def test_a_tasks_name_in_place_of_a_text_is_a_text_and_says_so(small):
    with pytest.warns(UserWarning, match="write task='induction'") as caught:
        found = circuits.attention(small("gpt2"), "induction")

    assert (len(found.text), caught[0].filename) == (10, __file__)
    assert len(circuits.attention(small("gpt2"), ["one two", "three"]).task) == 2


def test_every_chart_is_drawn_with_awkward_names_as_text(small):
    name = "</script>\x00:a.b"
    positions = tuple(((name, spans[0][1]),) for spans in UNEVEN.positions)
    model, task = small("gpt2"), replace(UNEVEN, name=name, positions=positions)
    seen, lifts = circuits.attention(model, task), circuits.decompose(model, "L1H0", task, key=name)
    shares, writes = (
        circuits.attribute_logits(model, task),
        circuits.head_writes(model, "L1H0", task),
    )
    damage = circuits.ablate_heads(model, task=task, position=name)
    patched = circuits.patch_activations(model, task, by="V", positions=name)
    charts = [seen.chart("L0H0"), lifts.chart("key"), shares.head_chart(), writes.token_chart()]
    results = seen, lifts, shares, writes, damage, patched

    for chart in (*charts, *map(circuits.chart, results)):
        assert b"&lt;/script&gt;" in chart_bytes(chart, "svg")
    assert not any("</script>" in result._repr_html_() for result in results)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: circuits.attention(m, "a text", task=PAIRED), "Give one of them"),
        (lambda m: circuits.attention(m, UNEVEN, query="IO"), "no position 'IO'.*place"),
        (lambda m: circuits.attention(m, UNEVEN, query=7), "from 0 to 6"),
        (lambda m: circuits.attention(m, UNEVEN).search("IO"), "no key 'IO'"),
        (lambda m: circuits.attention(m, PLAIN).matrix(corrupt=True), "no corrupt prompts"),
        (lambda m: circuits.decompose(m, "L1H0", UNEVEN, query="place", key="END"), "In no prompt"),
        (lambda m: circuits.decompose(m, "L1H0", UNEVEN, key=0), "first_token=True"),
        (lambda m: circuits.attribute_logits(m, PAIRED, target="loss"), "Unknown target"),
        (
            lambda m: circuits.attribute_logits(m, replace(PAIRED, metric="kl"), target="metric"),
            "is 0",
        ),
        (lambda m: circuits.attribute_logits(m, "a text", token="ab"), "2 tokens"),
        (lambda m: circuits.ablate_heads(m, "L0H0", "a text", position="END"), "every position"),
        (lambda m: circuits.ablate_heads(m, [["L0H0"], []], PAIRED), "No head was given"),
        (lambda m: circuits.ablate_heads(m, task=PAIRED).by_prompt(), "Name one of the heads"),
        (lambda m: circuits.head_writes(m, "MLP0", PAIRED), "not a head"),
        (lambda m: circuits.attention(m, Task("long", ((1,) * 97,))), "at most 96"),
    ],
)
def test_a_mistake_gets_a_clear_message(small, ask, message):
    with pytest.raises(circuits.InputError, match=message):
        ask(small("gpt2"))
