"""`generate` and `activations`, against Hugging Face."""

import pytest
import torch

import circuits
from circuits import InputError
from tests.support.hooked import Hooked
from tests.support.patched import PatchedRun
from tests.support.small_models import small_model
from tests.support.small_tasks import LINED_UP, UNEVEN


def greedy(hooked, row, count, remove=(), keep=None):
    ending = ()
    for _ in range(count):
        ending += (int(hooked.logits(row, ending, remove, keep)[-1].argmax()),)
    return list(ending)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_text_is_continued_with_parts_removed(family, small):
    model, parts = small(family), ["L0H1", "MLP1", "L1H0:L2H2:V"]
    hooked = Hooked(small_model(family).double(), circuits.make_task(model, ["a cat"]), "zero")
    plain, cut = (circuits.generate(model, "a cat", remove=each, tokens=5) for each in ([], parts))
    assert plain == model.vocabulary.decode(greedy(hooked, 0, 5))
    assert cut == model.vocabulary.decode(greedy(hooked, 0, 5, parts)) != plain


def test_a_pair_is_followed_by_the_same_new_tokens(small):
    model = small("llama")
    hooked = Hooked(small_model("llama").double(), UNEVEN, "resample", LINED_UP)
    expected = [model.vocabulary.decode(greedy(hooked, row, 3, ["MLP0"])) for row in range(4)]
    assert circuits.generate(model, UNEVEN, remove="MLP0", tokens=3) == expected


def test_text_is_continued_with_only_a_circuit(small):
    model, keep = small("gpt2"), ["embed:MLP0", "MLP0:L1H1:V", "L1H1:logits", "MLP0:logits"]
    hooked = Hooked(small_model("gpt2").double(), circuits.make_task(model, ["a cat"]), "zero")
    expected = model.vocabulary.decode(greedy(hooked, 0, 4, keep=keep))
    assert circuits.generate(model, "a cat", keep=keep, tokens=4) == expected
    with pytest.raises(InputError, match="takes at most 96"):
        circuits.generate(model, "a cat", tokens=200)


def test_activations_are_the_models_own(family, small):
    hf = small_model(family).double()
    names = ["embed", "L1H2", "MLP2", "logits", "L2H1:pattern", "resid1", "L1H2@place"]
    found = circuits.activations(small(family), UNEVEN, names)
    for row, prompt in enumerate(UNEVEN.clean):
        run, n = PatchedRun(hf, prompt), len(prompt)
        own = hf(torch.tensor([prompt]), output_attentions=True, output_hidden_states=True)
        expected = run.outputs | {"logits": run.logits, "resid1": own.hidden_states[1][0]}
        expected["L2H1:pattern"] = own.attentions[2][0, 1]
        for name in names[:-1]:
            ours = found[name][row, :n, : expected[name].shape[-1]].double()
            torch.testing.assert_close(ours, expected[name], atol=1e-4, rtol=1e-4)
            assert found[name][row, n:].isnan().all()
        at_place = run.outputs["L1H2"][2:-2].mean(0).float()
        torch.testing.assert_close(found["L1H2@place"][row], at_place, atol=1e-4, rtol=1e-4)
    assert found.frame()[names].notna().all(axis=None) and found.chart().to_dict()


def test_activations_of_the_corrupt_and_of_an_ablated_run(small):
    model, hf = small("opt"), small_model("opt").double()
    corrupt = circuits.activations(model, UNEVEN, "logits@END", corrupt=True)["logits@END"]
    ablated = circuits.activations(model, UNEVEN, "logits@END", remove="L0H0")["logits@END"]
    hooked = Hooked(hf, UNEVEN, "resample", LINED_UP)
    for row, prompt in enumerate(UNEVEN.corrupt):
        expected = PatchedRun(hf, prompt).logits[-1], hooked.logits(row, (), ["L0H0"], None)[-1]
        found = torch.stack([corrupt[row], ablated[row]]).double()
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["L7H0", "MLP0:pattern", "resid9", "L0H0@where", "heads"])
def test_an_activation_that_does_not_exist_is_refused(small, name):
    with pytest.raises(InputError):
        circuits.activations(small("gpt2"), UNEVEN, name)
