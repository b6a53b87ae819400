"""Each measure has exactly the properties that the docs' table claims, and lacks the others."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits.engine.folding import fold
from circuits.engine.weights import Linear
from circuits.scores.measures import MEASURES
from circuits.tasks.task import Task
from tests.support.small_models import small_model, small_native

SEEDS = range(3)
D, M = 32, 8


@pytest.fixture(scope="module")
def model():
    return circuits.load(small_native(), device="cpu")


def claims(measure):
    manual = (Path(__file__).parents[2] / "docs/rules.md").read_text()
    cells = re.search(
        rf"^\| `{measure}` \|.*" + r"\| (yes|no) " * 4 + r"\|$", manual, re.M
    ).groups()
    return [cell == "yes" for cell in cells]


def scores(model, measure):
    text = {"text": "induction"} if MEASURES[measure].needs_text else {}
    return circuits.score(model, measure, cache=False, **text).values[:4, 4:]


def edited(model, layer, **changes):
    blocks = list(model.network.blocks)
    blocks[layer] = replace(blocks[layer], attention=replace(blocks[layer].attention, **changes))
    return replace(model, network=replace(model.network, blocks=tuple(blocks)))


def invertible(size, seed):
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.matrix_exp(noise / size**0.5 / 2)


def wired(model, seed, read_from):
    """Layer 0 writes along 8 random directions; layer 1 reads 8 of them from `read_from` on."""
    axes, gains = torch.linalg.qr(invertible(D, seed)).Q, torch.linspace(1, 0.2, M)[:, None]
    written, read = (axes[start : start + M].repeat(4, 1) for start in (0, read_from))
    far = (gains * axes[-M:]).repeat(4, 1)
    model = edited(model, 0, v=Linear(far), o=Linear(written.T))
    return edited(model, 1, q=Linear(read), k=Linear(far))


def rebased_inside(model, seed):
    for layer in (0, 1):
        old, turn = model.attention(layer), torch.block_diag(*[invertible(M, seed + layer)] * 4)
        back = turn.inverse().T
        pairs = zip("qkv", (turn, back, turn), strict=True)
        new = {x: Linear(t @ getattr(old, x).weight, t @ getattr(old, x).bias) for x, t in pairs}
        model = edited(model, layer, o=Linear(old.o.weight @ back.T, old.o.bias), **new)
    return model


def rescaled(model):
    writer, reader = model.attention(0), model.attention(1)
    model = edited(model, 0, o=Linear(3 * writer.o.weight, writer.o.bias))
    return edited(model, 1, q=Linear(reader.q.weight / 5, reader.q.bias))


def rebased_stream(model, turn):
    def reading(linear):
        return Linear(linear.weight @ turn.inverse().T, linear.bias)

    for layer in (0, 1):
        old = model.attention(layer)
        new = {name: reading(getattr(old, name)) for name in "qkv"}
        out = Linear(turn.T @ old.o.weight, old.o.bias @ turn)
        model = edited(model, layer, o=out, positions=old.positions @ turn, **new)
    network = model.network
    embedding = replace(network.embedding, tokens=network.embedding.tokens @ turn)
    unembedding = replace(network.unembedding, linear=reading(network.unembedding.linear))
    return replace(model, network=replace(network, embedding=embedding, unembedding=unembedding))


def holds(error, claimed):
    """A property holds to rounding, or its counterexample misses by far more."""
    return error < 1e-4 if claimed else error > 3e-3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("measure", MEASURES)
def test_the_four_properties(model, measure, seed):
    zero, one, inside, stream = claims(measure)
    before = scores(model, measure)

    def moved(other):
        return float((scores(other, measure) - before).abs().max())

    assert holds(scores(wired(model, seed, M), measure)[..., 0].max(), zero)
    assert holds((scores(wired(model, seed, 0), measure)[..., 0] - 1).abs().max(), one)
    assert holds(moved(rebased_inside(model, seed)), True)
    assert holds(moved(rescaled(model)), inside)
    assert holds(moved(rebased_stream(model, torch.linalg.qr(invertible(D, seed)).Q)), True)
    assert holds(moved(rebased_stream(model, invertible(D, seed))), stream)


def dense_maps(model, kind):
    writer, (near, far) = fold(model.attention(0)), fold(model.attention(2)).reading(kind)
    return (writer.v[1].T @ writer.o[1]).double().numpy(), (near[3].T @ far[3]).double().numpy()


@pytest.mark.parametrize("kind", "QKV")
def test_whitened_is_frobenius_in_the_token_basis_without_spare_rows(small, kind):
    tokens = small_model("gpt2").transformer.wte.weight.detach().double().numpy()[:257]
    values, vectors = np.linalg.eigh(np.cov((tokens - tokens.mean(1, keepdims=True)).T))
    root, inverse = (vectors[:, 1:] * values[1:] ** power for power in (0.5, -0.5))
    a, b = dense_maps(small("gpt2"), kind)
    a, b = root.T @ a @ inverse, root.T @ b @ (inverse if kind == "V" else root)

    result = circuits.score(small("gpt2"), "whitened")

    expected = np.linalg.norm(a @ b) / np.linalg.norm(a) / np.linalg.norm(b)
    assert float(result.values[1, 11, "QKV".index(kind)]) == pytest.approx(expected, abs=1e-5)
    assert result.baseline == pytest.approx(31**-0.5, rel=0.02)


@pytest.mark.parametrize("kind", "QKV")
def test_calibrated_is_its_ratio_of_traces(small, kind):
    module = small_model("gpt2").double().requires_grad_(False)
    prompts, rows = [tuple(range(7, 67)), tuple(range(200, 90, -3))], {"resid": [], "z": []}
    blocks, end = module.transformer.h, module.transformer.ln_f
    blocks[2].register_forward_pre_hook(lambda _, x: rows["resid"].append(x[0][0, 1:]))
    blocks[0].attn.c_proj.register_forward_pre_hook(
        lambda _, x: rows["z"].append(x[0][0, 1:, 8:16])
    )
    for prompt in prompts:
        module(torch.tensor([prompt]))
    resid, part = (
        torch.cat(rows["resid"]),
        torch.cat(rows["z"]) @ blocks[0].attn.c_proj.weight[8:16],
    )
    scale = (resid.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    x, own = (((y - y.mean(1, keepdim=True)) / scale).numpy() for y in (resid, part))
    logits = (module.lm_head.weight * end.weight)[:257].numpy()
    weights = {
        "Q": np.cov(x.T),
        "K": x.T @ x,
        "V": np.cov((logits - logits.mean(1, keepdims=True)).T),
    }
    b = dense_maps(small("gpt2"), kind)[1]
    read = b @ weights[kind] @ b.T

    result = circuits.score(small("gpt2"), "calibrated", text=Task("own", tuple(prompts)))

    expected = (np.trace(np.cov(own.T) @ read) / np.trace(np.cov(x.T) @ read)) ** 0.5
    assert float(result.values[1, 11, "QKV".index(kind)]) == pytest.approx(expected, abs=1e-5)
    assert result.baseline == 0
    assert result.frame()["z"].isna().all()


def test_responsive_is_on_the_scale_of_the_change_that_it_foretells(small):
    change = circuits.sweep(small("gpt2"), "text", exact=0).frame()["output_change"]
    found = circuits.score(small("gpt2"), "responsive").frame()["score"]
    assert (found / change).median() == pytest.approx(1, abs=0.3)


@pytest.mark.real
def test_text_and_the_readers_gain_each_foretell_ablations_better(real):
    names = ["frobenius", "calibrated", "responsive"]
    task = circuits.make_task(real("distilgpt2"), "text", n_prompts=4)
    table = circuits.trust(real("distilgpt2"), task, measures=names).frame()
    means = table.groupby("measure")["spearman"].mean()[names]
    assert means.is_monotonic_increasing
    assert means["responsive"] > 0.85


def test_row_order_does_not_choose_the_noise_of_responsive(small):
    rows = ["one two three", "four five six", "seven or nine"]
    one, other = (
        circuits.score(small("gpt2"), "responsive", text=text, cache=False).values
        for text in (rows, rows[::-1])
    )
    np.testing.assert_allclose(one, other, rtol=1e-5)
