"""`score`: every edge's composition score."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import torch

from circuits.core.cache import Entry, cached
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Node
from circuits.core.progress import Progress, report_progress, silent
from circuits.models.loading import Device, ModelLike, load, open_weights
from circuits.models.model import Model, Weights, precision_record
from circuits.scores.calibrated import responsive, score_calibrated
from circuits.scores.from_weights import score_weights
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES
from circuits.scores.result import Scores
from circuits.tasks.metrics import with_metric
from circuits.tasks.task import Task

if TYPE_CHECKING:
    from circuits.scores.neurons import NeuronScores

MAX_HEADS = 16_384


@overload
def score(model: ModelLike, measure: str = ..., *, part: None = ..., **options: Any) -> Scores: ...
@overload
def score(
    model: ModelLike, measure: str = ..., *, part: str | Node, **options: Any
) -> "NeuronScores": ...
@verb  # type: ignore[misc]
def score(
    model: ModelLike,
    measure: str = DEFAULT_MEASURE,
    *,
    part: str | Node | None = None,
    distance: int = 0,
    text: Any = None,
    bos: bool = True,
    device: Device = None,
    precision: str | None = None,
    cache: bool = True,
    progress: Progress = silent,
) -> "Scores | NeuronScores":
    """The Q, K and V composition scores of every pair of heads, with their baseline.

    Given a name or a folder, it reads the checkpoint's files and does not load the model.

    Args:
        model: A loaded model, or anything that `load` takes.
        measure: How composition is measured, such as `frobenius` or `calibrated`.
        part: In place of all pairs of heads: this head's scores with every neuron, or this
            neuron's with every head. It loads the model.
        distance: The distance from key to query, for rotary models.
        text: What `calibrated` is calibrated on: prompts or a file, in place of the built-in prose.
        bos: Whether those prompts begin with the start token.
        device: Where to compute. By default, a GPU if there is one.
        precision: `fast` allows bfloat16 products. By default it is a loaded model's, or `float32`.
        cache: Whether to read and write the scores in the cache folder.
        progress: Called with a label and the share that is done.
    """
    check_choice("measure", measure, MEASURES)
    chosen = MEASURES[measure]
    if text is not None and not chosen.needs_text:
        raise InputError(f"The measure {measure} reads no text. Use calibrated, or give no text.")
    if part is not None:
        from circuits.scores.neurons import score_part  # and with it, pandas

        if measure != DEFAULT_MEASURE:
            raise InputError(f"Neurons are scored by {DEFAULT_MEASURE} alone. Leave {measure} out.")
        node, model = Node.parse(part), load(model, device=device, precision=precision)
        check_distance(model, distance)
        return score_part(model, node, distance)
    opened = load if chosen.needs_text else open_weights
    weights = opened(model, device=device, precision=precision)
    arch = weights.arch
    check_has_edges(weights)
    check_distance(weights, distance)
    settings: dict[str, Any] = {"distance": int(distance)} if arch.positions == "rotary" else {}
    settings |= precision_record(weights)
    task = None
    if chosen.needs_text:
        from circuits.tasks.make_task import calibration_task  # and with it, pandas

        task = calibration_task(weights, text, bos=bos)
        settings["calibration"] = task.record()
        if text is not None:  # so that the order of its rows does not choose `responsive`'s noise
            task = task.take(task.shuffled_rows())
    report_progress("Reading the weights", 0.0)
    tokens = weights.vocabulary.size if chosen.whitened or chosen.needs_text else None

    def entry_of(name: str) -> Entry:
        key = ["scores", identity(weights), name, settings, tokens]
        return cached(key, lambda: _compute(weights, name, distance, task, entry_of), cache)

    origin = weights.name, weights.fingerprint, arch
    return Scores(*origin, measure, **entry_of(measure), settings=settings, notes=_notes(weights))


def _compute(
    weights: Weights, name: str, distance: int, task: Task | None, entry_of: Callable[[str], Entry]
) -> Entry:
    measure = MEASURES[name]
    if task is None or not isinstance(weights, Model):
        return score_weights(weights, measure, distance)
    task = with_metric(task, "next-token")
    if measure.adjusts:
        values = responsive(entry_of(measure.adjusts)["values"], weights, task)
    else:
        values = score_calibrated(weights, task, distance)
    return {"values": values, "z": None, "null": torch.empty(0)}  # a share's baseline is 0


def check_distance(weights: Weights, distance: int) -> None:
    check_count("The distance", distance, 0, weights.arch.n_ctx - 1)
    if distance and weights.arch.positions != "rotary":
        raise InputError(f"{weights.name} has no rotary positions, so leave the distance at 0.")


def identity(weights: Weights) -> list[Any]:
    """All that a cached result must match: the weights, how they are run, and where."""
    turning = [each and [each.frequencies.tolist(), each.magnitude] for each in weights.rotaries]
    return [
        weights.fingerprint,
        repr(weights.arch),
        turning,
        weights.device.type,
        weights.precision,
    ]


def check_has_edges(weights: Weights) -> None:
    arch = weights.arch
    if arch.n_layers < 2:
        raise InputError(
            f"{weights.name} has one layer, so no head reads another. Use two or more."
        )
    if arch.n_layers * arch.n_heads > MAX_HEADS:
        raise InputError(f"{weights.name} is over the limit of {MAX_HEADS:,} heads.")


def _notes(weights: Weights) -> tuple[str, ...]:
    attention = weights.attention(0)
    norms = {"queries and keys": attention.q_norm, "the sum of heads": attention.post_norm}
    return tuple(
        f"This model norms {what}. That norm's gain is folded in; its per-token scale cannot be."
        for what, norm in norms.items()
        if norm.kind != "none"
    )
