import io

import pandas as pd
import pytest

import circuits

pytestmark = pytest.mark.browser

AWKWARD = "$a$ *b*\n🙂 $a$"


def show(tab, view):
    tab.page.get_by_text(view, exact=True).click()
    return tab.settle()


def metrics(tab):
    values = tab.page.locator('[data-testid="stMetricValue"]')
    values.first.wait_for()  # the browser fetches this widget's code when it is first drawn
    return values.all_inner_texts()


def drawn_text(tab):
    return tab.page.locator('[data-testid="stVegaLiteChart"] text').all_text_contents()


def test_from_a_heads_role_to_the_pair_and_the_cell_that_explain_it(tab, small, small_folder):
    tab.open("roles", model=small_folder("gpt2"))
    assert "A head is labelled by" in tab.text()

    tab.click_mark("L2H1").settle()
    assert "add up to L2H1's own scores with a remainder of" in tab.text()
    tab.click_mark("pos:L1H3")
    assert "query_part=pos&key_part=L1H3" in tab.page.url

    show(tab, "One cell").click_mark("30:12")
    score = circuits.decompose(small("gpt2"), "L2H1").scores[30, 12]
    assert f"That score is {score:.2f}" in tab.text()
    assert tab.errors() == []


def test_the_viewer_shows_awkward_tokens_as_themselves_and_explains_mistakes(tab, small_folder):
    choices = {"roles_view": "One head's attention", "text_source": "typed", "text": AWKWARD}
    tab.open("roles", model=small_folder("llama"), **choices).mark("1:0").wait_for(state="attached")

    labels = drawn_text(tab)  # in the painted text, and on both axes
    assert [labels.count(token) for token in ("$", "*", r"\n", r"\xf0")] == [12, 6, 3, 3]

    assert "only one token" in tab.write("Your text", "a").errors()[0]


def test_a_head_has_its_weight_circuits_or_the_reason_why_not(tab, small, small_folder):
    tab.open("head", model=small_folder("llama"), head="L2H0", head_view="OV circuit")
    assert f"{circuits.weight_circuit(small('llama'), 'L2H0').copying:.3f}" in metrics(tab)

    assert "no position embedding" in show(tab, "Positional QK").errors()[0]


def test_an_edge_opens_into_channels_and_one_is_ablated(tab, small, small_folder):
    expected = circuits.edge_channels(small("gpt2"), "L0H1:L2H3:K", ablate=0)
    tab.open("edge", model=small_folder("gpt2"), edge="L0H1:L2H3:K")
    assert f"{expected.bandwidth:.1f} of 8" in metrics(tab)

    show(tab, "Ablate a channel").press("Ablate the channel")

    table = pd.read_csv(io.BytesIO(tab.download("Download CSV")))
    assert table["effect"].tolist() == pytest.approx(
        expected.ablations["effect"].tolist(), abs=1e-5
    )


def test_each_head_is_ablated_and_a_click_paints_its_tokens(tab, small, small_folder):
    tab.open("output", model=small_folder("gemma2"))
    assert "before the soft cap of 6" in tab.text()

    show(tab, "Ablate each head").click_mark("L1H2")

    expected = circuits.ablate_heads(small("gemma2"), "L1H2")
    assert f"{expected.loss:.3f} → {expected.frame()['loss'][0]:.3f}" in metrics(tab)


def test_a_click_on_a_mean_reaches_its_prompts_and_survives_a_reload(tab, small, small_folder):
    expected = circuits.attention(small("gpt2"), task="induction")
    tab.open("roles", model=small_folder("gpt2"), roles_view="Attention on the task")

    tab.click_mark("L1H2:1").click_mark("corrupt:1").reload()

    table = pd.read_csv(io.BytesIO(tab.download("Download CSV")))
    behind = expected.by_prompt("L1H2", expected.keys[1], corrupt=True)
    assert table["attention"].tolist() == pytest.approx(behind["attention"].tolist(), abs=1e-6)


def test_from_a_heads_share_of_the_metric_to_what_it_writes(tab, small_folder):
    tab.open("output", model=small_folder("gpt2"), text_source="task").click_mark("L2H3")
    assert "The prompts behind the mean of L2H3" in tab.text()

    tab.press("See what it writes").page.get_by_text("What L2H3 writes at END").first.wait_for()
    assert "attention sink, is left out" in show(tab, "Why it attends").text()


def test_bars_are_ranked_again_when_their_data_changes(tab, small, small_folder):
    def listed():
        chart = tab.page.locator('[data-testid="stVegaLiteChart"]').first
        labels = chart.locator(".role-axis-label").last.locator("text")
        return [
            label.text_content()
            for label in sorted(labels.all(), key=lambda x: x.bounding_box()["y"])
        ]

    tab.open("head", model=small_folder("gpt2"), head="L2H0")
    for head in ("L2H1", "L2H3"):
        lifts = circuits.decompose(small("gpt2"), head, first_token=False).part_lifts()[
            "query_lift"
        ]
        ranked = lifts[lifts.abs().nlargest(8).index].sort_values(ascending=False)
        tab.fill("Head", head)
        assert listed() == list(ranked.index)
