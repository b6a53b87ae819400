"""A colour that stands for more than its legend says is owned up to."""

import pandas as pd
import pytest

from circuits.charts.scores import heatmaps


@pytest.mark.parametrize(
    ("outliers", "baseline", "title"),
    [
        ([], 0.5, ["Score"]),
        ([0.9], 0.5, ["Score", "(highest: 0.9)"]),
        ([0.1], 0.5, ["Score", "(lowest: 0.1)"]),
        ([0.9, 0.1], 0.5, ["Score", "(highest: 0.9)", "(lowest: 0.1)"]),
        ([7.0], 0.0, ["Score", "(highest: 7)"]),
    ],
)
def test_the_legend_names_an_extreme_beyond_its_scale(outliers, baseline, title):
    scores = [0.375, 0.625] * 200 + outliers
    table = pd.DataFrame({"id": "0:1", "writer": 0, "reader": 1, "kind": "K", "score": scores})

    colour = heatmaps(table, baseline, "layer").to_dict()["spec"]["encoding"]["color"]

    assert colour["title"] == title and colour["scale"]["domain"][-1] == 0.625
