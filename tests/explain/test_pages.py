"""Every view of the explaining pages, without a browser, on models that lack what GPT-2 has."""

import pytest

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


@pytest.mark.parametrize("page", ["roles", "head", "edge", "output"])
def test_views_work_on_a_rotary_model_without_a_tokenizer(no_tokenizer, page):
    found = refusals(page, model=no_tokenizer, edge="L0H0:L2H0:Q", head="L2H1", distance="3")

    assert list(found) == (["Positional QK"] if page == "head" else [])
