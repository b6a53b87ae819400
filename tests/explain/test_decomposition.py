import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import circuits
from circuits.engine.weights import soft_cap
from circuits.explain import lifts
from circuits.explain.edge_share import edge_share
from circuits.tasks.task import Task
from tests.support.observed import observe, output_projections
from tests.support.small_models import small_model, small_native

TEXT = "the cat and the cat sat"  # longer than the sliding windows
PROSE = "When Mary and John went to the store, Mary and John bought milk. Hello, world! Pad Pad Pad"


def relative_miss(result, scores):
    total, own = soft_cap(result.total(), result.cap)[result.visible], scores[result.visible]
    return (total - own).abs().max() / own.abs().max()


def all_terms(result):
    return result.scale * np.einsum("aim,bjm->abij", result.q.double(), result.k.double())


@pytest.mark.parametrize("head", [(0, 1), (1, 2), (2, 3)])
def test_terms_add_up_to_the_models_own_scores(small, family, head):
    result = circuits.decompose(small(family), "L{}H{}".format(*head), TEXT)
    own = observe(small_model(family), result.text.ids)

    assert relative_miss(result, own.scores[head[0]][head[1]]) < 1e-5
    assert result.remainder < 1e-5
    assert torch.equal(result.visible, own.scores[head[0]][head[1]] > -1e30)


def test_each_heads_part_is_that_heads_own_output_as_the_key_reads_it(small):
    model = small_model("gpt2")
    result = circuits.decompose(small("gpt2"), "L2H1", TEXT)
    with torch.no_grad():
        resid = model(torch.tensor([result.text.ids]), output_hidden_states=True).hidden_states[2][
            0
        ]
        z = observe(model, result.text.ids).z[1][:, 3]
        output = z @ output_projections(model)[1].weight[24:32]
        block = model.transformer.h[2]
        scale = (resid.var(-1, correction=0, keepdim=True) + block.ln_1.eps).sqrt()
        normed = (output - output.mean(-1, keepdim=True)) / scale * block.ln_1.weight
        expected = normed @ block.attn.c_attn.weight[:, 40:48]

    torch.testing.assert_close(result.k[result.parts.index("L1H3")], expected)
    np.testing.assert_allclose(result.norms("key").loc["L1H3"], expected.norm(dim=-1), rtol=1e-4)


def test_a_silenced_head_or_mlp_has_an_empty_part_and_no_other_does(family):
    model = small_model(family)
    projection = output_projections(model)[1]
    weight = projection.weight.data.T if family == "gpt2" else projection.weight.data
    weight.unflatten(1, (4, -1))[:, 2] = 0
    for name, parameter in model.named_parameters():
        if any(
            f".0.{end}." in name
            for end in ("mlp.c_proj", "fc2", "mlp.dense_4h_to_h", "mlp.down_proj")
        ):
            parameter.data.zero_()

    norms = circuits.decompose(model, "L2H0", list(range(12))).norms("query").max(axis=1)

    assert list(norms.index[norms == 0]) == ["MLP0", "L1H2"]


def test_lift_and_spreads_match_their_definitions(small, family):
    result = circuits.decompose(small(family), "L1H2", TEXT)
    terms = np.where(result.visible, all_terms(result), np.nan)
    centred = terms - np.nanmean(terms, axis=-1, keepdims=True)
    pattern = observe(small_model(family), result.text.ids).patterns[1][2].numpy()

    lift = np.nansum(centred * pattern, axis=-1)[..., 1:].mean(-1)
    np.testing.assert_allclose(result.matrix("lift"), lift, atol=1e-5)
    np.testing.assert_allclose(result.matrix("std"), np.nanstd(terms, axis=(2, 3)), atol=1e-6)
    np.testing.assert_allclose(result.matrix("centred_std"), np.nanstd(centred, (2, 3)), atol=1e-6)
    row, column = result.parts.index("embed"), result.parts.index("L0H1")
    np.testing.assert_allclose(result.pair("embed", "L0H1"), terms[row, column], atol=1e-9)
    np.testing.assert_allclose(result.pair("embed", "L0H1", True), centred[row, column], atol=1e-9)
    cell = result.cell(9, 7).set_index(["query_part", "key_part"])
    assert cell.loc[("embed", "L0H1"), "lead"] == pytest.approx(
        centred[row, column, 9, 7], abs=1e-6
    )
    assert cell["score"].sum() == pytest.approx(float(result.scores[9, 7]), abs=1e-4)


@pytest.mark.parametrize("norm", [None, "LN"])
def test_a_shortformer_without_a_tokenizer_adds_up(norm):
    bridge = small_native(normalization_type=norm)
    result = circuits.decompose(bridge, "L1H3")
    _, cache = bridge.run_with_cache(torch.tensor([result.text.ids]))

    pattern = result.total().masked_fill(~result.visible, -torch.inf).softmax(-1)
    torch.testing.assert_close(pattern, cache["blocks.1.attn.hook_pattern"][0, 3])
    assert result.parts[:2] == ("embed", "pos")
    assert not any(part.startswith("MLP") for part in result.parts)


