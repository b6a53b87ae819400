"""`activations`: what any node wrote, a head's pattern, the residual stream, or the logits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.edits import Edit, parse_edits
from circuits.ablation.experiment import Experiment
from circuits.core.devices import verb
from circuits.core.errors import InputError
from circuits.core.parts import LOGITS, Node, parse_parts
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.core.verdicts import ABLATIONS
from circuits.engine.attention import pattern
from circuits.engine.edits import EditedPass, Editor
from circuits.engine.layouts import Whole
from circuits.engine.loop import LayerState, run
from circuits.engine.outputs import Outputs, depth_needed
from circuits.engine.plan import Plan
from circuits.engine.weights import MLP
from circuits.explain.pooling import without_answers
from circuits.models.loading import ModelLike, load
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.positions import find_position
from circuits.tasks.task import Task

_INSIDE_A_HEAD = ("q", "k", "v", "z", "pattern")


class _Wanted(NamedTuple):
    node: Node
    what: str  # `output`, or one of `_INSIDE_A_HEAD`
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
    notes: tuple[str, ...] = ()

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
    edits: Any = (),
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
        names: A node (`embed`, `L9H8`, `MLP3`, `L10N7`) gives what it adds to the residual stream,
            without its layer's attention bias. `logits` gives the logits, and `resid9` the stream
            entering layer 9. `L9H8:pattern` gives a head's attention; likewise `:q`, `:k`, `:v`
            and `:z`. `L10N7:z` gives a neuron's activation. Each may end in `@POSITION`.
        corrupt: Runs the corrupt prompts in place of the clean ones.
        remove: Nodes and edges to ablate in this run, as for `ablate`.
        edits: One `Edit` or several to make in this run, as for `intervene`.
        ablation: For `remove`: `resample` (the default where the task has pairs), `mean` or `zero`.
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
    removed, edits = parse_parts(() if remove is None else remove), parse_edits(edits)
    if removed or not edits:
        experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    else:
        experiment = Experiment.for_edits(model, task, edits, ablation, reference, seed, bos)
    edits = experiment.removal(removed) + [experiment.check_edit(edit) for edit in edits]
    if corrupt and (donated := {edit.source for edit in edits} - {None, *ABLATIONS}):
        raise InputError(
            f"The donors of {donated.pop()} line up with the clean prompts, not the corrupt ones. "
            "Leave corrupt out."
        )
    notes = experiment.warn_of_leak(edits)
    prompts = task.corrupt if corrupt and task.corrupt else task.clean
    tensors = _empty(model, wanted, len(task), max(map(len, prompts)))

    def work(batch: Batch, plan: Plan) -> dict[str, Tensor]:
        batch = batch.swap() if corrupt else batch
        found = _run(experiment, plan, batch, wanted, edits)
        return {name: _real_tokens(x, batch, wanted[name]).cpu() for name, x in found.items()}

    for batch, found in map_batches(model, task, work):
        for name, values in found.items():
            filled: list[Any] = [batch.rows, *map(slice, values.shape[1:])]
            tensors[name][tuple(filled)] = values
    tokens = tuple(tuple(model.vocabulary.pieces(list(ids))) for ids in prompts)
    return Activations(model.name, tokens, tensors, notes)


def _parse(model: Model, task: Task, name: str) -> _Wanted:
    text, marked, position = name.partition("@")
    at = find_position(task, position) if marked else None
    text, _, inside = text.partition(":")
    node, inside = Node.parse(text), inside.strip().lower()
    if inside and inside not in (_INSIDE_A_HEAD if node.is_head else ("z",) * node.is_neuron):
        raise InputError(
            f"{name!r} is not an activation. After a head and a colon, write one of: "
            f"{', '.join(_INSIDE_A_HEAD)}. After a neuron and a colon, write z."
        )
    if node != LOGITS:
        model.check_part(node)
    return _Wanted(node, inside or "output", at)


def _empty(model: Model, wanted: dict[str, _Wanted], count: int, length: int) -> dict[str, Tensor]:
    arch, shapes = model.arch, {}
    for name, (node, what, at) in wanted.items():
        widths = {"output": arch.d_model, "pattern": length} | ({"z": 1} if node.is_neuron else {})
        width = arch.d_vocab if node == LOGITS else widths.get(what, arch.d_head)
        shapes[name] = torch.Size([count, *[length] * (at is None), width])
    needed, remedy = (
        4 * sum(map(torch.Size.numel, shapes.values())),
        "Ask for one position, as in logits@END, or use fewer prompts.",
    )
    check_memory(needed, torch.device("cpu"), "Keeping these activations", remedy)
    return {name: torch.full(shape, torch.nan) for name, shape in shapes.items()}


def _run(
    experiment: Experiment, plan: Plan, batch: Batch, wanted: dict[str, _Wanted], edits: list[Edit]
) -> dict[str, Tensor]:
    network, found = experiment.model.network, {}
    embed = network.embedding(batch.tokens)
    if any(edit.source for edit in edits):  # the values that it puts in come from other runs
        placed = experiment.prepare(plan, batch, [x.part.writer for x in edits]).placed(edits)
    else:
        placed = [edit.placed(batch, Whole.of(embed), lambda _: Outputs()) for edit in edits]

    def capture(state: LayerState) -> None:
        for name, each in wanted.items():
            if each.node.layer == state.layer and each.what != "output":
                found[name] = _inside(state, each, done.editor)

    outputs = {name: node for name, (node, what, _) in wanted.items() if what == "output"}
    stop, watched = depth_needed([x.node for x in wanted.values()]), {*outputs.values()} - {LOGITS}
    done = EditedPass(
        network, Whole.of(embed), Outputs({0: embed}), placed, 0, stop, capture, watched
    )
    run(network, [done])
    for name, node in outputs.items():
        found[name] = (
            network.unembedding(done.final()) if node == LOGITS else done.editor.outputs[node]
        )
    return found


def _inside(state: LayerState, wanted: _Wanted, editor: Editor) -> Tensor:
    """What a node computed, before any edit of its output."""
    (node, what, _), heads, mlp = wanted, state.heads, state.block.mlp
    if node.is_neuron and isinstance(mlp, MLP) and state.mlp_in is not None:
        return editor.activate(mlp, node, state.mlp_in)[..., None]
    own = {name: x[:, node.index] for name, x in (heads.qkv._asdict() | {"z": heads.z}).items()}
    return pattern(state.block.attention, own["q"], own["k"]) if what == "pattern" else own[what]


def _real_tokens(values: Tensor, batch: Batch, wanted: _Wanted) -> Tensor:
    if wanted.what == "pattern":
        values = values.masked_fill(~batch.real[:, None], torch.nan)
    values = values.masked_fill(~batch.at(wanted.at)[..., None], torch.nan)
    return values if wanted.at is None else values.nanmean(1)
