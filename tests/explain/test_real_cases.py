"""Cases on GPT-2 that once misled. docs/explain.md holds the published ones."""

from pathlib import Path

import numpy as np
import pytest

import circuits
from circuits.ablation.experiment import Experiment, LeakWarning
from circuits.core.devices import analysis_mode
from circuits.discovery.evidence import in_the_model
from tests.support.observed import observe

pytestmark = pytest.mark.real

TASKS = Path(__file__).parents[1] / "fixtures/tasks"
TOKYO = "After two weeks in Japan, we finally reached its capital, Tokyo"
MOVERS = ["L9H8", "L8H11", "L10H0"]


@pytest.fixture(scope="module")
def capitals(gpt2):
    return circuits.make_task(gpt2, TASKS / "capitals.csv")


def test_all_16_capitals_count_in_every_view(gpt2, gpt2_twin, capitals):
    seen, shares = circuits.attention(gpt2, capitals), circuits.attribute_logits(gpt2, capitals)
    tables = [
        seen.frame("L9H8"),
        shares.frame(),
        circuits.decompose(gpt2, "L9H8", capitals, query="END", key="X1").part_lifts(),
        circuits.head_writes(gpt2, "L9H8", capitals).by_position(),
        circuits.ablate_heads(gpt2, MOVERS, capitals, position="END").frame(),
        circuits.patch_activations(gpt2, capitals, edge="L9H8:logits", positions="END").frame(),
    ]

    assert [set(table["n"]) for table in tables] == [{16}] * len(tables)
    assert set(shares.frame()["part"][:3]) == set(MOVERS)
    for row, country in ((3, slice(4, 7)), (8, slice(1, 3))):  # the United Kingdom; Thailand
        own = observe(gpt2_twin, capitals.clean[row]).patterns[9][8, -1, country].sum()
        ours = seen.by_prompt("L9H8", "X1").set_index("row")["attention"][row]
        assert ours == pytest.approx(float(own), abs=1e-5)


def test_an_edge_is_patched_on_all_16_prompts_and_its_chart_says_so(gpt2):
    task = TASKS / "capitals_one_token.csv"
    found = circuits.patch_activations(gpt2, task, edge="MLP0:L9H8:V", max_prompts=16)

    table = found.frame().set_index("position")
    assert set(table["n"]) == {16} and table["effect"].idxmin() == "X1"
    assert "16 of 16 prompts" in " ".join(found.chart().title["text"])


def test_tokyo_is_hurt_unless_the_texts_own_mean_leaks_it(gpt2, gpt2_twin):
    def tokyo(**options):
        return (
            circuits.ablate_heads(gpt2, MOVERS, TOKYO, **options).by_token()["loss_change"].iloc[-1]
        )

    def zeroed(layer, z):
        z[:, {8: [11], 9: [8], 10: [0]}.get(layer, [])] = 0
        return z

    ids = gpt2.vocabulary.encode(TOKYO)
    own = np.subtract(*(float(observe(gpt2_twin, ids, *x).losses[-1]) for x in ([zeroed], [])))
    assert tokyo(ablation="zero") == pytest.approx(own, abs=1e-4) and own > 0.19
    assert tokyo(reference=circuits.make_task(gpt2, "text", n_prompts=2)) > 0.1
    with pytest.warns(LeakWarning):
        assert tokyo() < 0


def test_a_bare_prompt_is_explained_by_who_writes_the_next_token(gpt2, gpt2_twin):
    found = circuits.attribute_logits(
        gpt2, task="When Mary and John went to the store, John gave a drink to"
    )

    logits = observe(gpt2_twin, found.task.clean[0]).logits[-1]
    assert found.predictions()["token"][0] == " Mary"
    assert found.shares.sum() == pytest.approx(float(logits.max() - logits.mean()), abs=1e-3)
    assert set(found.frame(heads_only=True)["part"][:2]) == {"L9H9", "L9H6"}


def test_a_negative_name_mover_with_less_to_suppress_is_no_backup(gpt2):
    experiment = Experiment(gpt2, circuits.make_task(gpt2, "ioi-abc", n_prompts=8))
    movers = {"id": "G1", "at": "END", "members": ["L9H6", "L9H9", "L10H0"]}

    with analysis_mode():
        _, backed_up = in_the_model(experiment, [movers], movers)
    rose = {each["head"]: each["suppresses"] for each in backed_up["rose"]}

    assert rose["L10H7"] and not rose["L10H10"] and not rose["L10H2"]  # as in Wang et al. (2022)
