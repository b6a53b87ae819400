"""Scores between heads and neurons, against dense float64 matrices."""

import numpy as np
import pytest

import circuits
from circuits.core.parts import Edge
from tests.support.dense_heads import Dense
from tests.support.small_tasks import PAIRED


@pytest.mark.parametrize("part", ["L1H2", "L1N5"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2", "olmo2"])
def test_scores_match_their_definition_and_list_each_edge_once(small, family, part):
    model = small(family)
    table, dense = circuits.score(model, part=part).frame(None), Dense(model)

    for row in table.iloc[:: 1 + len(table) // 40].itertuples():
        writer, reader, kind = Edge.parse(row.edge)
        a = dense.ov(*writer[::2]) if writer.is_head else dense.neuron(*writer[::2])[1]
        b = dense.reading(*reader[::2], kind) if reader.is_head else dense.neuron(*reader[::2])[0]
        expected = np.linalg.norm(a @ b) / np.linalg.norm(a) / np.linalg.norm(b)
        assert row.score == pytest.approx(expected, rel=1e-4)
    others, readers = model.n_neurons(0) if part == "L1H2" else 4, 2 - model.arch.parallel
    assert table["edge"].nunique() == len(table) == others * (3 + readers)
    assert table["baseline"].tolist() == pytest.approx([32**-0.5] * len(table), rel=0.06)


def test_the_leading_edges_are_listed_and_can_be_verified(small):
    scores = circuits.score(small("llama"), part="L1H2")
    table = scores.frame(1)

    assert sorted(table["kind"]) == ["K", "Q", "V", "in"]
    assert set(table["edge"]) < set(circuits.chart(scores).data["edge"])
    for edge in table["edge"]:
        assert circuits.verify(small("llama"), edge, PAIRED).output_change > 0


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"part": "MLP1"}, "neither a head nor a neuron"),
        ("gpt2", {"part": "L1H1", "measure": "tight"}, "frobenius alone"),
        ("mixtral", {"part": "L1H1"}, "mixture of experts"),
    ],
)
def test_a_mistake_gets_a_clear_message(small, family, options, message):
    with pytest.raises(circuits.InputError, match=message):
        circuits.score(small(family), **options)
