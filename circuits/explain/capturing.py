"""`activations`: what any node wrote, a head's pattern, the residual stream, or the logits."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.devices import verb
from circuits.core.errors import InputError
from circuits.core.parts import EMBED, LOGITS, Node, Part, parse_parts
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.attention import pattern
from circuits.engine.loop import LayerState, forward
from circuits.explain.pooling import without_answers
from circuits.models.loading import ModelLike, load
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.batching import Batch, make_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.positions import find_position
from circuits.tasks.task import Task

_INSIDE_A_HEAD = ("q", "k", "v", "z", "pattern")
_RESID = re.compile("resid([0-9]{1,6})")


class _Wanted(NamedTuple):
    node: Node  # for the residual stream, the first head of the layer that it enters
    what: str  # `output`, `resid`, or one of `_INSIDE_A_HEAD`
    at: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Result, Mapping[str, Tensor]):
    """By the name that was asked for: a (prompt, position, …) tensor on the CPU.

    Past the end of a shorter prompt it is NaN. At a named position there is no position axis: it is
    the mean over the tokens of that name, and NaN for a prompt that has none.
    """

    model: str
    tokens: tuple[tuple[str, ...], ...]  # of each prompt
    tensors: dict[str, Tensor]

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in self.tensors.items())
        return f"<Activations of {self.model} on {len(self.tokens):,} prompts: {shapes}>"

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def frame(self) -> pd.DataFrame:
        """A row for each token, with the norm of each activation there."""
        cells = [
            (row, *each) for row, pieces in enumerate(self.tokens) for each in enumerate(pieces)
        ]
        table = pd.DataFrame(cells, columns=["prompt", "position", "token"])
        for name, values in self.tensors.items():
            index = [table["prompt"], table["position"]][: values.ndim - 1]
            table[name] = values.nan_to_num().norm(dim=-1).numpy()[tuple(index)]
            table.loc[values.isnan().all(-1).numpy()[tuple(index)], name] = float("nan")
        return table

    def chart(self) -> Chart:
        """Each activation's norm by position, averaged over the prompts."""
        from circuits.charts.heatmaps import matrix_heatmap

        norms = self.frame().groupby("position")[list(self.tensors)].mean().head(128)
        return matrix_heatmap(norms.T.rename_axis(index="activation"), "norm", signed=False)


