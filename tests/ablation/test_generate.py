"""`generate` and `activations`, against Hugging Face."""

from functools import partial

import pytest
import torch

import circuits
from circuits import Edit, InputError
from tests.support.edited import edited_logits
from tests.support.hooked import Hooked
from tests.support.patched import PatchedRun
from tests.support.small_models import small_model
from tests.support.small_tasks import LINED_UP, NAMES, UNEVEN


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


def test_kept_keys_and_values_give_the_text_of_whole_runs_with_edits(family, small):
    model, hf, vectors = small(family), small_model(family).double(), torch.eye(32)[:4]
    pairs = [("resid1@END", {"add": vectors, "scale": 3}), ("L0H1:L2H2:K", {"to": "resample"})]
    pairs += [("L1N3@place", {"to": "zero", "scale": -9})]
    edits, ending = [Edit(part, **how) for part, how in pairs], ()
    row = len(family) % len(UNEVEN)
    for _ in range(3):
        logits = edited_logits(hf, UNEVEN, row, pairs, NAMES, LINED_UP, ending)
        ending += (int(logits[-1].argmax()),)
    found = circuits.generate(model, UNEVEN, edits=edits, tokens=3)[row]
    assert found == model.vocabulary.decode(list(ending))


@pytest.mark.parametrize("ablation", ["resample", "mean"])
def test_a_circuit_by_position_continues_each_prompt(small, ablation):
    model, keep = small("llama"), ["embed:L1H1:Q", "embed:L1H1:V@place", "embed:MLP2@END"]
    keep += ["L1H1:logits@END", "MLP2:logits", "embed:L1H1:V@END"]
    hooked = Hooked(small_model("llama").double(), UNEVEN, ablation, LINED_UP, NAMES)
    expected = [model.vocabulary.decode(greedy(hooked, row, 3, keep=keep)) for row in (0, 1)]
    assert circuits.generate(model, UNEVEN, keep=keep, ablation=ablation, tokens=3)[:2] == expected


def test_samples_follow_the_models_probabilities_and_the_seed(small, monkeypatch):
    model, prompts = small("gpt2"), ["a cat", "a longer prompt", "a cat"]
    sample = partial(circuits.generate, model, temperature=0.7, tokens=6)
    texts = sample(prompts)
    assert texts[0] != texts[2] and texts != sample(prompts, seed=1)
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.00001")
    assert sample([prompts[1], *prompts[::2]]) == [texts[1], *texts[::2]]
    monkeypatch.undo()

    chances = (circuits.activations(model, ["a cat"], "logits@END")["logits@END"][0] / 0.2).softmax(
        -1
    )
    firsts, top = sample(["a cat"] * 1000, temperature=0.2, tokens=1), int(chances.argmax())
    same = [i for i in range(256) if model.vocabulary.decode([i]) == model.vocabulary.decode([top])]
    share = firsts.count(model.vocabulary.decode([top])) / 1000
    assert share == pytest.approx(float(chances[same].sum()), abs=0.05)
    with pytest.raises(InputError, match="temperature"):
        sample(prompts, temperature=-1)


def test_a_text_ends_at_any_of_the_models_end_tokens(small, monkeypatch):
    model = small("gpt2")
    hooked = Hooked(small_model("gpt2").double(), circuits.make_task(model, ["a cat"]), "zero")
    ids = greedy(hooked, 0, 5)
    monkeypatch.setattr(model.vocabulary, "end_tokens", frozenset({256, ids[-1]}))
    expected = model.vocabulary.decode(ids[: ids.index(ids[-1])])
    assert circuits.generate(model, "a cat", tokens=9) == expected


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
