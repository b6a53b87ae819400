"""`edge_channels`: an edge's channels, told in tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.ablation.verification import verify_edge
from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.parts import Edge, EdgeLike
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.folding import fold
from circuits.engine.weights import map_tensors
from circuits.explain.mlp_writer import open_edge, read_mlp
from circuits.explain.pooling import describe_task
from circuits.explain.tokens import Table, Tables
from circuits.models.loading import ModelLike, load
from circuits.models.vocabulary import Vocabulary
from circuits.scores.channels import EdgeChannels, bandwidth
from circuits.scores.channels import edge_channels as channel_svd
from circuits.scores.scoring import check_distance
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.task import Task

_LISTED = 6  # tokens at each end of a channel


@dataclass(frozen=True, repr=False)
class Channels(Result):
    """Channels are numbered from 0, strongest first. `ablations` is there if any were asked for."""

    edge: Edge
    svd: EdgeChannels
    responses: Table  # how much each token that the writer reads excites each channel, or NaN
    effects: Table  # what each channel does to each token's logit (V), or to its score (Q, K)
    vocabulary: Vocabulary
    source: str | None  # the prompts on which an MLP was read
    ablations: pd.DataFrame | None = None

    def __repr__(self) -> str:
        on = "" if self.source is None else f" on {self.source}"
        return (
            f"<Channels of {self.edge}{on}: score {self.score:.4f}, bandwidth {self.bandwidth:.1f}>"
        )

    @property
    def score(self) -> float:
        return float(self.svd.strengths.norm())

    @property
    def bandwidth(self) -> float:
        return bandwidth(self.svd.strengths)

    def frame(self) -> pd.DataFrame:
        """Each channel's strength, and its share of the squared score."""
        strengths = self.svd.strengths
        share = (strengths.square() / strengths.square().sum()).nan_to_num()
        table = pd.DataFrame({"strength": strengths.numpy(), "share": share.numpy()})
        return table.rename_axis("channel").reset_index()

    def tokens(self, top: int = 5) -> pd.DataFrame:
        """The tokens at both ends of the top channels: a channel works with either sign.

        If the writer attends to a token in `responds_to`, or is an MLP there, the reader
        favours those in `promotes`: as next tokens (V), as keys to attend to (Q), or as queries to
        be seen by (K).
        """
        check_count("top", top)
        rows = [
            {
                "channel": channel,
                "end": end,
                "responds_to": self._highest(sign * self.responses[:, channel]),
                "promotes": self._highest(sign * self.effects[:, channel]),
            }
            for channel in range(min(top, len(self.svd.strengths)))
            for end, sign in (("positive", 1), ("negative", -1))
        ]
        return pd.DataFrame(rows)

    def matrix(self) -> pd.DataFrame:
        """The writer's directions against the reader's, each from its strongest."""
        matrix = pd.DataFrame(self.svd.coupling.numpy())
        return matrix.rename_axis(index="written_direction", columns="read_direction")

    def chart(self, size: int = 64) -> Chart:
        """That matrix, for up to `size` directions a side."""
        from circuits.charts.heatmaps import matrix_heatmap

        return matrix_heatmap(self.matrix().iloc[:size, :size], "coupling", most=320)

    def _highest(self, values: Float[Tensor, "vocab"]) -> list[str]:
        count = min(_LISTED, int(values.isfinite().sum()))
        return self.vocabulary.pieces(values.nan_to_num(-torch.inf).topk(count).indices.tolist())


@verb
def edge_channels(
    model: ModelLike,
    edge: EdgeLike,
    *,
    ablate: int | Sequence[int] = (),
    task: TaskLike = "induction",
    ablation: str | None = None,
    reference: TaskLike = None,
    extended: bool = False,
    distance: int = 0,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Channels:
    """An edge's coupling matrix, bandwidth and channels, with the tokens at their ends.

    Args:
        model: A loaded model, or anything that `load` takes.
        edge: An edge into a head, from a head or an MLP, such as `L4H11:L5H1:K`.
        ablate: Channels to ablate, each alone, as `verify` ablates an edge. The result's
            `ablations` table sets them beside the whole edge.
        task: For those, and for an MLP's outputs: a task, or anything that `make_task` takes.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a channel, in place of the task's own.
        extended: Counts the first MLP as part of the embedding.
        distance: From key to query, for rotary models.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    tables = Tables(load(model), extended)
    model, edge = tables.model, open_edge(tables, edge)
    check_distance(model, distance)
    made = make_task(model, task, seed=seed, bos=bos) if edge.writer.is_mlp else None
    channels = _find_channels(tables, edge, distance, made)
    chosen = list(ablate) if isinstance(ablate, Iterable) else [ablate]
    if not chosen:
        return channels
    for channel in chosen:
        check_count("A channel", channel, 0, len(channels.svd.strengths) - 1)
    experiment = Experiment.of(model, made or task, ablation, reference, seed, bos)
    return replace(channels, ablations=_ablate_channels(experiment, channels, chosen))


def _ablate_channels(experiment: Experiment, channels: Channels, chosen: list[int]) -> pd.DataFrame:
    parts = {"whole edge": None} | {f"channel {i}": channels.svd.projector(i) for i in chosen}
    rows = []
    for name, through in track(parts.items(), "Ablating channels"):
        result = verify_edge(experiment, channels.edge, through=through)
        columns = "effect", "stderr", "pattern_change", "output_change", "verdict"
        rows.append({"ablated": name} | {column: getattr(result, column) for column in columns})
    return pd.DataFrame(rows).astype({"stderr": float}).assign(n=len(experiment.task))


def _find_channels(tables: Tables, edge: Edge, distance: int, task: Task | None) -> Channels:
    """`task` is for an MLP, whose `z` is its output itself."""
    model, (writer, reader, kind) = tables.model, edge
    near, far = (
        x[reader.index] for x in fold(model.attention(reader.layer), distance).reading(kind)
    )
    if task is None:
        writing = fold(model.attention(writer.layer))
        svd = channel_svd(writing.v[writer.index], writing.o[writer.index], near, far)
        responses = tables.read(writer.layer, svd.inputs.to(near))
    else:
        written, itself = read_mlp(tables, edge, task), torch.eye(near.shape[1], device=near.device)
        svd = channel_svd(written.root(), itself, near, far)
        responses = near.new_full((model.vocabulary.size, len(near)), torch.nan)
        responses[written.tokens] = written.means @ svd.probes.to(near).T
    effects = tables.far_side(reader.layer, kind, svd.outputs.to(near))
    found = map_tensors(svd, Tensor.cpu), responses.cpu(), effects.cpu()
    return Channels(edge, *found, model.vocabulary, None if task is None else describe_task(task))
