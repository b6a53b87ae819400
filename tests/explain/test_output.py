import numpy as np
import pytest
import torch

import circuits
from circuits.explain.roles import in_context_score
from tests.support.observed import observe, output_projections
from tests.support.small_models import small_model, small_native

pytestmark = pytest.mark.filterwarnings("ignore::circuits.ablation.experiment.LeakWarning")

TEXT = "the cat and the cat sat"


def next_logits(logits, ids):
    return logits[range(len(ids) - 1), list(ids[1:])]


def test_shares_add_up_to_the_models_own_logits(small, family):
    result = circuits.attribute_logits(small(family), TEXT)
    twin = small_model(family)
    capped = observe(twin, result.text.ids).logits
    twin.config.final_logit_softcapping = None
    logits = observe(twin, result.text.ids).logits

    own = next_logits(logits, result.text.ids)
    torch.testing.assert_close(result.shares.sum(0), own, atol=1e-4, rtol=0)
    real_mean = logits[:-1, :257].mean(-1)  # the spare rows are no tokens
    torch.testing.assert_close(result.centred.sum(0), own - real_mean, atol=1e-4, rtol=0)
    shown = result.by_token()["capped_logit" if family == "gemma2" else "logit"]
    np.testing.assert_allclose(shown, next_logits(capped, result.text.ids), atol=1e-4)
    assert result.remainder < 1e-5


def test_without_norms_a_heads_share_is_its_output_unembedded():
    bridge, ids = small_native(), list(range(5, 15))
    _, cache = bridge.run_with_cache(torch.tensor([ids]))
    logits = cache["blocks.0.attn.hook_z"][0, :, 2] @ bridge.W_O[0, 2] @ bridge.W_U

    table = circuits.attribute_logits(bridge, ids).frame().query("part == 'L0H2'")

    np.testing.assert_allclose(table["logit"], next_logits(logits.detach(), ids), atol=1e-5)
    assert table["token"].tolist() == [str(token) for token in ids[1:]]


def replaced(heads, ablation, clean, corrupt=None):
    def edit(layer, z):
        for head in (index for where, index in heads if where == layer):
            if ablation == "mean":
                z[1:, head] = clean.z[layer][1:, head].mean(0)
            else:
                z[:, head] = 0 if ablation == "zero" else corrupt.z[layer][:, head]
        return z

    return edit


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen3"])
def test_a_set_of_heads_is_ablated_as_hooks_would(small, name, ablation):
    twin, task = small_model(name), circuits.make_task(small(name), n_prompts=1)
    clean, corrupt = observe(twin, task.clean[0]), observe(twin, task.corrupt[0])
    ablated = observe(twin, task.clean[0], replaced([(0, 1), (2, 3)], ablation, clean, corrupt))

    result = circuits.ablate_heads(small(name), ["2.3", "L0H1"], ablation=ablation)

    change = ablated.losses - clean.losses
    np.testing.assert_allclose(result.by_token()["loss_change"], change, atol=1e-4)
    assert result.frame()["head"].tolist() == ["L0H1+L2H3"]
    assert result.most_hurt()["position"][0] == change.argmax() + 1


def test_each_head_in_turn_equals_each_head_alone(small, family):
    each = circuits.ablate_heads(small(family), text=TEXT)

    for head in ("L0H0", "L1H2", "L2H3"):
        alone = circuits.ablate_heads(small(family), head, TEXT).by_token()["loss_ablated"]
        np.testing.assert_allclose(each.by_token(head)["loss_ablated"], alone, atol=1e-4)
    own = observe(small_model(family), each.text.ids).losses
    assert each.loss == pytest.approx(own.mean().item(), rel=1e-5)


def test_a_head_that_writes_nothing_costs_nothing():
    twin = small_model("llama")
    output_projections(twin)[1].weight.data[:, 12:24] = 0

    change = circuits.ablate_heads(twin, text=[*range(20)]).frame().set_index("head")["loss_change"]

    assert change.abs().idxmin() == "L1H1"
    assert change["L1H1"] == pytest.approx(0, abs=1e-6)


def test_the_in_context_score_of_a_loss_that_equals_its_position():
    assert in_context_score(torch.arange(1.0, 601)) == 450
    assert in_context_score(torch.arange(1.0, 21)) == 19.5 - 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"heads": []}, "No head was given"),
        ({"heads": ["L0H0", "L9H0"]}, "no head L9H0"),
        ({"text": TEXT, "ablation": "resample"}, "no corrupt pair"),
        ({"ablation": "noise"}, "Unknown ablation"),
    ],
)
def test_mistakes_get_a_clear_message(small, arguments, message):
    with pytest.raises(circuits.InputError, match=message):
        circuits.ablate_heads(small("gpt2"), **arguments)