@verb
def activations(
    model: ModelLike,
    task: TaskLike,
    names: str | Iterable[str],
    *,
    corrupt: bool = False,
    remove: Any = (),
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Activations:
    """Runs a task's prompts, without their answers, and keeps the named activations.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A text, a task, or anything else that `make_task` takes.
        names: A node (`embed`, `L9H8`, `MLP3`) gives what it adds to the residual stream, without
            its layer's attention bias. `logits` gives the logits, and `resid9` the stream entering
            layer 9. `L9H8:pattern` gives a head's attention; likewise `:q`, `:k`, `:v` and `:z`.
            Each may end in `@POSITION`.
        corrupt: Runs the corrupt prompts in place of the clean ones.
        remove: Nodes and edges to ablate in this run, as for `ablate`.
        ablation: For those: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces them, in place of the task's own.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    task = without_answers(make_task(model, task, seed=seed, bos=bos))
    if corrupt and task.corrupt is None:
        raise InputError(f"The task {task.name} has no corrupt prompts. Leave corrupt out.")
    listed = [names] if isinstance(names, str | Node) else list(names)
    wanted = {str(name): _parse(model, task, str(name)) for name in listed}
    if not wanted:
        raise InputError("No activation was named. Name at least one, as in ['L0H0', 'logits'].")
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    removed = [experiment.check(part) for part in parse_parts(remove)]
    prompts = task.corrupt if corrupt and task.corrupt else task.clean
    tensors = _empty(model, wanted, len(task), max(map(len, prompts)))
    for batch in track(make_batches(model, task), "Running the prompts"):
        batch = batch.swap() if corrupt else batch
        for name, values in _run(experiment, batch, wanted, removed).items():
            values = _real_tokens(values, batch, wanted[name]).cpu()
            filled: list[Any] = [batch.rows, *map(slice, values.shape[1:])]
            tensors[name][tuple(filled)] = values
    tokens = tuple(tuple(model.vocabulary.pieces(list(ids))) for ids in prompts)
    return Activations(model.name, tokens, tensors)


def _parse(model: Model, task: Task, name: str) -> _Wanted:
    text, marked, position = name.partition("@")
    at = find_position(task, position) if marked else None
    text, _, inside = text.strip().lower().partition(":")
    if (stream := _RESID.fullmatch(text)) and not inside:
        if int(stream[1]) > model.arch.n_layers:
            raise InputError(f"This model's streams run from resid0 to resid{model.arch.n_layers}.")
        return _Wanted(Node.resid(int(stream[1])), "resid", at)
    node = Node.parse(name.partition("@")[0].partition(":")[0])
    if inside and not (node.is_head and inside in _INSIDE_A_HEAD):
        raise InputError(
            f"{name!r} is not an activation. After a head and a colon, write one of: "
            f"{', '.join(_INSIDE_A_HEAD)}."
        )
    if node != LOGITS:
        model.full_graph.check(node)
    return _Wanted(node, inside or "output", at)


def _empty(model: Model, wanted: dict[str, _Wanted], count: int, length: int) -> dict[str, Tensor]:
    arch, shapes = model.arch, {}
    for name, (node, what, at) in wanted.items():
        widths = {"output": arch.d_model, "resid": arch.d_model, "pattern": length}
        width = arch.d_vocab if node == LOGITS else widths.get(what, arch.d_head)
        shapes[name] = torch.Size([count, *[length] * (at is None), width])
    needed, remedy = (
        4 * sum(map(torch.Size.numel, shapes.values())),
        "Ask for one position, as in logits@END, or use fewer prompts.",
    )
    check_memory(needed, torch.device("cpu"), "Keeping these activations", remedy)
    return {name: torch.full(shape, torch.nan) for name, shape in shapes.items()}


def _run(
    experiment: Experiment, batch: Batch, wanted: dict[str, _Wanted], removed: list[Part]
) -> dict[str, Tensor]:
    network, found = experiment.model.network, {}

    def capture(state: LayerState) -> None:
        for name, each in wanted.items():
            if each.node.layer == state.layer or (each.node == EMBED and state.layer == 0):
                found[name] = _in_layer(state, each)

    done = forward(network, batch.tokens, capture)
    if removed:  # it starts at the first layer that changes, and replaces what was found from there
        plan = experiment.model.plan(experiment.task.longest)
        run = experiment.prepare(plan, batch, [part.writer for part in removed])
        done = run.ablate(run.sites(removed), capture=capture)
    for name, each in wanted.items():
        if each.node.layer >= network.n_layers:
            found[name] = network.unembedding(done.final()) if each.node == LOGITS else done.resid
    return found


def _in_layer(state: LayerState, wanted: _Wanted) -> Tensor:
    (node, what, _), heads, attention = wanted, state.heads, state.block.attention
    if what == "resid" or node == EMBED:
        return state.resid
    if node.is_mlp and state.mlp_out is not None:
        return state.mlp_out
    if what == "output":
        return heads.written[:, node.index] @ attention.output_weights()[node.index]
    own = {name: x[:, node.index] for name, x in (heads.qkv._asdict() | {"z": heads.z}).items()}
    return pattern(attention, own["q"], own["k"]) if what == "pattern" else own[what]


def _real_tokens(values: Tensor, batch: Batch, wanted: _Wanted) -> Tensor:
    if wanted.what == "pattern":
        values = values.masked_fill(~batch.real[:, None], torch.nan)
    values = values.masked_fill(~batch.at(wanted.at)[..., None], torch.nan)
    return values if wanted.at is None else values.nanmean(1)
