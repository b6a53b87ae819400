import gc
import weakref

import numpy as np
import pytest
import torch

import circuits
from circuits.charts.token_views import pooled_cells
from tests.support.observed import observe
from tests.support.small_models import small_model

AWKWARD = "$a$ *b*\n<|endoftext|>🙂 $a$"


def test_patterns_and_the_search_match_the_models_own(small, family):
    viewer = circuits.attention(small(family), "one two one two")
    own = torch.cat(observe(small_model(family), viewer.text.ids).patterns)

    patterns = np.stack([viewer.pattern(head) for head in viewer.arch.heads])
    np.testing.assert_allclose(np.nan_to_num(patterns), own, atol=1e-5)
    for key in (10, 2):  # inside a sliding window, and outside
        found = viewer.search(12, key)
        assert found["head"][0] == str(viewer.arch.heads[own[:, 12, key].argmax()])
        np.testing.assert_allclose(found["attention"][::-1], own[:, 12, key].sort()[0], atol=1e-5)
    assert viewer.frame()["key"].tolist() == own.argmax(-1).flatten().tolist()


def test_awkward_tokens_appear_as_themselves_each_at_its_own_position(small):
    viewer = circuits.attention(small("gpt2"), AWKWARD)
    halves = [r"\xf0", r"\x9f", r"\x99", r"\x82"]

    assert list(viewer.text.pieces) == [
        *("<|endoftext|>", *"$a$ *b*\n", "<|endoftext|>", *halves, *" $a$")
    ]
    cells = viewer.chart("L1H1").data
    assert cells["query"].nunique() == len(viewer.text)
    assert cells.loc[cells["query"] == 8, "query_token"].iloc[0] == r"\n"


@pytest.mark.parametrize(
    "verb",
    [
        circuits.attention,
        circuits.attribute_logits,
        lambda model, text: circuits.decompose(model, "L1H0", text),
        lambda model, text: circuits.ablate_heads(model, "L1H0", text),
    ],
)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("<|endoftext|>", "is empty"),
        ("a", "only one token"),
        ([5], "only one token"),
        ("a" * 96, "97 tokens long.*at most 96"),
        ([1, 264], "token id must be .* 0 to 263"),
        (7, "string or a list of token ids"),
    ],
)
def test_unusable_text_gets_a_clear_message(small, verb, text, message):
    with pytest.raises(circuits.InputError, match=message):
        verb(small("gpt2"), text)


def test_a_long_text_is_drawn_a_window_at_a_time_and_every_position_can_be_reached():
    viewer = circuits.attention(
        small_model("llama", max_position_embeddings=512), [*range(256)] * 2
    )

    cells = viewer.chart("L0H0", corner=(448, 10)).data

    assert len(cells) == 64 * 64
    assert (cells["query"].max(), cells["key"].min()) == (511, 10)
    assert len(viewer.layer_chart(0).layer[0].data) <= 5000


def test_a_pooled_map_keeps_each_squares_largest_cell():
    values = np.where(np.tri(5), 0.1, np.nan)
    values[4, 1] = -3

    cells = pooled_cells(values, side=2)

    assert len(cells) == 3
    assert cells.loc[cells["value"].idxmin(), ["query", "key", "value"]].tolist() == [4, 1, -3]


def test_a_result_does_not_keep_the_models_weights_in_memory():
    model = circuits.load(small_model("llama"))
    weights = weakref.ref(model.attention(0).q.weight)
    viewer = circuits.attention(model, [1, 2, 3])

    del model
    gc.collect()

    assert weights() is None
    assert viewer.pattern("L0H0")[0, 0] == 1


def test_a_text_too_long_to_ablate_on_can_still_be_read(small, monkeypatch):
    model, ids = small("gpt2"), [*range(90)]
    monkeypatch.setattr("circuits.models.memory._NEVER_REFUSED", 0)
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.0006")

    with pytest.raises(circuits.InputError, match="will not fit"):
        circuits.ablate_heads(model, "L0H0", ids, ablation="zero")
    assert circuits.attention(model, ids).pattern("L0H0").shape == (90, 90)
    assert circuits.attribute_logits(model, ids).remainder < 1e-5
