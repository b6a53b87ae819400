"""The lens and a neuron's card, against Hugging Face with hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import circuits
from circuits.charts.export import chart_bytes
from circuits.tasks.token_ids import Variable
from tests.support.direct import direct_logits, neuron
from tests.support.small_models import small_model
from tests.support.small_tasks import NAMES, PAIRED, PLAIN, UNEVEN

TASK = replace(
    UNEVEN,
    variables={"place": Variable(UNEVEN.corrupt, ((30,), (31, 32), (33,), (34,)))},
    labels={"size": (2, 1, 2, 1.5), "</script>": ("b", "a", "b", "</script>")},
)


def centred(logits):
    return logits[..., :257] - logits[..., :257].mean(-1, keepdim=True)


def of_stream(hf, ids, layer):
    """The logits of the model cut off there."""
    if layer == 3:
        return hf(torch.tensor([ids])).logits[0]
    cut = small_model(hf.config.model_type).double().requires_grad_(False)
    stack = cut.base_model
    name = "h" if hasattr(stack, "h") else "layers"
    setattr(stack, name, getattr(stack, name)[:layer])
    return cut(torch.tensor([ids]), use_cache=False).logits[0]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2"])
def test_each_kind_of_part_is_its_output_unembedded(small, twin, family):
    parts = ["embed@END", "L1H2@place", "MLP1@END", "L1N7@place", "resid2@END", "resid3@END"]
    found, hf = circuits.lens(small(family), parts, TASK), twin(family)
    table = found.frame().set_index(["part", "row"])

    for part in parts:
        node, at = part.split("@")
        for row in (0, 2):
            ids, where = TASK.clean[row], [name == at for name in NAMES[row]]
            stream = node.startswith("resid")
            logits = (
                of_stream(hf, ids, int(node[-1])) if stream else direct_logits(hf, ids, node)[1]
            )
            logits, own = centred(logits[where].mean(0)).numpy(), table.loc[part, row]
            words = {"answer": [[3], 0, [21, 24]][row], "wrong": [[3], 0, [25]][row]}
            for word, tokens in (words | {"donor": [[30], 0, [33]][row]}).items():
                assert own[f"{word}_logit"] == pytest.approx(logits[tokens].mean(), abs=3e-5)
                assert own[f"{word}_rank"] == 1 + (logits > logits[tokens].max()).sum()
            ends = np.sort(logits)[::-1][[*range(10), *range(-10, 0)]]
            np.testing.assert_allclose(found.tokens(part, row)["logit"], ends, atol=3e-5)
            assert own["lowers"][0] == found.vocabulary.piece(int(logits.argmin()))
            place = found.logits[found.parts.index(part), found.words.index("@place"), row]
            assert float(place) == pytest.approx(logits[ids[2]], abs=3e-5)


def test_a_label_is_set_against_every_answer(small, twin):
    found = circuits.lens(small("gpt2"), "MLP", TASK)
    table, outputs = found.by_label("SIZE", "mlp2"), list(found.outputs)
    own = [direct_logits(twin("gpt2"), ids, "MLP2")[1][-1, outputs] for ids in TASK.clean]

    assert found.parts == ("MLP0@END", "MLP1@END", "MLP2@END")
    assert (sorted(outputs), list(table.index)) == ([2, 3, 10, 11, 21, 24, 25], [1, 1.5, 2])
    mean = (own[0] + own[2]) / 2
    np.testing.assert_allclose(table.loc[2], mean - mean.mean(), atol=3e-5)


def test_without_answers_the_models_own_choices_stand_in_and_it_says_so(small, twin):
    found = circuits.lens(small("llama"), task=replace(PLAIN, corrupt=PAIRED.corrupt))
    last = found.frame().query("part == 'resid3@END'")

    tops = [twin("llama")(torch.tensor([x])).logits[0, -1, :257].argmax() for x in PAIRED.corrupt]
    assert last["donor_token"].tolist() == found.vocabulary.pieces([*map(int, tops)])
    assert (last["answer_rank"].tolist(), len(found.notes)) == ([1, 1, 1], 2)


def test_a_prompt_that_lacks_the_position_is_left_out(small):
    task = replace(PAIRED, positions=((("a", (2,)),), (), (("a", (1,)),)))
    found = circuits.lens(small("gpt2"), "L0N1@a", task)

    assert found.frame()["row"].tolist() == [0, 2]
    assert set(found.summary()["n"]) == {2}


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_card_has_the_neurons_values_and_its_strongest_texts(small, twin, family):
    card = circuits.lens(small(family), ["L0H0", "L1N7"], TASK).card("L1N7")
    values = [neuron(twin(family), ids, 1, 7)[0] for ids in TASK.clean]

    places = [
        x[[name == "place" for name in at]].mean() for x, at in zip(values, NAMES, strict=True)
    ]
    by_position = card.frame().set_index("position")["activation"]
    assert by_position["place"] == pytest.approx(np.mean(places), abs=1e-5)
    expected = [values[1][-1], values[3][-1], (values[0][-1] + values[2][-1]) / 2]
    np.testing.assert_allclose(card.by_label("size")["activation"], expected, atol=1e-5)
    texts = card.top_texts().sort_values("row")
    np.testing.assert_allclose(texts["activation"], [x.max() for x in values], atol=1e-5)
    written = centred(direct_logits(twin(family), TASK.clean[0], "L1N7")[1][-1]) / values[0][-1]
    assert card.writes["id"].iloc[[0, -1]].tolist() == [written.argmax(), written.argmin()]
    assert card.scores.frame().equals(circuits.score(small(family), part="L1N7").frame())


def test_every_chart_is_drawn_with_awkward_labels_as_text(small):
    found = circuits.lens(small("gpt2"), ["L1N7", "MLP1"], replace(TASK, name="</script>"))
    card = found.card("L1N7")
    charts = found.chart(), found.chart(part="MLP1"), found.chart("</script>")

    for chart in (*charts, card.chart("size"), card.chart("</script>")):
        assert b"&lt;/script&gt;" in chart_bytes(chart, "svg")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: circuits.lens(m, [], TASK), "No part was named"),
        (lambda m: circuits.lens(m, "L0H0:L1H0:K", TASK), "no output of its own"),
        (lambda m: circuits.lens(m, "logits", TASK), "resid3 gives"),
        (lambda m: circuits.lens(m, "L1N999", TASK), "run from L1N0"),
        (lambda m: circuits.lens(m, "MLP@IO", TASK), "no position 'IO'"),
        (lambda m: circuits.lens(m, "MLP1", TASK, variable="IO"), "variables are: place"),
        (lambda m: circuits.lens(m, "MLP1", TASK).by_label("year"), "labels are: size"),
        (lambda m: circuits.lens(m, "MLP", TASK).tokens(), "Name one of the parts"),
        (lambda m: circuits.lens(m, "MLP1", TASK).card(), "not a neuron"),
    ],
)
def test_a_mistake_gets_a_clear_message(small, ask, message):
    with pytest.raises(circuits.InputError, match=message):
        ask(small("gpt2"))
