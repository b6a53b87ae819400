"""Changes to a figure, judged by the edges that it then stands for."""

import random

import pytest

from circuits import InputError
from circuits.graph.figure import Figure
from circuits.graph.figure_edits import Editor
from tests.support.figures import ioi_figure


def edited(*changes):
    about = ioi_figure().graph
    figure, names = Figure.of(about), {group["id"]: group["name"] for group in about["groups"]}
    for change in changes:
        figure = Editor(figure, names).apply(change)
    return figure


def pairs(*changes):
    return {*map(str, edited(*changes).pairs())}


def test_a_split_keeps_every_edge_and_a_merge_undoes_it():
    rng, whole = random.Random(0), pairs()
    for box in edited().boxes:
        members = rng.sample(box.members, rng.randint(1, len(box.members) - 1))
        split = f"split {box.id} {' '.join(map(str, members))}"
        assert len(edited(split).boxes) == 11
        assert pairs(split) == pairs(split, f"merge {box.id} G11") == whole


def test_each_change_adds_or_takes_the_edges_that_it_names():
    whole = pairs()
    assert whole - pairs("drop G9:G7") == {
        f"{writer}:{reader}:K@S1"
        for writer, reader in [("embed", "L0H1"), ("embed", "L0H10"), ("embed", "L3H0")]
        + [("MLP0", "L3H0")]
    }
    assert {pair[-5:] for pair in whole - pairs("drop g8:G3:k")} == {":K@IO"}
    assert pairs("add G6:G4:V") - whole >= {"L4H11:L8H6:V@S1+1"} and pairs("add G6:G4") > whole
    assert pairs("drop L9H9") == {pair for pair in whole if "L9H9" not in pair}
    assert pairs("drop 'Lowers IO'") == pairs("drop L10H7@end", "drop L11H10") < whole
    assert "L10H0:L10H7:Q@END" not in pairs("move L10H0 G1") != whole
    assert "MLP0:L10H0:K@S1" in whole - pairs("move L10H0 G1")
    assert "L4H11:L7H2:K@S1+1" in pairs("add L7H2 G5") and pairs("merge G3 G2") > whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("join G1 G2", "not a change"),
        ("merge 'G1", "not a change"),
        ("merge G1 G1", "named twice"),
        ("merge G1 G5", "at one position"),
        ("drop G44", "no box 'G44'"),
        ("drop MLP0", "in 3 boxes"),
        ("drop G1:G4", "no arrow"),
        ("split G1 L10H7 L11H10", "every member"),
        ("split G1 L9H9", "not in G1"),
        ("move L5H5 G1", "not in the figure"),
        ("add L9H9 G1", "already in G3"),
        ("add G5:G3:Q", "only K and V"),
        ("add G1:G4", "later layers"),
        ("add G4:G3:Q", "already has"),
        ("add G4:G3:X", "not an arrow"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        edited(change)
