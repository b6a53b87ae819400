"""Runs a circuit again with some of its edges shut, computing only what that can change."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from circuits.engine.attention import Resid
from circuits.engine.fully_ablated import FullyAblatedRun
from circuits.engine.gates import CircuitPass, Route, Rows, Step, Weights
from circuits.engine.loop import Network
from circuits.engine.weights import Attention


class Rerun(CircuitPass):
    """With no gradients. `first` is a finished run on the same route, or None for that run."""

    def __init__(
        self,
        network: Network,
        route: Route,
        gates: Tensor,
        empty: FullyAblatedRun,
        first: "Rerun | None" = None,
    ) -> None:
        self._first, self._qkv = first, dict[int, list[Tensor]]()
        self._moved: list[Tensor] = []  # by position: the live writers that differ from the first's
        super().__init__(network, route, gates, empty)

    def _start(self, alpha: float) -> list[Tensor]:
        if self._first is None:
            return super()._start(alpha)
        self._moved = [each.new_zeros(each.shape[1], dtype=torch.bool) for each in self._gates]
        return [each.clone() for each in self._first.changes]

    def _compute(self, step: Step, resid: Resid, weights: Weights) -> Sequence[Tensor]:
        if self._first is None or weights is None:
            return super()._compute(step, resid, weights)
        if not (reached := [rows for rows in step.rows if self._differs(rows)]):
            return ()
        if isinstance(weights, Attention):  # other positions keep their inputs, but attend to these
            none = (step.computed[:0],) * 3
            rest = (replace(x, gated=none, readers=slice(0)) for x in step.rows if len(x.read))
            reached += [x for x in rest if all(x.position != own.position for own in reached)]
        outputs = super()._compute(replace(step, rows=reached), resid, weights)
        for rows, output in zip(reached, outputs, strict=True):
            before = self._first.changes[rows.position][rows.writers]
            self._moved[rows.position][rows.writers] = (output != before).flatten(1).any(1)
        return outputs

    def _differs(self, rows: Rows) -> bool:
        assert self._first is not None
        gates, moved = self._open(rows), self._moved[rows.position][: rows.sees]
        return bool(((gates != self._first._open(rows)) | ((gates != 0) & moved)).any())

    def _states(self, step: Step) -> list[Tensor]:
        layer = step.stage.node.layer
        if self._first is not None:
            return [each.clone() for each in self._first._qkv[layer]]
        return self._qkv.setdefault(layer, super()._states(step))  # filled in place by this run