def test_a_model_lists_only_the_parts_that_it_has(small):
    assert circuits.decompose(small("llama"), "L0H0", TEXT).parts == ("embed",)
    assert circuits.decompose(small("qwen2"), "L0H0", TEXT).parts == ("embed", "bias")
    assert circuits.decompose(small("gpt2"), "L1H0", TEXT).parts == (
        *("embed", "pos", "bias", "L0H0", "L0H1", "L0H2", "L0H3", "MLP0"),
    )


@pytest.mark.parametrize(("kind", "column"), [("Q", "query_lift"), ("K", "key_lift")])
def test_an_edges_share_is_its_writers_share_of_the_lift(small, family, kind, column):
    model = small(family)
    results = [
        circuits.decompose(model, "L2H1", text, first_token=False)
        for text in (TEXT, "a shorter one")
    ]
    each = [result.part_lifts()[column] for result in results]
    task = Task("two", tuple(result.text.ids for result in results))

    share = edge_share(model, f"L0H3:L2H1:{kind}", task)

    ends = sorted(own["L0H3"] / own.sum() for own in each)
    assert share == pytest.approx((sum(each)["L0H3"] / sum(each).sum(), *ends, 2), abs=1e-5)


def test_a_v_edges_share_is_what_its_zero_ablation_takes_from_the_output():
    bridge, ids = small_native(), tuple(range(3, 20))  # with no norm, values are linear in it
    _, cache = bridge.run_with_cache(torch.tensor([ids]))
    written = cache["blocks.0.attn.hook_z"][0, :, 2] @ bridge.W_O[0, 2]
    pattern = cache["blocks.1.attn.hook_pattern"][0, 1, :, 1:]  # without the first token
    part = pattern @ written[1:] @ bridge.W_V[1, 1] @ bridge.W_O[1, 1]
    whole = pattern @ cache["blocks.1.attn.hook_v"][0, 1:, 1] @ bridge.W_O[1, 1]
    expected = (part * whole)[1:].sum() / whole[1:].square().sum()

    share = edge_share(bridge, "L0H2:L1H1:V", Task("one", (ids,)))

    assert share.value == pytest.approx(expected.item(), abs=1e-5)


def test_cells_that_the_head_cannot_see_and_unknown_parts_are_refused(small):
    result = circuits.decompose(small("mistral"), "L1H0", TEXT)
    for ask, message in [
        (lambda: result.cell(3, 4), "comes after it"),
        (lambda: result.cell(20, 2), "sliding window"),
        (lambda: result.cell(99, 2), "from 0 to 23"),
        (lambda: result.pair("embed", "L1H0"), "no part 'L1H0'"),
    ]:
        with pytest.raises(circuits.InputError, match=message):
            ask()


def test_more_parts_and_tokens_than_fit_are_refused(small, monkeypatch):
    monkeypatch.setattr(lifts, "MAX_NUMBERS", 1000)
    with pytest.raises(circuits.InputError, match="at most 9 tokens"):
        circuits.decompose(small("gpt2"), "L2H0", TEXT)


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_real_scores_and_logits_add_up(real, gpt2, name):
    model = gpt2 if "gpt2" in name else real(name)
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32, local_files_only=True
    )
    attribution = circuits.attribute_logits(model, PROSE)
    ids = attribution.text.ids
    own = observe(twin, ids)

    logits = own.logits[range(len(ids) - 1), list(ids[1:])]
    assert (attribution.shares.sum(0) - logits).abs().max() < 1e-4 * logits.abs().max()
    for layer in (0, 5, 10, model.arch.n_layers - 1):
        result = circuits.decompose(model, f"L{layer}H7", PROSE)
        assert relative_miss(result, own.scores[layer][7]) < 1e-4


@pytest.mark.real
@pytest.mark.parametrize("head", ["L5H1", "L5H5"])
def test_gpt2s_induction_heads_take_their_keys_from_l4h11(gpt2, head):
    result = circuits.decompose(gpt2, head)

    assert result.part_lifts()["key_lift"].idxmax() == "L4H11"
    assert result.frame()["key_part"][0] == "L4H11"


@pytest.mark.parametrize("source", ["text", "task"])
def test_splitting_the_stream_makes_no_array_of_its_width_for_each_head(source):
    """Each would stay on the heap, pinned by the small result that follows it."""

    class Wide(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            fresh = not (func.is_view or func._schema.is_mutable)
            self.count += fresh and isinstance(out, torch.Tensor) and out.shape[-1:] == (48,)
            return out

    counts = []
    for n_head in (2, 8):
        model = circuits.load(
            small_model("gpt2", hidden_size=48, num_attention_heads=n_head), device="cpu"
        )
        given = [1, 2, 3, 4] if source == "text" else circuits.make_task(model, n_prompts=3)
        with Wide() as wide:
            circuits.attribute_logits(model, **{source: given})
        counts.append(wide.count)

    assert counts[0] == counts[1] > 0
