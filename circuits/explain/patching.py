"""`patch_activations`: where a behaviour happens, by layer, head and position.

Restoring is causal tracing (Meng et al. 2022) with a corrupt prompt in place of noise: the model
runs on the corrupt prompt with one activation set to its clean value. Corrupting is the reverse.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from circuits.ablation.experiment import Experiment
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import KINDS, Edge, EdgeLike, Node
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.core.statistics import NO_DIFFERENCE
from circuits.engine.edits import Site
from circuits.explain.patched_runs import Positions, Sample, patch_sites, sample_notes
from circuits.explain.pooling import Position, means
from circuits.explain.sites import DIRECTIONS, HEAD_SITES, SITES
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.make_task import TaskLike
from circuits.tasks.positions import token_names


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    by: str  # a site, or an edge's name
    table: pd.DataFrame
    rows: tuple[int, ...]  # the task's prompts that were averaged
    pieces: tuple[str, ...]  # the tokens of the first of them
    metric_clean: float
    metric_ablated: float  # on the corrupt prompts, or with every node ablated
    direction: str
    n_prompts: int  # in the whole task
    task: str  # its name
    into: tuple[str, ...]  # the only inputs in which each head's output was patched
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<{self._caption()}>"

    def frame(self) -> pd.DataFrame:
        """`effect` is the mean change in the metric over `n` prompts, with its 95% interval from
        `low` to `high`. `share` is the effect over those prompts' clean minus ablated metric."""
        return self.table.copy()

    def chart(self) -> Chart:
        from circuits.charts.patching import patching_chart

        return patching_chart(self.table, self.pieces, self.direction, self._caption())

    def _caption(self) -> str:
        how = {"restore": "restoring the corrupt run", "corrupt": "corrupting the clean run"}
        what = self.by + (f" into {', '.join(self.into)}" if self.into else "")
        count = f"{len(self.rows):,} of {self.n_prompts:,} prompts of {self.task}"
        return f"Patching by {what}, {how[self.direction]}, over {count}"


