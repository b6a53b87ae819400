import numpy as np
import pytest
import torch

import circuits
from circuits.explain.roles import respelled_prompts
from tests.support.observed import observe
from tests.support.small_models import byte_tokenizer, small_model, small_native


def test_scores_and_losses_match_the_models_own_patterns(small, family):
    model, twin = small(family), small_model(family)
    runs = [observe(twin, prompt) for prompt in circuits.make_task(model).clean]
    pattern = torch.stack([torch.cat(run.patterns) for run in runs]).mean(0)
    expected = {
        "previous_token": pattern.diagonal(-1, 1, 2),
        "current_token": pattern.diagonal(0, 1, 2)[:, 1:],
        "first_token": pattern[:, 1:, 0],
        "duplicate_token": pattern.diagonal(-25, 1, 2)[:, 1:],
        "induction": pattern.diagonal(-24, 1, 2)[:, 2:],
    }

    roles = circuits.head_roles(model)

    for name, cells in expected.items():
        np.testing.assert_allclose(roles.frame()[name], cells.mean(-1), atol=1e-5)
    losses = torch.stack([run.losses for run in runs]).mean(0)
    np.testing.assert_allclose(roles.loss_frame()["loss"], losses, atol=1e-4)
    assert list(roles.loss_frame()["block"]) == ["first"] * 25 + ["repeat"] * 25


def test_respelled_induction_is_measured_on_the_same_words_spelt_otherwise(small):
    model = small("gpt2")
    prompts = respelled_prompts(model.vocabulary, circuits.make_task(model))
    for prompt in prompts:
        first, second = model.vocabulary.decode(prompt[1:26]), model.vocabulary.decode(prompt[26:])
        assert second == first.swapcase()
    patterns = torch.stack([torch.cat(observe(small_model("gpt2"), p).patterns) for p in prompts])

    scores = circuits.head_roles(model).frame()["respelled_induction"]

    np.testing.assert_allclose(
        scores, patterns.diagonal(-24, 2, 3)[..., 2:].mean((0, 2)), atol=1e-5
    )


def test_without_a_start_token_none_is_made_up():
    twin = small_model("qwen2")
    model = circuits.load(twin, tokenizer=byte_tokenizer(bos=False))
    prompts = circuits.make_task(model).clean
    patterns = torch.stack([observe(twin, prompt).patterns[0] for prompt in prompts])

    roles = circuits.head_roles(model)

    assert not roles.start_token
    expected = patterns.diagonal(-25, 2, 3).mean((0, 2))
    np.testing.assert_allclose(roles.frame()["duplicate_token"][:4], expected, atol=1e-5)


def test_a_model_without_words_has_no_respelled_score():
    table = circuits.head_roles(small_native()).frame()

    assert table["respelled_induction"].isna().all()
    assert table["induction"].between(0, 1).all()


@pytest.mark.real
def test_gpt2s_reference_heads_are_found_from_behaviour(gpt2):
    roles = circuits.head_roles(gpt2)
    table, labels = roles.frame().set_index("head"), roles.labels()
    reference = {
        "previous_token": {"L4H11": 0.99, "L3H7": 0.55, "L2H2": 0.49},
        "induction": {"L5H5": 0.92, "L6H9": 0.89, "L5H1": 0.89, "L7H10": 0.87, "L7H2": 0.79},
    }

    for score, heads in reference.items():
        assert table[score][list(heads)].to_dict() == pytest.approx(heads, abs=0.05)
        assert set(heads) < set(table[score].nlargest(len(heads) + 1).index)
        assert {labels[head] for head in heads} == {score.replace("_", "-")}
    assert table.loc["L5H5", "respelled_induction"] > 0.5
    loss = roles.loss_frame().groupby("block")["loss"].mean()
    assert loss["repeat"] < 0.2 * loss["first"]
