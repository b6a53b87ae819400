"""Every view of the explaining pages, without a browser, on models that lack what GPT-2 has."""

import pytest

import circuits
from tests.support.dashboard import Page
from tests.support.small_models import small_model


@pytest.fixture(scope="module")
def no_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    small_model("gpt_neox").save_pretrained(folder)
    return str(folder)


def refusals(page, **choices):
    """Runs each of the page's views, and returns the messages of those that do not apply."""
    shown, messages = Page(page, **choices), {}
    for view in shown.app.radio(f"choice_{page}_view").options:
        if reason := shown.set(f"choice_{page}_view", view).said("error", "info"):
            messages[view] = reason
    messages.pop("Roles", None)  # it says that these vocabularies have no word spelt in two ways
    return messages


@pytest.mark.parametrize("page", ["roles", "head", "edge", "output"])
def test_views_work_on_the_attention_only_toy_or_say_why_not(toy_cache, page):
    found = refusals(page, model="toy", edge="L0H0:L1H0:K", head="L1H0", text_source="prose")

    expected = {"head": ["Paths into it"], "edge": ["Paths between them", "Erasers"]}
    assert list(found) == expected.get(page, [])


@pytest.mark.parametrize("page", ["roles", "output"])
def test_views_work_on_a_task_with_no_pairs_and_no_answers(small_folder, page):
    choices = {"task": "text", "prompts_text": 2, "head": "L2H1"}
    assert refusals(page, model=small_folder("gpt2"), **choices) == {}


def test_a_text_is_ablated_by_the_mean_of_other_prompts(small, small_folder):
    choices = {"output_view": "Ablate a set of heads", "together": "L1H0", "text_source": "typed"}
    page = Page("output", model=small_folder("gpt2"), text="the cat sat", **choices)

    expected = circuits.ablate_heads(small("gpt2"), "L1H0", "the cat sat", reference="text")
    assert f"→ {expected.frame()['loss'].item():.3f}" in page.said("metric")
    assert "would leak" in page.said("caption")


def test_a_chosen_token_is_forgotten_with_its_text(small, small_folder):
    page = Page("output", model=small_folder("gpt2"), text_source="typed", text="the cat sat")
    top = [
        circuits.attribute_logits(small("gpt2"), task=x).top_ids[0]
        for x in ("the cat sat", "a cat sat")
    ]
    shared = next(int(token) for token in top[0][1:] if token in top[1][1:])

    assert page.app.selectbox("choice_next_token").value == top[0][0]
    page.set("choice_next_token", shared).set("own_text", "a cat sat")
    assert page.app.selectbox("choice_next_token").value == top[1][0]


@pytest.mark.parametrize("page", ["roles", "head", "edge", "output"])
def test_views_work_on_a_rotary_model_without_a_tokenizer(no_tokenizer, page):
    found = refusals(page, model=no_tokenizer, edge="L0H0:L2H0:Q", head="L2H1", distance="3")

    assert list(found) == (["Positional QK"] if page == "head" else [])
