"""The graph page's selection: its widgets, and the graphs that they choose."""

from dataclasses import dataclass, replace
from typing import Any

import streamlit as st
import torch

from circuits.core.parts import KINDS, Edge, parse_head
from circuits.dashboard import address
from circuits.graph.build import EdgeValues, Graph, add_edges, graph_of
from circuits.graph.drawing import MAX_DRAWN
from circuits.graph.queries import latest_verification
from circuits.graph.selection import DEFAULT_EDGES, Selection, highest
from circuits.scores.table import cell_of


def pick_selection(values: EdgeValues) -> Selection:
    of_effects = values.record()["measure"] == "effect"
    rules = {"edges": "The largest"} if of_effects else {"standout": "Standing out"}
    rules["threshold"] = "Threshold"
    hint = (
        "An edge stands out when it is high both among its reader's inputs and among its writer's "
        "outputs. A plain threshold favours the few heads that compose with everything."
    )
    chosen: dict[str, Any] = {}
    with st.container(horizontal=True, vertical_alignment="bottom"):
        rule = address.choose(
            st.selectbox,
            "Select by",
            "rule",
            list(rules),
            format_func=rules.get,
            help=hint,
            width=170,
        )
        if rule == "threshold":
            chosen[rule] = _pick_threshold(
                values, "Least size of effect" if of_effects else "Least excess"
            )
        else:
            chosen[rule] = address.choose_number(
                st.slider, "Edges", "edges", DEFAULT_EDGES, 1, MAX_DRAWN
            )
        with st.popover("Narrow it"):
            chosen |= _pick_limits(len(values.strength) // values.n_heads)
    return Selection(**chosen)


def _pick_threshold(values: EdgeValues, label: str) -> float:
    sizes = values.strength.nan_to_num(0).flatten()
    top = sizes.topk(min(DEFAULT_EDGES, max(1, len(sizes) // 20))).values
    most = max(round(float(top[0]), 4), 0.0001)
    default = min(most, max(0.0, round(float(top[-1]), 4)))
    return address.choose_number(
        st.slider, label, "threshold", default, 0.0, most, step=0.0001, format="%.4f"
    )


def _pick_limits(n_layers: int) -> dict[str, Any]:
    top_k = address.choose_number(
        st.number_input, "Top k for each reader and kind (0: all)", "top_k", 0, 0, 10_000
    )
    shown = [kind for kind in KINDS if kind in (address.get("kinds") or "QKV")]
    kinds = st.pills(
        "Kinds", KINDS, selection_mode="multi", **address.bind("kinds", shown, "".join)
    )
    last = n_layers - 1
    first = address.choose_number(st.number_input, "From layer", "first", 0, 0, last)
    until = address.choose_number(st.number_input, "To layer", "last", last, first, last)
    return {
        "top_k": top_k or None,
        "kinds": kinds if 0 < len(kinds) < len(KINDS) else None,
        "layers": None if (first, until) == (0, last) else (first, until),
    }


@dataclass(frozen=True)
class Selected:
    """A selection of up to millions of edges. Only a download builds the whole of it."""

    values: EdgeValues
    selection: Selection
    kept: torch.Tensor
    missed: tuple[Edge, ...] = ()

    @classmethod
    def of(cls, values: EdgeValues, selection: Selection) -> "Selected":
        return cls(values, selection, selection.keep(values.strength, values.n_heads))

    def __len__(self) -> int:
        return int(self.kept.sum())

    def with_missed(self, notes: Graph | None) -> "Selected":
        """Adds the edges that the user has confirmed and that the selection leaves out."""
        confirmed = [
            Edge.parse(tuple(key))
            for *key, data in (notes.edges(keys=True, data=True) if notes else ())
            if (latest_verification(data) or {}).get("verdict") == "confirmed"
        ]
        missed = (edge for edge in confirmed if not self.kept[cell_of(edge, self.values.n_heads)])
        return replace(self, missed=tuple(missed))

    def strongest(self) -> Graph:
        return self._graph(
            self.kept, self.missed, MAX_DRAWN - min(len(self.missed), MAX_DRAWN // 2)
        )

    def whole(self) -> Graph:
        return self._graph(self.kept, self.missed, len(self))

    def around(self, name: str) -> Graph:
        head, touching = parse_head(name), torch.zeros_like(self.kept)
        index = head.layer * self.values.n_heads + head.head
        touching[index] = touching[:, index] = True
        missed = tuple(edge for edge in self.missed if head in edge[:2])
        return self._graph(self.kept & touching, missed, MAX_DRAWN + 1)

    def _graph(self, kept: torch.Tensor, missed: tuple[Edge, ...], most: int) -> Graph:
        n_heads, strength = self.values.n_heads, self.values.strength
        kept = highest(strength.flatten(), kept.flatten(), most).view_as(kept)
        graph = graph_of(self.values, kept, self.selection)
        records = self.values.edge_records([cell_of(edge, n_heads) for edge in missed])
        add_edges(
            graph, [(e.key, r | {"missed": True}) for e, r in zip(missed, records, strict=True)]
        )
        return graph
