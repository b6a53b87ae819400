import numpy as np
import pytest
import torch

import circuits
from circuits.scores.channels import bandwidth, edge_channels
from tests.support.dense_heads import Dense
from tests.support.small_models import small_native


@pytest.mark.parametrize("kind", "QKV")
def test_channels_are_the_singular_vectors_of_the_dense_product(small, family, kind):
    dense = Dense(small(family))
    a, b = dense.ov(0, 1), dense.reading(2, 3, kind)
    a, b = a / np.linalg.norm(a), b / np.linalg.norm(b)
    (_, writes, written), (read, reads, _) = np.linalg.svd(a), np.linalg.svd(b)
    coupling = (writes[:, None] * (written @ read) * reads)[: dense.m, : dense.m]
    left, s, right = np.linalg.svd(a @ b)

    channels = circuits.edge_channels(small(family), f"L0H1:L2H3:{kind}")

    np.testing.assert_allclose(channels.frame()["strength"], s[: dense.m], atol=1e-6)
    np.testing.assert_allclose(channels.svd.coupling.abs(), np.abs(coupling), atol=1e-5)
    assert channels.score == pytest.approx(np.linalg.norm(a @ b), rel=1e-5)
    assert channels.bandwidth == pytest.approx((s**2).sum() ** 2 / (s**4).sum(), rel=1e-5)
    responses = dense.embed @ left[:, 0]
    effects = (dense.unembed.T if kind == "V" else dense.embed) @ right[0]
    piece, ends = channels.vocabulary.piece, channels.tokens(1)
    assert {(row.responds_to[0], row.promotes[0]) for row in ends.itertuples()} == {
        (piece(int(end(responses))), piece(int(end(effects)))) for end in (np.argmax, np.argmin)
    }
    # Projecting the writer's z leaves exactly that channel of what the reader receives.
    received = dense.output(0, 1) @ b
    kept = channels.svd.projector(1).numpy() @ received
    np.testing.assert_allclose(kept, received @ np.outer(right[1], right[1]), atol=1e-5)


def test_four_equal_channels_count_four_and_a_dead_edge_none():
    first, last = torch.eye(8).split(4)

    assert bandwidth(edge_channels(first, first, first, first).strengths) == pytest.approx(4)
    for dead in (
        edge_channels(first, first, last, last),
        edge_channels(0 * first, first, last, last),
    ):
        assert bandwidth(dead.strengths) == 0
        assert dead.projector(0).count_nonzero() == 0


@pytest.mark.parametrize("kind", "QKV")
def test_the_only_channel_of_a_planted_edge_carries_all_of_it(kind):
    bridge = small_native()
    weight = bridge.blocks[0].attn.o.original_component.weight.data  # head 0 is columns 0 to 7
    weight[:, :8] = 3 * weight[:, :1] * weight[:1, 8:16]

    table = circuits.edge_channels(bridge, f"L0H0:L1H2:{kind}", ablate=[0, 1]).ablations

    whole, first, second = table[["effect", "output_change"]].to_numpy()
    assert whole[1] > 0.01
    np.testing.assert_allclose(first, whole, atol=1e-5)
    np.testing.assert_allclose(second, 0, atol=1e-5)


def test_an_unknown_channel_is_refused(small):
    with pytest.raises(circuits.InputError, match="channel must be .* 0 to 7"):
        circuits.edge_channels(small("gpt2"), "L0H0:L1H0:K", ablate=8)
