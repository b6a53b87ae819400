"""The nodes of a full graph: heads, and `embed`, `MLP3` and `logits`."""

import re

from circuits.core.heads import Head

EMBED = "embed"
LOGITS = "logits"
INTO = "in"  # the key of an edge into an MLP or the logits

_MLP = re.compile("MLP([0-9]{1,6})")


def mlp_name(layer: int) -> str:
    return f"MLP{layer}"


def is_head(name: str) -> bool:
    return name not in (EMBED, LOGITS) and not _MLP.fullmatch(name)


def node_fields(name: str) -> dict[str, int]:
    """The `layer` and `head` that a node has, as a graph stores them."""
    if is_head(name):
        return Head.parse(name)._asdict()
    mlp = _MLP.fullmatch(name)
    return {"layer": int(mlp[1])} if mlp else {}


def node_order(name: str) -> tuple[float, int]:
    """(depth, head): sorts nodes as the model computes them. An MLP is half a layer on."""
    if name in (EMBED, LOGITS):
        return (-1.0 if name == EMBED else float("inf")), 0
    fields = node_fields(name)
    return fields["layer"] + (0.0 if "head" in fields else 0.5), fields.get("head", 0)