@verb
def patch_activations(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    by: str | None = None,
    edge: EdgeLike | None = None,
    into: str | Iterable[str] | None = None,
    direction: str | None = None,
    positions: bool | str | Sequence[str] | None = None,
    prompt: int | None = None,
    max_prompts: int | None = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Patching:
    """Moves one activation at a time between the clean and the corrupt run, and reads the metric.

    Positions are tokens where the prompts line up token by token. Where they do not, or the task
    names its positions, results are pooled by name over prompts of any length.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task with corrupt pairs, or anything that `make_task` takes.
        by: `residual` (the default), `attention` or `mlp`, each by layer and position. Or by head:
            its output (`head`), one of its inputs (`Q`, `K`, `V`), or its `pattern`.
        edge: In place of `by`: this edge is patched at one position at a time.
        into: Path patching: each head's output is patched only in these inputs of later nodes,
            such as `["L9H9:Q", "L9H6:Q"]`, `MLP10` or `logits`.
        direction: `restore` puts the clean value into the corrupt run, and `corrupt` does the
            reverse. The default is to restore a site, and to corrupt an edge or a path.
        positions: True for every named position, or some of their names. Heads are otherwise
            patched at all positions at once.
        prompt: The index of a prompt. Only those that line up with it are used, token by token.
        max_prompts: Of a larger task, a random sample of this size is averaged. By default it is
            all that can be run in a moment, but at least 32, or a few token by token.
        ablation: For corrupting an edge or a path: `resample`, `mean` or `zero`.
        reference: The prompts whose mean replaces the edge, in place of the task's own.
        seed: Which prompts a built-in task draws, and which are in the sample.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    if edge is not None and by is not None:
        raise InputError("Give a site to patch by, or an edge, but not both.")
    if into is not None and (edge is not None or by not in (None, "head")):
        raise InputError("`into` patches each head's output. Leave the site and the edge out.")
    site = by.upper() if by in ("q", "k", "v") else by or ("residual" if into is None else "head")
    check_choice("site", site, SITES)
    by_edges = edge is not None or into is not None
    direction = direction or ("corrupt" if by_edges else "restore")
    check_choice("direction", direction, DIRECTIONS)
    chosen = site if edge is None else Edge.parse(edge)
    if max_prompts is not None:
        check_count("The most prompts", max_prompts)
    experiment = Experiment.of(load(model), task, ablation, reference, seed, bos)
    _check_patchable(experiment, by_edges, direction)
    task = experiment.task
    if prompt is not None:
        check_count("The prompt's index", prompt, 0, len(task) - 1)
    inputs = [] if into is None else _inputs(experiment.model, into)
    sites = _paths(experiment.model, inputs) if inputs else _sites(experiment.model, chosen)
    sample = Sample(experiment, len(sites), prompt, max_prompts, seed)
    rows, columns = sample.choose(chosen, positions)
    notes = experiment.warn_of_leak() + sample_notes(task, rows, columns)
    found = patch_sites(experiment, rows, list(sites.values()), columns, direction, True)
    ends, effects = found["ends"].double(), found["effects"].flatten(0, 1)
    pieces = tuple(experiment.model.vocabulary.pieces(list(task.clean[rows[0]])))
    table = _labels(sites, chosen, columns, pieces, token_names(task, rows[0]))
    table = table.join(means(effects, "effect", cell=table.index).drop(columns="cell"))
    gaps = (ends[0] - ends[1]).where(~effects.isnan(), torch.nan).nanmean(-1)
    table["share"] = table["effect"] / gaps.where(gaps.abs() > NO_DIFFERENCE, torch.nan).numpy()
    clean, ablated = ends.mean(-1).tolist()
    names = tuple(":".join([str(node), kind][: 1 + node.is_head]) for node, kind in inputs)
    return Patching(
        str(chosen),
        table,
        tuple(rows),
        pieces,
        clean,
        ablated,
        direction,
        len(task),
        task.name,
        names,
        notes,
    )


def _check_patchable(experiment: Experiment, by_edges: bool, direction: str) -> None:
    if experiment.ablation == "resample" or (by_edges and direction == "corrupt"):
        return
    if experiment.task.corrupt is None:
        raise InputError(
            f"The task {experiment.task.name} has no corrupt prompts, so there is no run to patch "
            "into. Give each prompt a corrupt pair, or use a built-in task that has them."
        )
    raise InputError("Only an edge can be corrupted by a mean or by zero. Leave the ablation out.")


def _sites(model: Model, by: str | Edge) -> dict[int | Node, list[Site]]:
    """By layer or by head: what is patched together in one run."""
    layers, heads = range(model.arch.n_layers), model.arch.heads
    if isinstance(by, Edge):
        model.full_graph.check(by)
        return {0: [by]}
    if by == "residual":
        return {layer: [Node.resid(layer)] for layer in layers}
    if by == "attention":
        return {layer: [head for head in heads if head.layer == layer] for layer in layers}
    if by == "head":
        return {head: [head] for head in heads}
    if by in HEAD_SITES:  # a pattern is made from the queries and the keys
        kinds = [by] if by in KINDS else ["Q", "K"]
        return {
            head: [Edge(Node.resid(head.layer), head, kind) for kind in kinds] for head in heads
        }
    if mlps := [node for node in model.full_graph.writers if node.is_mlp]:
        return {node.layer: [node] for node in mlps}
    raise InputError(f"{model.name} has no MLPs. Patch the residual, attention or each head.")


def _inputs(model: Model, into: str | Iterable[str]) -> list[tuple[Node, str]]:
    """Each reader, with the kind of its input."""
    names = [into] if isinstance(into, str) else list(into)
    try:
        edges = [Edge.parse(f"embed:{name}") for name in names]
    except InputError:
        edges = []
    if not edges:
        raise InputError(
            f"{into!r} does not name inputs to patch into. Write a head with Q, K or V, as in "
            "L9H9:Q, an MLP, as in MLP10, or logits."
        )
    for edge in edges:
        model.full_graph.check(edge)
    return list(dict.fromkeys((edge.reader, edge.kind) for edge in edges))


def _paths(model: Model, inputs: list[tuple[Node, str]]) -> dict[int | Node, list[Site]]:
    """For each head that any of the inputs reads: its edges into them."""
    paths: dict[int | Node, list[Site]] = {}
    for head in model.arch.heads:
        for reader, kind in inputs:
            same_layer = reader.is_mlp and not model.arch.parallel
            if head.layer < reader.layer + same_layer:
                paths.setdefault(head, []).append(Edge(head, reader, kind))
    if not paths:
        raise InputError(f"No head comes before {inputs[0][0]}. Patch into a later layer.")
    return paths


def _labels(
    sites: dict[int | Node, list[Site]],
    by: str | Edge,
    columns: Positions,
    pieces: tuple[str, ...],
    names: list[str],
) -> pd.DataFrame:
    """`token` is the first prompt's text at each position."""

    def text(at: Position | None) -> str:
        if isinstance(at, int):
            return pieces[at]
        return "".join(piece for piece, name in zip(pieces, names, strict=True) if name == at)

    axis = "head" if by in HEAD_SITES else "layer"
    cells = [
        (str(site) if axis == "head" else site, at, text(at)) for site in sites for at in columns
    ]
    table = pd.DataFrame(cells, columns=[axis, "position", "token"])
    unused = [axis] * isinstance(by, Edge) + ["position", "token"] * (columns == [None])
    return table.drop(columns=unused)
