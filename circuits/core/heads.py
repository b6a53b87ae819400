"""Heads and edges, and how they are written: `L4H11` and `L4H11:L5H1:K`."""

import re
from typing import Literal, NamedTuple, cast

from circuits.core.errors import InputError

Kind = Literal["Q", "K", "V"]
KINDS: tuple[Kind, ...] = ("Q", "K", "V")

_NUMBER = "([0-9]{1,6})"
_SPELLINGS = re.compile(rf"l{_NUMBER}h{_NUMBER}|{_NUMBER}\.{_NUMBER}|a{_NUMBER}\.h{_NUMBER}", re.I)


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"

    @classmethod
    def parse(cls, name: "str | Head") -> "Head":
        """Accepts `L4H11`, `4.11` and `a4.h11`, in any letter case."""
        if isinstance(name, Head):
            return name
        # A float is refused: 1.10 and 1.1 are one number but two heads.
        match = _SPELLINGS.fullmatch(name.strip()) if isinstance(name, str) else None
        if match is None:
            raise InputError(f"{name!r} is not a head. Write its layer and number, as in 'L4H11'.")
        return cls(*(int(number) for number in match.groups() if number is not None))


class Edge(NamedTuple):
    """A writer's output entering one input of a reader in a later layer."""

    writer: Head
    reader: Head
    kind: Kind

    def __str__(self) -> str:
        return f"{self.writer}:{self.reader}:{self.kind}"

    @property
    def key(self) -> tuple[str, str, str]:
        """The edge's (source, target, key) in a graph."""
        return str(self.writer), str(self.reader), self.kind

    @classmethod
    def parse(cls, name: "str | Edge | tuple[str, str, str]") -> "Edge":
        """Accepts `L4H11:L5H1:K`, or a graph's (source, target, key)."""
        parts = list(name) if isinstance(name, tuple) else str(name).split(":")
        if len(parts) != 3 or str(parts[2]).strip().upper() not in KINDS:
            raise InputError(
                f"{name!r} is not an edge. Write the writer, the reader and Q, K or V, "
                "as in L4H11:L5H1:K."
            )
        writer, reader = Head.parse(parts[0]), Head.parse(parts[1])
        if writer.layer >= reader.layer:
            raise InputError(
                f"{reader} cannot read {writer}: a head reads only earlier layers. "
                "Name the head in the earlier layer first, as in L4H11:L5H1:K."
            )
        return cls(writer, reader, cast(Kind, str(parts[2]).strip().upper()))


def all_heads(n_layers: int, n_heads: int) -> list[Head]:
    """Every head, in the order that indexes tensors: `layer * n_heads + head`."""
    return [Head(layer, head) for layer in range(n_layers) for head in range(n_heads)]
