"""A report's figure, checked by geometry on random figures, and by the text of its SVG."""

import re
from html import unescape
from itertools import combinations, pairwise
from pathlib import Path

import pytest

import circuits
from circuits.charts.export import chart_bytes
from circuits.charts.mechanism import Picture, mechanism_chart
from circuits.core.parts import Node
from circuits.graph.outline import Outline, arrow_id
from tests.support.figures import ioi_figure, random_figure

RELEASED = Path(__file__).parents[1] / "fixtures" / "release-08b3010" / "report.json"


def overlap(one, other):
    """Of two (left, bottom, right, top), across and up. It is negative where they are apart."""
    return [min(one[n + 2], other[n + 2]) - max(one[n], other[n]) for n in (0, 1)]


def segments(line):
    return [(*map(min, a, b), *map(max, a, b)) for a, b in pairwise(line.corners)]


def svg_of(graph, *opened):
    svg = chart_bytes(mechanism_chart(graph, opened), "svg").decode()
    return svg, " ".join(map(unescape, re.findall("<text[^>]*>([^<]*)<", svg)))


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_each_arrow_joins_its_two_boxes_and_keeps_clear_of_all_else(seed):
    picture = Picture(random_figure(seed, circles=seed == 4))
    areas = {shape.group["id"]: shape.area for shape in picture.placed.shapes}
    lines = picture.placed.lines
    assert (len(areas), len(lines)) == (13, 25) and picture.width <= 1240
    assert all(min(overlap(*pair)) < 0 for pair in combinations(areas.values(), 2))
    for line in lines:
        ends = [areas[line.arrow[end]] for end in ("source", "target")]
        for point, area in zip((line.corners[0], line.corners[-1]), ends, strict=True):
            assert min(overlap((*point, *point), area)) == 0
        level = [a[1] == b[1] for a, b in pairwise(line.corners)]
        assert all(a != b for a, b in pairwise(level))  # it never turns back on itself
        for segment in segments(line):
            for left, bottom, right, top in areas.values():
                margin = -0.1 if (left, bottom, right, top) in ends else 6
                grown = left - margin, bottom - margin, right + margin, top + margin
                assert min(overlap(segment, grown)) < 0
    labels = [area for line in lines for _, area in line.labels.values()]
    assert all(min(overlap(*pair)) <= 0 for pair in combinations([*labels, *areas.values()], 2))
    for one, other in combinations(lines, 2):
        assert one.corners[-1] != other.corners[-1]
        if one.arrow["source"] != other.arrow["source"]:  # they may cross, and never share a line
            shared = (overlap(a, b) for a in segments(one) for b in segments(other))
            assert not any(min(both) == 0 < max(both) for both in shared)


def test_a_box_is_above_those_that_feed_it_and_those_of_earlier_layers():
    picture = Picture(random_figure(6, count=14))
    shapes = {shape.group["id"]: shape for shape in picture.placed.shapes}
    pairs = [(arrow["source"], arrow["target"]) for arrow in picture.outline.arrows]
    depths = {
        key: [Node.parse(x).depth for x in own.group["members"]] for key, own in shapes.items()
    }
    pairs += [(a, b) for a in shapes for b in shapes if max(depths[a]) < min(depths[b])]
    assert all(shapes[low].area[3] < shapes[high].area[1] for low, high in pairs)


def test_the_main_path_follows_the_strong_arrows_into_each_input():
    main = {*map(arrow_id, Outline.of(ioi_figure()).main_path)}
    assert {"G3:logits", "G8:G3", "G4:G3", "G5:G4", "G6:G5", "G7:G5", "G9:G6"} <= main
    assert not {"G4:logits", "G9:G3", "G8:G1", "G7:G4"} & main


def test_the_picture_says_what_was_run_and_every_mark_has_its_id():
    graph = ioi_figure(title="Mine <b>", warnings=["The model cannot do it."], kl_recovered=0.55)
    svg, text = svg_of(graph, "G2")
    assert "Mine <b> Warning: The model cannot do it. These 10 boxes and 22 arrows" in text
    assert "0.91" in text and "0.55" not in text and "MLP0–4" in text and "order, S" in text
    ids = [group["id"] for group in graph.graph["groups"]]
    ids += [*map(arrow_id, graph.graph["arrows"]), "L9H9@END", "L8H11@END"]
    assert all(svg.count(f'aria-label="{name}"') == 1 for name in ids)
    text = svg_of(graph)[1]
    assert "L8H11" not in text and "+5" in text


def test_a_selection_from_a_report_with_no_arrows_has_no_number():
    graph = circuits.load_graph(RELEASED)
    graph.graph["notes"] = []
    text = svg_of(graph)[1]
    assert "never run alone" in text and "KL recovered" not in text and "Mine <b>1" in text
