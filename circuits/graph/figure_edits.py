"""Changes to a figure, each written as a short command. They run no model.

    merge G1 G2          split G3 L9H9 L9H6      move L9H9 G2       add L5H8 G5
    drop G4              drop L9H9@END           drop G4:G3:Q       add G4:G1:QK

A box is named by its id, or by its name in quotes. An arrow is `source:target`, and then any of its
inputs. A change leaves no empty box, and no arrow that stands for no edge.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from circuits.core.errors import InputError
from circuits.core.parts import INTO, KINDS, Node, Part
from circuits.graph.figure import INPUTS, OUTPUT, Arrow, Box, Figure

USAGE = (
    '"merge G1 G2", "split G3 L9H9 L9H6", "move L9H9 G2", "add L5H8 G5", "add G4:G1:Q", "drop G4", '
    '"drop L9H9@END" or "drop G4:G3"'
)


@dataclass(frozen=True)
class Editor:
    """Each change gives a new figure. `names` are the boxes' own, by id."""

    figure: Figure
    names: Mapping[str, str]
    parallel: bool = False  # as for `Figure.pairs`

    def apply(self, change: str) -> Figure:
        try:
            verb, *words = shlex.split(change) if isinstance(change, str) else ()
        except ValueError:
            verb, words = "", []
        match verb.lower(), words:
            case "merge", [first, *others] if others:
                changed = self.merge(self._box(first), [*map(self._box, others)])
            case "split", [box, *members] if members:
                changed = self.split(self._box(box), members)
            case "move", [member, box]:
                changed = self.move(member, self._box(box))
            case "add", [member, box]:
                changed = self.add_member(member, self._box(box))
            case "add", [arrow]:
                changed = self.add_arrow(self._arrow(arrow))
            case "drop", [what]:
                changed = self.drop(what)
            case _:
                raise InputError(f"{change!r} is not a change to a figure. Write one of {USAGE}.")
        return self._tidied(changed)

    def merge(self, first: Box, others: list[Box]) -> Figure:
        """The first keeps its id, and gets every arrow of the others."""
        if len({box.id for box in (first, *others)}) <= len(others):
            raise InputError("A box is named twice in a merge. Name each once, as in merge G1 G2.")
        for box in others:
            _check_same_position(box.id, box.at, first)
        members = (node for box in (first, *others) for node in box.members)
        figure = self._with(replace(first, members=tuple(dict.fromkeys(members))))
        ids = {box.id: first.id for box in others}
        arrows = (
            Arrow(ids.get(x.source, x.source), ids.get(x.target, x.target), x.kinds)
            for x in figure.arrows
        )
        return Figure(tuple(box for box in figure.boxes if box not in others), tuple(arrows))

    def split(self, box: Box, names: list[str]) -> Figure:
        """These members get a box of their own. The circuit stays the same, edge for edge."""
        moved = {self._member(name, box)[1] for name in names}
        if len(moved) == len(box.members):
            raise InputError(f"That is every member of {box.id}. Name only those to split off.")
        taken = {*self.names, *(each.id for each in self.figure.boxes)}
        key = next(f"G{n}" for n in range(1, len(taken) + 2) if f"G{n}" not in taken)
        new = Box(key, box.at, tuple(node for node in box.members if node in moved))
        figure = self._without(box, moved)
        arrows = [Arrow(key, box.id, INPUTS), Arrow(box.id, key, INPUTS)]
        arrows += [replace(x, source=key) for x in figure.arrows if x.source == box.id]
        arrows += [replace(x, target=key) for x in figure.arrows if x.target == box.id]
        return Figure((*figure.boxes, new), (*figure.arrows, *arrows))

    def move(self, name: str, target: Box) -> Figure:
        """The member loses its old box's arrows, and gets those of its new one."""
        part = Part.parse(name)
        _check_same_position(name, part.at or target.at, target)
        source, node = self._member(f"{part.what}@{target.at}")
        if source == target:
            raise InputError(f"{node} is already in {target.id}. Name another box.")
        editor = replace(self, figure=self._without(source, {node}))
        return editor._with(replace(target, members=(*target.members, node)))

    def add_member(self, name: str, target: Box) -> Figure:
        part = Part.parse(name)
        node = part.what
        if not isinstance(node, Node) or not (node.is_head or node.is_mlp or node.layer < 0):
            raise InputError(f"A box holds heads, MLPs and embed, and {name} is none of them.")
        _check_same_position(name, part.at or target.at, target)
        for box in self.figure.boxes:
            if box.at == target.at and node in box.members:
                raise InputError(
                    f"{node} is already in {box.id}. Move it, if it is to leave there."
                )
        return self._with(replace(target, members=(*target.members, node)))

    def add_arrow(self, arrow: Arrow) -> Figure:
        name = f"{arrow.source}:{arrow.target}"
        if arrow.source == arrow.target or not (kinds := self._live(self.figure, arrow)):
            raise InputError(
                f"No edge lies under {name} into {', '.join(arrow.kinds)}. An arrow leads to later "
                "layers of another box, and only K and V can read another position."
            )
        if set(kinds) <= self._kinds(arrow):
            raise InputError(f"The figure already has the arrow {name}, into those inputs.")
        return replace(self.figure, arrows=(*self.figure.arrows, arrow))

    def drop(self, what: str) -> Figure:
        """A box, a member or an arrow."""
        if self._boxes(what) or re.fullmatch(r"[Gg]\d+", what):
            return self._without(self._box(what), self._box(what).members)
        if ":" not in what:
            box, node = self._member(what)
            return self._without(box, {node})
        gone = self._arrow(what)
        if not self._kinds(gone) & set(gone.kinds):
            raise InputError(f"The figure has no arrow {what}. frame('arrows') lists those it has.")
        arrows = (
            replace(x, kinds=tuple(kind for kind in x.kinds if kind not in gone.kinds))
            if (x.source, x.target) == (gone.source, gone.target)
            else x
            for x in self.figure.arrows
        )
        return replace(self.figure, arrows=tuple(arrows))

    def _boxes(self, key: str) -> list[Box]:
        boxes = self.figure.boxes
        by_id = [box for box in boxes if box.id.casefold() == key.casefold()]
        return by_id or [box for box in boxes if self.names.get(box.id) == key]

    def _box(self, key: str) -> Box:
        if len(boxes := self._boxes(key)) > 1:
            raise InputError(f"{len(boxes)} boxes are called {key!r}. Give one's id.")
        return boxes[0] if boxes else self.figure.box(key)

    def _member(self, name: str, within: Box | None = None) -> tuple[Box, Node]:
        node, at = Part.parse(name)
        boxes = [box for box in ([within] if within else self.figure.boxes) if node in box.members]
        boxes = [box for box in boxes if at is None or at.casefold() == box.at.casefold()]
        if not boxes or not isinstance(node, Node):
            raise InputError(
                f"{name} is not in {within.id if within else 'the figure'}. Check its name."
            )
        if len(boxes) > 1:
            raise InputError(
                f"{name} is in {len(boxes)} boxes. Add its position, as in {node}@{boxes[0].at}."
            )
        return boxes[0], node

    def _arrow(self, name: str) -> Arrow:
        source, target, letters, *more = [*name.split(":"), "", ""][: max(3, name.count(":") + 1)]
        rest = letters.upper().replace(INTO.upper(), "").replace(",", "")
        if more or not target or not set(rest) <= set(KINDS):
            raise InputError(f"{name!r} is not an arrow. Write it as G4:G3, G4:G3:QK or G3:logits.")
        kinds = tuple(kind for kind in INPUTS if kind.upper() in letters.upper() or not letters)
        end = OUTPUT if target.lower() == OUTPUT else self._box(target).id
        return Arrow(self._box(source).id, end, kinds)

    def _kinds(self, arrow: Arrow) -> set[str]:
        """The inputs that the figure's own arrow between those boxes enters."""
        same = (
            x for x in self.figure.arrows if (x.source, x.target) == (arrow.source, arrow.target)
        )
        return {kind for each in same for kind in each.kinds}

    def _with(self, box: Box) -> Figure:
        boxes = tuple(box if each.id == box.id else each for each in self.figure.boxes)
        return replace(self.figure, boxes=boxes)

    def _without(self, box: Box, nodes: Collection[Node]) -> Figure:
        return self._with(replace(box, members=tuple(x for x in box.members if x not in nodes)))

    def _live(self, figure: Figure, arrow: Arrow) -> tuple[str, ...]:
        """The inputs at which some edge lies under it."""
        alone = (replace(arrow, kinds=(kind,)) for kind in arrow.kinds)
        return tuple(x.kinds[0] for x in alone if any(figure.under(x, self.parallel)))

    def _tidied(self, figure: Figure) -> Figure:
        if not (boxes := tuple(box for box in figure.boxes if box.members)):
            raise InputError("That would leave the figure with no box. Keep at least one.")
        kinds: dict[tuple[str, str], tuple[str, ...]] = {}
        for arrow in figure.arrows:
            ends = arrow.source, arrow.target
            kinds[ends] = kinds.get(ends, ()) + self._live(figure, arrow)
        arrows = (
            Arrow(*ends, tuple(kind for kind in INPUTS if kind in own))
            for ends, own in kinds.items()
            if own and ends[0] != ends[1]
        )
        return Figure(boxes, tuple(arrows))


def _check_same_position(name: str, at: str, box: Box) -> None:
    if at.casefold() != box.at.casefold():
        raise InputError(
            f"{name} is at {at}, and {box.id} at {box.at}. All of a box is at one position."
        )
