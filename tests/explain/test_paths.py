import numpy as np
import pytest
import torch

import circuits
from circuits.core.parts import parse_head
from tests.support.dense_heads import Dense
from tests.support.small_models import small_model, small_native


def check_against_dense(model, table):
    dense = Dense(model)
    for path in table.itertuples():
        a, b = dense.ov(*parse_head(path.writer)[::2]), dense.ov(*parse_head(path.middle)[::2])
        c = dense.reading(*parse_head(path.reader)[::2], path.kind)
        a, b, c = (matrix / np.linalg.norm(matrix) for matrix in (a, b, c))
        assert path.score == pytest.approx(np.linalg.norm(a @ b @ c), rel=1e-4)
        assert path.direct == pytest.approx(np.linalg.norm(a @ c), rel=1e-4)


def test_paths_read_from_files_match_the_dense_products(small, small_folder, family):
    table = circuits.rank_paths(small_folder(family), "L2H1").frame()

    assert len(table) == 4 * 4 * 3
    assert table["score"].is_monotonic_decreasing
    check_against_dense(small(family), table)


def test_every_path_is_listed_once_into_a_head_and_between_two():
    model = circuits.load(small_model("gpt2", num_hidden_layers=5))

    into = circuits.rank_paths(model, "L4H0").frame()
    between = circuits.rank_paths(model, "L4H0", "L1H2").frame()

    assert len(into.drop_duplicates(["writer", "middle", "kind"])) == len(into) == 6 * 16 * 3
    assert (set(between["writer"]), len(between)) == ({"L1H2"}, 8 * 3)
    check_against_dense(model, into)
    check_against_dense(model, between)


def test_crossed_polarisers_pass_half_through_a_third_at_45_degrees():
    bridge = small_native(n_layers=3)
    x, y = torch.eye(32)[:2]
    for block, direction in zip(bridge.blocks, (x, (x + y) / 2**0.5, y), strict=True):
        v, o = (part.original_component.weight.data for part in (block.attn.v, block.attn.o))
        v[:8], o[:, :8] = 0, 0
        v[0], o[:, 0] = direction, direction

    best = circuits.rank_paths(bridge, "L2H0", "L0H0").frame().iloc[0]

    assert (best["middle"], best["kind"]) == ("L1H0", "V")
    assert (best["score"], best["direct"]) == pytest.approx((0.5, 0), abs=1e-6)


@pytest.mark.parametrize("heads", [["L1H0"], ["L2H0", "L1H0"], ["L0H0", "L2H0"]])
def test_heads_with_no_layer_between_them_are_refused(small, heads):
    with pytest.raises(circuits.InputError, match="No head lies between"):
        circuits.rank_paths(small("gpt2"), *heads)
