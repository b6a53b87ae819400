"""How a prompt lines up with its pair, and the name of each of its tokens."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import TYPE_CHECKING

from circuits.core.errors import InputError
from circuits.tasks.token_ids import Ids

if TYPE_CHECKING:
    from circuits.tasks.task import Task

END, OTHER = "END", "other"

Stretch = tuple[range, range]
"""Where a pair differs: the clean prompt's tokens, and the corrupt one's. One may be empty."""


def stretches(clean: Ids, corrupt: Ids) -> list[Stretch]:
    """Prompts of one length are compared token by token, and others by the runs that they share."""
    if len(clean) == len(corrupt):
        runs = groupby(range(len(clean)), key=lambda at: clean[at] != corrupt[at])
        spans = [list(run) for differs, run in runs if differs]
        return [(range(span[0], span[-1] + 1),) * 2 for span in spans]
    before = shared_start(clean, corrupt)
    after = shared_start(clean[before:][::-1], corrupt[before:][::-1])
    ours, theirs = (prompt[before : len(prompt) - after] for prompt in (clean, corrupt))
    return [
        (range(before + a, before + b), range(before + c, before + d))
        for tag, a, b, c, d in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
        if tag != "equal"
    ]


def line_up(clean: Ids, corrupt: Ids) -> list[int]:
    """For each clean token, the position of the corrupt token that takes its place.

    A stretch that differs lines up from its end. A clean token left over takes the first token of
    the other's stretch, or the token before if that is empty. The last tokens always line up.
    """
    lined: list[int] = []
    shift = 0
    for ours, theirs in stretches(clean, corrupt) if len(clean) != len(corrupt) else ():
        lined += [at + shift for at in range(len(lined), ours.start)]
        shift = theirs.stop - ours.stop
        least = theirs.start if theirs else max(0, theirs.start - 1)
        lined += [max(at + shift, least) for at in ours]
    lined += [at + shift for at in range(len(lined), len(clean))]
    return [*lined[:-1], len(corrupt) - 1]


def first_difference(clean: Ids, corrupt: Ids) -> int:
    """Before this position, a run on either prompt is the same and lines up with itself."""
    shared = shared_start(clean, corrupt)
    return shared if len(clean) == len(corrupt) else min(shared, len(clean) - 1)


def token_names(task: "Task", row: int) -> list[str]:
    """A token has one name: `END`, else the first of the user's, else `NAME+1`, else `other`."""
    names = [OTHER] * len(task.clean[row])
    spans = list(_spans(task, row))
    named = [(name, tokens) for name, tokens, _ in spans]
    named += [(f"{name}+1", (after,)) for name, _, after in spans]
    for name, tokens in reversed(named):
        for at in tokens:
            if at < len(names):
                names[at] = name
    return [*names[:-1], END]


def position_names(task: "Task") -> list[str]:
    """Every name that some token has, in the order in which they first occur."""
    found = dict.fromkeys(name for row in range(len(task)) for name in token_names(task, row))
    return sorted(found, key=lambda name: name == END)


def find_position(task: "Task", name: str) -> str:
    """The task's own spelling of a position's name."""
    names = position_names(task)
    for known in names:
        if known.casefold() == str(name).strip().casefold():
            return known
    raise InputError(
        f"The task {task.name} has no position {name!r}. Its positions are: {', '.join(names)}."
    )


def _spans(task: "Task", row: int) -> Iterator[tuple[str, Ids, int]]:
    """Each name, its tokens, and the position after them."""
    if task.positions is not None:
        yield from ((name, ids, max(ids) + 1) for name, ids in task.positions[row] if ids)
    elif pairs := task.named_from or task.corrupt:
        for number, (ours, _) in enumerate(stretches(task.clean[row], pairs[row]), 1):
            yield f"X{number}", tuple(ours), ours.stop


def shared_start(one: Ids, other: Ids) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
