"""`report`: the figure of a task's mechanism, with its evidence."""

import inspect
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from circuits.ablation.experiment import Experiment
from circuits.core.cluster import cluster
from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.progress import Progress, portion, silent
from circuits.core.results import Chart
from circuits.discovery.options import (
    MAX_PROMPTS,
    MOST_ARROWS,
    MOST_BOXES,
    MOST_SEARCHES,
    REPORT_TARGET,
    SEARCHES_ON_A_GPU,
    STEPS_BY_POSITION,
    STEPS_OF_A_FIGURE,
    Options,
    search_prompts,
)
from circuits.graph.build import Graph
from circuits.models.loading import ModelLike, load
from circuits.reporting import rerunning
from circuits.reporting.carrying import add_variables
from circuits.reporting.mechanism import find_mechanism, held_out
from circuits.reporting.neurons import add_neurons
from circuits.reporting.reports import Report, check_title
from circuits.tasks.make_task import TaskLike, make_task


@verb
def report(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    boxes: int = MOST_BOXES,
    arrows: int = MOST_ARROWS,
    title: str | None = None,
    also: TaskLike | Sequence[TaskLike] = (),
    edges: int | None = None,
    target: float = REPORT_TARGET,
    stability: int | None = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    steps: int | None = None,
    max_prompts: int = MAX_PROMPTS,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    on_draft: Callable[[Chart], None] | None = None,
    progress: Progress = silent,
) -> Report:
    """Finds a small figure of boxes and arrows that does a task, and tests exactly that.

    Half of the prompts are searched, a quarter choose the figure's size, and all the evidence is
    from the last quarter.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task of at least three prompts, or anything that `make_task` takes.
        boxes: The most boxes. There are fewer where fewer will do.
        arrows: The most arrows.
        title: Of the report, in place of the model's name and the task's.
        also: Other tasks to run the figure on, in a list, or one task's name or file.
        edges: Finds a circuit of at most this many (edge, position) pairs instead. The figure is
            then a summary of it, with metrics of its own.
        target: The KL recovered at which the figure needs no more nodes.
        stability: How many further searches to run on resampled prompts. The default is 5 on a GPU
            or a cluster, and otherwise none.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean an ablated edge carries, in place of the task's own.
        steps: Of gate learning: by default 70, or 400 with `edges`.
        max_prompts: Of a larger task, a random sample of this many is used.
        seed: Draws a built-in task's prompts, and deals the prompts into the three parts.
        bos: Whether prompts begin with the start token.
        cache: Whether a stored search may be used, and this one stored.
        executor: Runs the searches for stability side by side. Workers load the model by its name.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        on_draft: Called with a first figure, while the search goes on.
        progress: Called with a label and the share that is done.
    """
    usual = STEPS_OF_A_FIGURE if edges is None else STEPS_BY_POSITION
    how = target, usual if steps is None else steps, max_prompts, False, seed, True, cache
    options = Options(edges, *how, boxes=boxes, arrows=arrows)
    title = None if title is None else check_title(title)
    if stability is not None:
        check_count("The number of searches for stability", stability, 0, MOST_SEARCHES)
    given: dict[str, Any] = {"boxes": boxes, "arrows": arrows, "title": title}
    given |= {"edges": edges, "target": target, "stability": stability, "ablation": ablation}
    given |= {"steps": steps, "max_prompts": max_prompts, "seed": seed, "bos": bos}
    model = load(model)
    made = make_task(model, task, seed=seed, bos=bos, n_prompts=search_prompts(task, True))
    experiment = Experiment.of(model, made, ablation, reference, seed, bos)
    others = [*also] if isinstance(also, list | tuple) else [] if also is None else [also]
    for other in others:  # a mistake in one is found before the search
        make_task(model, other, seed=seed, bos=bos)
    spare = model.device.type == "cuda" or executor is not None or scheduler is not None
    repeats = SEARCHES_ON_A_GPU * spare if stability is None else stability

    def draft(graph: Graph) -> None:
        from circuits.charts.mechanism import mechanism_chart

        if on_draft is not None:
            on_draft(mechanism_chart(graph))

    with cluster(executor, scheduler) as workers, portion(0, 0.8):
        graph = find_mechanism(experiment, options, repeats, workers, on_draft and draft)
    graph.graph["repeat"] = _python_lines(model.name, task, reference, given)
    arguments = rerunning.arguments_of(experiment, task, reference, seed, bos)
    graph.graph.update({x: v for x, v in (("title", title), ("arguments", arguments)) if v})
    test = experiment.on(held_out(graph, made))
    with portion(0.8, 0.88):
        add_variables(graph, test)
    with portion(0.88, 0.95):
        add_neurons(graph, experiment, test)
    if others:
        with portion(0.95, 1):
            rerunning.add_other_tasks(graph, model, others, experiment)
    return Report(graph, experiment)


def _python_lines(model: str, task: Any, reference: Any, given: dict[str, Any]) -> list[str]:
    """Prompts that were not given by name stand as variables, for the reader to make again."""

    def source(value: Any, variable: str) -> str:
        return repr(os.fspath(value)) if isinstance(value, str | os.PathLike) else variable

    defaults = inspect.unwrap(report).__kwdefaults__
    arguments = [repr(model), source(task, "task")]
    arguments += [f"{name}={value!r}" for name, value in given.items() if value != defaults[name]]
    arguments += [] if reference is None else [f"reference={source(reference, 'reference')}"]
    own = [] if source(task, "") else ["# `task` is the task that this report's digest names."]
    return ["import circuits", *own, f"circuits.report({', '.join(arguments)}).save('report.html')"]
