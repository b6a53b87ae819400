"""The boxes of two reports, matched by what they do. Their heads' names play no part.

Two boxes can match if they are at the same position, and both hold the embedding, or attend to the
same place, or carry most the same variable. They cannot if one favours the answer and the other
opposes it. Of the possible matchings, that of the most alike boxes is chosen.
"""

from dataclasses import dataclass
from itertools import product

import networkx as nx
import pandas as pd

from circuits.core.parts import EMBED
from circuits.graph.build import Graph, Record
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, depth_of, effect_on_answer, is_input

SIDES = "first", "second"
_FIELDS = "box", "name", "members", "attends", "carries", "kl_recovered_change"


@dataclass(frozen=True)
class Match:
    """A box of either report or of both."""

    boxes: tuple[Record | None, Record | None]
    alike_in: tuple[str, ...] = ()


def match_boxes(first: Graph, second: Graph) -> list[Match]:
    """Those of the first from its input to its answer, and then the rest of the second's."""
    one, other = (Outline.of(graph).in_order() for graph in (first, second))
    possible = nx.Graph()
    for (i, a), (j, b) in product(enumerate(one), enumerate(other)):
        if reasons := _alike_in(a, b):
            apart = abs(_depth(first, a) - _depth(second, b))
            weight = len(reasons) - apart / 2 + min(_loss(a), _loss(b), 1.0) / 2
            possible.add_edge((0, i), (1, j), weight=weight, reasons=reasons)
    partners = {a[1]: b[1] for a, b in map(sorted, nx.max_weight_matching(possible))}
    matches = [
        Match((box, other[partners[i]]), possible.edges[(0, i), (1, partners[i])]["reasons"])
        if i in partners
        else Match((box, None))
        for i, box in enumerate(one)
    ]
    return matches + [Match((None, x)) for j, x in enumerate(other) if j not in partners.values()]


def shared_arrows(first: Graph, second: Graph, matches: list[Match]) -> int:
    """How many arrows join matched boxes in both, and enter some input in common."""
    partner = {a["id"]: b["id"] for a, b in (x.boxes for x in matches) if a and b} | {
        OUTPUT: OUTPUT
    }
    theirs = {(x["source"], x["target"]): x["kinds"] for x in Outline.of(second).arrows}
    return sum(
        not set(x["kinds"]).isdisjoint(
            theirs.get((partner.get(x["source"]), partner.get(x["target"])), ())
        )
        for x in Outline.of(first).arrows
    )


def match_letters(matches: list[Match]) -> list[str]:
    """A, B and so on for the matched pairs, and nothing for a box that is alone."""
    paired = [match for match in matches if match.alike_in]
    letters = {id(x): chr(ord("A") + n % 26) * (1 + n // 26) for n, x in enumerate(paired)}
    return [letters.get(id(match), "") for match in matches]


def match_table(matches: list[Match]) -> pd.DataFrame:
    rows = []
    for letter, match in zip(match_letters(matches), matches, strict=True):
        row = {"match": letter, "at": next(filter(None, match.boxes))["at"]}
        row["alike_in"] = ", ".join(match.alike_in)
        for side, box in zip(SIDES, match.boxes, strict=True):
            row |= {f"{name}_{side}": value for name, value in _described(box).items()}
        rows.append(row)
    columns = [f"{name}_{side}" for name in _FIELDS for side in SIDES]
    return pd.DataFrame(rows, columns=["match", "at", "alike_in", *columns])


def _described(box: Record | None) -> Record:
    if box is None:
        return dict.fromkeys(_FIELDS[:-1], "")
    change = box.get("removed", {}).get("kl_recovered", {}).get("mean")
    texts = " ".join(box["members"]), box.get("attends", ""), ", ".join(box.get("carries", ()))
    return dict(zip(_FIELDS, (box["id"], box["name"], *texts, change), strict=True))


def _alike_in(one: Record, other: Record) -> tuple[str, ...]:
    """What two boxes have in common. It is empty if they cannot match."""
    effects = effect_on_answer(one) * effect_on_answer(other)
    if one["at"].casefold() != other["at"].casefold() or effects < 0:
        return ()
    embedded = all(str(EMBED) in box["members"] for box in (one, other))
    if is_input(one) != is_input(other) and not embedded:
        return ()
    attends = [str(box.get("attends", "")).casefold() for box in (one, other)]
    carries = [box.get("carries", [])[:1] for box in (one, other)]
    grounds = {
        "input": embedded,
        "attention": attends[0] == attends[1] != "",
        "variable": carries[0] == carries[1] != [] and (attends[0] == attends[1] or "" in attends),
        "sort": not is_input(one) and attends == ["", ""] and [] in carries,
    }
    found = [name for name, holds in grounds.items() if holds]
    return ("position", *(x for x in found if x != "sort"), *["effect"] * effects) if found else ()


def _depth(graph: Graph, box: Record) -> float:
    return (1 + depth_of(box)) / (1 + graph.graph.get("n_layers", 100))


def _loss(box: Record) -> float:
    return abs(box.get("removed", {}).get("kl_recovered", {}).get("mean", 0.0))
