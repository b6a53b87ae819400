"""Training a small model, and following any model's circuits over its checkpoints."""

import os
import warnings
from concurrent.futures import Executor

import torch

from circuits.core.cache import Entry
from circuits.core.cluster import cluster
from circuits.core.devices import choose_device, verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.files import PathLike, expand
from circuits.core.parts import Edge, EdgeLike
from circuits.core.progress import Progress, portion, report_progress, silent
from circuits.core.verdicts import ABLATIONS
from circuits.models.architecture import Architecture
from circuits.models.loading import Device, load
from circuits.models.placement import PRECISIONS, choose_dtype
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES
from circuits.scores.result import Scores
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.registry import built_in_name
from circuits.tasks.task import Task
from circuits.training.checkpoint_jobs import Composition, Effect, Job, Metrics
from circuits.training.recipe import Recipe
from circuits.training.runs import Run
from circuits.training.schedule import Answers, Questions, Schedule
from circuits.training.series import MAX_CHECKPOINTS, Series, Source, find_series
from circuits.training.timeline import Point, Timeline, identical_steps, induction_edge
from circuits.training.trainer import Watcher, train_run


@verb
def train(
    folder: PathLike,
    *,
    layers: int = Recipe.layers,
    heads: int = Recipe.heads,
    width: int = Recipe.width,
    positions: str = Recipe.positions,
    data: str = Recipe.data,
    learning_rate: float = Recipe.learning_rate,
    init_scale: float = Recipe.init_scale,
    steps: int = Recipe.steps,
    seed: int = Recipe.seed,
    device: Device = None,
    watch: Watcher | None = None,
    progress: Progress = silent,
) -> Run:
    """Trains an attention-only model, saving checkpoints in `folder`. The defaults make `toy`.

    The same call resumes a stopped run, and repairs any checkpoint that is damaged.

    Args:
        folder: A new or empty folder, or that of a run with these settings.
        layers: The number of attention layers.
        heads: The number of heads in each layer.
        width: The residual stream's width, which the heads share.
        positions: `learned`, `rotary`, or `shortformer`, which adds them to queries and keys only.
        data: `chains` of words, or `repeats` at random places with the loss on the repeats alone.
        learning_rate: AdamW's.
        init_scale: The weights' standard deviation at the start.
        steps: The number of batches to learn from.
        seed: Draws the first weights and the batches.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is CUDA if there is one.
        watch: Called with the run so far, each time its loss and induction are measured.
        progress: Called with a label and the share that is done.
    """
    recipe = Recipe(layers, heads, width, positions, data, learning_rate, init_scale, steps, seed)
    return train_run(expand(folder), recipe, choose_device(device), watch)


@verb
def timeline(
    run: PathLike,
    measure: str = DEFAULT_MEASURE,
    *,
    edge: EdgeLike | None = None,
    task: TaskLike = "induction",
    ablation: str | None = None,
    at_most: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    seed: int = 0,
    bos: bool = True,
    device: Device = None,
    dtype: str | torch.dtype = "float32",
    stream: bool | None = None,
    precision: str = "float32",
    progress: Progress = silent,
) -> Timeline:
    """Measures loss, head behaviour and scores at each of a model's checkpoints.

    Results are saved as they come, so a second call resumes.

    Args:
        run: `toy`, a training run, a folder of checkpoints, or a hub model with revisions.
        measure: The composition score to follow.
        edge: The edge to ablate at each step. The default is the last checkpoint's induction edge.
        task: The task for that ablation, or anything that `make_task` takes. A function is given
            the last checkpoint, to make a task with options for it.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        at_most: Uses this many checkpoints, spread through the list.
        executor: Measures the checkpoints side by side. Without it they go one at a time.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        seed: Which random prompts are drawn.
        bos: Whether prompts begin with the start token.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default each worker chooses its own.
        dtype: `float32`, or `bfloat16` to hold the weights in half the memory.
        stream: Reads each layer from the files when it is run, as for `load`.
        precision: `fast` allows bfloat16 products in the scores.
        progress: Called with a label and the share that is done.
    """
    _check_options(measure, ablation, seed)
    check_choice("precision", precision, PRECISIONS)
    followed = None if edge is None else Edge.parse(edge)
    if device is not None and executor is None and scheduler is None:
        choose_device(device)
    job = Job(None if device is None else str(device), str(choose_dtype(dtype)), stream, precision)
    series = _series(run, at_most)
    with cluster(executor, scheduler) as workers:
        schedule = Schedule(job, repr(job), workers)
        questions: dict[str, object] = {"metrics": Metrics(series.data, int(seed), bos)}
        with portion(0, 0.05):
            last, metrics = _last_readable(schedule, series, questions)
        inducing = induction_edge(metrics["behaviour"])
        if followed := followed or inducing:
            if not (built_in_name(task) or isinstance(task, Task)):
                model = load(last.name, device="cpu", dtype=dtype)
                task = task(model) if callable(task) else make_task(model, task, seed=seed, bos=bos)
                del model
            questions["scores"] = Composition(measure, bos)
            questions["ablation"] = Effect(followed, task, ablation, int(seed), bos)
        with portion(0.05, 1):
            points, notes = _assemble(schedule, series, last, questions)
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return Timeline(series.name, measure, points, inducing, followed, notes)


