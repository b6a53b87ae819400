"""The directions in which some parts carry a variable.

They are the leading singular vectors of the differences between donor and prompt. None is trained
to raise the effect, which could wake a path that the model never uses (Makelov et al. 2023).
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.edits import Edit
from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import prompt_texts
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Part
from circuits.core.progress import track
from circuits.core.statistics import NO_DIFFERENCE, resampled_means
from circuits.engine.folding import fold
from circuits.engine.outputs import Outputs, to_stream
from circuits.models.model import Model
from circuits.scores.channels import edge_channels
from circuits.tasks.batching import Columns
from circuits.tasks.readout import Readout

Directions = Float[Tensor, "direction d_model"]

ENOUGH = 0.9
RANKS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
MOST_TOKENS = 8192  # of prompts that directions are found from, or that are drawn
MOST_TESTED = 64  # prompts
_ROUNDING = 1e-4  # of the largest singular value


def leading(experiment: Experiment, parts: Sequence[Part], variable: str, seed: int) -> Directions:
    """All of them, the largest first. Each token's difference is summed over the parts there."""
    task = experiment.task.sample(max(2, MOST_TOKENS // experiment.task.longest), seed)

    def work(run: BatchRun) -> Tensor:
        moved = _summed(run, parts, run.values(variable)) - _summed(run, parts, run.clean)
        return moved[_covered(run, parts)].cpu()

    found = experiment.on(task).map(work, [part.writer for part in parts])
    differences = torch.cat([rows for _, rows in found]).double()
    _, sizes, rows = torch.linalg.svd(differences, full_matrices=False)
    rows = rows[sizes > (_ROUNDING * sizes[:1].sum()).clamp(min=NO_DIFFERENCE)]
    # A direction's sign is arbitrary: fix it, so that every device draws the same picture.
    return (rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()).float()


def effect_by_rank(
    experiment: Experiment, parts: Sequence[Part], variable: str, seed: int
) -> pd.DataFrame:
    """The share kept is 1 − KL(all patched ‖ those patched) / KL(all patched ‖ model)."""
    task, model = experiment.task, experiment.model
    distinct = list({task.clean[row]: None for row in task.shuffled_rows(seed)})
    if len(distinct) < 2:
        raise InputError(
            "Directions are found on some prompts and tested on others, so this needs at least "
            "two different prompts. Add more, or ask for a number of directions."
        )
    held_out = set(distinct[1::2])
    seen, unseen = (
        task.take([row for row, ids in enumerate(task.clean) if (ids in held_out) == side])
        for side in (False, True)
    )
    found, unseen = (
        leading(experiment.on(seen), parts, variable, seed),
        unseen.sample(MOST_TESTED, seed),
    )
    ranks = sorted({min(rank, len(found)) for rank in RANKS} - {0})
    drawn = torch.randn(found.shape, generator=torch.Generator().manual_seed(seed % 2**63))
    subspaces = [rows[:rank] for rows in (found, drawn) for rank in ranks]
    runs = [[Edit(x, to=variable, along=along) for x in parts] for along in (None, *subspaces)]

    def work(run: BatchRun) -> Columns:
        whole, *rest = (run.read(run.edit(run.placed(each)).final()) for each in track(runs))
        against = Readout(run.batch, run.readout.unembedding, whole)
        return {"kl": against.measure(torch.stack([run.readout.clean, *rest]), kl=True).kl}

    kl = (
        experiment.on(unseen)
        .measure(work, [x.writer for x in parts], runs[0])["kl"]
        .double()
        .numpy()
    )
    if not ranks or kl[0].mean() < NO_DIFFERENCE:
        raise InputError(
            f"Taking these parts from the donors of {variable} changes nothing, so no direction "
            "carries it. Choose another variable, or other parts."
        )
    samples, count = resampled_means(kl), len(ranks)
    kept = 1 - kl[1:].mean(-1) / kl[0].mean()
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = np.nanquantile(1 - samples[1 : count + 1] / samples[0], [0.025, 0.975], axis=-1)
    table = pd.DataFrame({"rank": ranks, "kept": kept[:count], "low": low, "high": high})
    table.loc[:, ["low", "high"]] *= np.nan if len(unseen) < 2 else 1
    table = table.assign(kept_by_random=kept[count:], n=len(unseen))
    if len(parts) == 1 and isinstance(edge := parts[0].what, Edge) and edge.between_heads:
        table["in_channels"] = [_in_channels(model, edge, found[:rank]) for rank in ranks]
        table["by_chance"] = (table["rank"] / model.arch.d_head).clip(upper=1)
    return table


def enough(ranks: pd.DataFrame, variable: str) -> int:
    """The fewest directions that keep nine tenths of the effect."""
    if (reached := ranks[ranks["kept"] >= ENOUGH]).empty:
        raise InputError(
            f"Up to {ranks['rank'].max()} directions keep at most {ranks['kept'].max():.2f} of the "
            f"effect of {variable} on other prompts, and not {ENOUGH}. Add prompts, or ask for a "
            "number of directions."
        )
    return int(reached["rank"].iloc[0])


def coordinates(
    experiment: Experiment, parts: Sequence[Part], variable: str, seed: int
) -> pd.DataFrame:
    """About their mean. `second` is 0 if there is only one direction."""
    if not len(axes := leading(experiment, parts, variable, seed)[:2]):
        raise InputError(f"These parts do not change with {variable}, so there is nothing to draw.")
    task = experiment.task.sample(max(2, MOST_TOKENS // experiment.task.longest), seed)
    points = mean_outputs(experiment.on(task), [parts])[0] @ axes.T
    points = torch.nn.functional.pad(points - points.nanmean(0), (0, 2 - len(axes))).double()
    table = {"prompt": prompt_texts(experiment.model, task), "first": points[:, 0].numpy()}
    labels = {f"label:{name}": values for name, values in task.labels.items()}
    return pd.DataFrame(table | {"second": points[:, 1].numpy()} | labels)


def mean_outputs(
    experiment: Experiment, sets: Sequence[Sequence[Part]]
) -> Float[Tensor, "set prompt d_model"]:
    """What each set writes, averaged over the prompt's tokens where it does. NaN if at none."""

    def work(run: BatchRun) -> Columns:
        means = []
        for parts in sets:
            # Position 0 is huge, and the same in every prompt that has a start token.
            covered = (_covered(run, parts) & run.batch.after_first)[..., None]
            means.append((_summed(run, parts, run.clean) * covered).sum(1) / covered.sum(1))
        return {"means": torch.stack(means)[:, : len(run.batch)].mT}

    writers = [part.writer for parts in sets for part in parts]
    return experiment.measure(work, writers)["means"].mT


def _covered(run: BatchRun, parts: Sequence[Part]) -> Tensor:
    return torch.stack([run.mask(part.at) for part in parts]).any(0) & run.batch.in_prompt


def _summed(run: BatchRun, parts: Sequence[Part], outputs: Outputs) -> Tensor:
    """Edges that share a writer carry its one output."""
    masks = run.sites(Part(part.writer, part.at) for part in sorted(parts, key=lambda x: x.writer))
    network = run.model.network
    written = (to_stream(network, x, outputs.of(x)) * at[..., None] for x, at in masks.items())  # type: ignore[arg-type]
    return sum(written)  # type: ignore[return-value]


def _in_channels(model: Model, edge: Edge, rows: Directions) -> float:
    """Their mean squared cosine with what the writer writes in as many of the edge's channels."""
    writer, reader, kind = edge
    writing = fold(model.attention(writer.layer))
    written = model.attention(writer.layer).output_weights()[writer.index].cpu().double()
    near, far = (x[reader.index] for x in fold(model.attention(reader.layer)).reading(kind))
    svd = edge_channels(writing.v[writer.index], writing.o[writer.index], near, far)
    basis = torch.linalg.qr((svd.carriers[: len(rows)].cpu() @ written).T).Q
    return float((rows.double() @ basis).square().sum() / len(rows))
