"""The factored kernels against the dense definitions, in float64 by NumPy."""

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.stats import special_ortho_group

from circuits.engine import pairs
from circuits.engine.composition import Rule, compose, null_scores, z_scores
from circuits.engine.folding import FoldedHeads

RULES = {
    "frobenius": Rule(pairs.frobenius),
    "tight": Rule(pairs.tight),
    "spectral": Rule(pairs.spectral),
    "overlap": Rule(pairs.overlap, pairs.flatten_spectrum),
}


def definition(measure, a, b):
    if measure == "overlap":
        return np.mean(np.cos(subspace_angles(a.T, b)) ** 2)
    sa, sb, s = (np.linalg.svd(m, compute_uv=False) for m in (a, b, a @ b))
    if measure == "spectral":
        return s[0] / sa[0] / sb[0]
    bound = (
        np.linalg.norm(sa * sb) if measure == "tight" else np.linalg.norm(sa) * np.linalg.norm(sb)
    )
    return np.linalg.norm(s) / bound


def random_layers(n_layers, n_heads, d, m, seed=0):
    generator = torch.Generator().manual_seed(seed)
    spectrum = torch.logspace(0, -1, m)[:, None]
    return [
        FoldedHeads(*(spectrum * torch.randn(4, n_heads, m, d, generator=generator)))
        for _ in range(n_layers)
    ]


def dense(layers, writer, reader, kind):
    n = len(layers[0].q)
    (near, far), own = layers[reader // n].reading("QKV"[kind]), layers[writer // n]
    a = own.v[writer % n].double().T @ own.o[writer % n].double()
    return a.numpy(), (near[reader % n].double().T @ far[reader % n].double()).numpy()


@pytest.mark.parametrize("measure", RULES)
@pytest.mark.parametrize(
    ("shape", "budget"),
    [((3, 2, 40, 3), 10**9), ((5, 6, 110, 24), 10**9), ((5, 6, 21, 8), 20_000)],
    ids=["direct", "tiled", "tiled within a few layers' memory"],
)
def test_scores_match_their_definitions(measure, shape, budget):
    layers = random_layers(*shape)

    scores = compose(layers.__getitem__, len(layers), RULES[measure], budget).scores

    cells = (~scores.isnan()).nonzero().tolist()
    assert len(cells) == 3 * shape[1] ** 2 * shape[0] * (shape[0] - 1) // 2
    for cell in cells[:: 1 + len(cells) // 40]:
        assert float(scores[tuple(cell)]) == pytest.approx(
            definition(measure, *dense(layers, *cell)), abs=2e-6
        )


def test_two_identities_score_one_over_root_d():
    layer = FoldedHeads(*torch.eye(16).expand(4, 1, 16, 16))
    composition = compose(lambda _: layer, 2, RULES["frobenius"], 10**9)
    assert composition.scores[0, 1].tolist() == pytest.approx([0.25] * 3)
    assert z_scores(composition, 16)[0, 1].tolist() == [0, 0, 0]


def test_dead_edges_are_zero_in_the_tiled_form_too():
    layers = random_layers(5, 6, 64, 24)
    turn = torch.tensor(special_ortho_group.rvs(64, random_state=0)).float()
    written, read = torch.arange(64) < 32, torch.arange(64) >= 32
    layers = [
        FoldedHeads(*(x * read @ turn for x in (h.q, h.k, h.v)), h.o * written @ turn)
        for h in layers
    ]

    assert (
        compose(layers.__getitem__, 5, RULES["frobenius"], 10**9).scores.nan_to_num().max() < 1e-6
    )


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e12])
@pytest.mark.parametrize("measure", RULES)
def test_rank_one_heads_of_any_size_are_scored_rightly(measure, scale):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2, 4, 1, 8, 1, generator=generator) * torch.randn(
        2, 4, 1, 1, 32, generator=generator
    )
    layers = [FoldedHeads(*(scale * matrices)) for matrices in rows]
    written, read = rows[0, 3, 0, 0], rows[1, 0, 0, 0]
    cosine = abs(float(written @ read / written.norm() / read.norm()))

    found = compose(layers.__getitem__, 2, RULES[measure], 10**9).scores[0, 1, 0]

    assert float(found) == pytest.approx(cosine**2 if measure == "overlap" else cosine, abs=1e-5)


def test_z_is_standard_when_one_head_is_turned_at_random():
    first, second = random_layers(2, 1, 24, 6)
    turns = torch.tensor(special_ortho_group.rvs(24, size=600, random_state=0)).float()
    layers = [
        FoldedHeads(*(x.expand(600, -1, -1) for x in (first.q, first.k, first.v)), first.o @ turns),
        FoldedHeads(*(x.expand(600, -1, -1) for x in vars(second).values())),
    ]

    z = z_scores(compose(layers.__getitem__, 2, RULES["frobenius"], 10**9), 24)[:600, 600]

    assert z.mean(0).abs().max() < 0.15
    assert z.std(0).tolist() == pytest.approx([1, 1, 1], abs=0.15)


@pytest.mark.parametrize("measure", RULES)
def test_the_baseline_is_that_of_independent_random_pairs(measure):
    drawn = np.random.default_rng(0).uniform(-1, 1, (300, 4, 32, 8))
    expected = np.array([definition(measure, a @ b.T, c @ d.T) for a, b, c, d in drawn])

    null = null_scores(RULES[measure], 32, 8)

    assert len(null) == 300
    assert float(null.mean()) == pytest.approx(expected.mean(), abs=4 * expected.std() / 150**0.5)
    assert torch.equal(null, null_scores(RULES[measure], 32, 8))