def _check_options(measure: str, ablation: str | None, seed: int) -> None:
    check_choice("measure", measure, MEASURES)
    if ablation is not None:
        check_choice("ablation", ablation, ABLATIONS)
    check_count("The seed", seed, least=0)


def _series(run: PathLike, at_most: int | None) -> Series:
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"A {type(run).__name__} has no checkpoints. Give a run's name or folder.")
    if at_most is not None:
        check_count("The number of checkpoints", at_most, 2, MAX_CHECKPOINTS)
    series = find_series(os.fspath(run))
    if at_most is None and len(series.sources) > MAX_CHECKPOINTS:
        raise InputError(
            f"{series.name} is over the limit of {MAX_CHECKPOINTS:,} checkpoints. "
            "Ask for at most that many."
        )
    return series if at_most is None else series.thinned(at_most)


def _last_readable(
    schedule: Schedule, series: Series, questions: Questions
) -> tuple[Source, Entry]:
    """The latest checkpoint that loads, and its metrics. It decides which edge is followed."""
    reasons = []
    for source in reversed(series.sources):
        outcome = schedule.ask([source], questions)[source.step]
        if not isinstance(outcome, str):
            return source, outcome["metrics"]
        reasons.append(outcome)
    raise InputError(f"No checkpoint of {series.name} can be read. {reasons[0]}")


def _assemble(
    schedule: Schedule, series: Series, last: Source, questions: Questions
) -> tuple[tuple[Point, ...], tuple[str, ...]]:
    """The points, and warnings about the checkpoints that gave none."""
    share = 1 / len(series.sources)
    with portion(0, share):
        final = schedule.ask([last], questions)[last.step]
    if isinstance(final, str):  # it loads, so the fault is in the edge, the task or the measure
        raise InputError(final)
    others = [source for source in series.sources if source != last]
    with portion(share, 1):
        outcomes = schedule.ask(others, questions) | {last.step: final}
    points, notes = [], list(series.warnings)
    for source in series.sources:
        outcome = outcomes[source.step]
        if isinstance(outcome, str):
            notes.append(f"Step {source.step} is left out. {outcome}")
        elif outcome["metrics"]["shape"] != final["metrics"]["shape"]:
            notes.append(f"Step {source.step} is left out. Its shape is not step {last.step}'s.")
        else:
            points.append(_point(source, outcome))
    notes += identical_steps(points)
    if unlike := [str(point.step) for point in points if point.text != points[-1].text]:
        notes.append(
            f"The loss at steps {', '.join(unlike)} is on other text than the last step's. "
            "Save the same tokenizer with every checkpoint."
        )
    report_progress("Measuring the checkpoints", 1.0)
    return tuple(points), tuple(notes)


def _point(source: Source, answers: Answers) -> Point:
    stored = dict(answers.get("scores", {}))
    scores = Scores(arch=Architecture(**stored.pop("arch")), **stored) if stored else None
    metrics, ablation = answers["metrics"], answers.get("ablation")
    return Point(source.step, source.name, **metrics, scores=scores, ablation=ablation)
