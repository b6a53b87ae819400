"""Gathers a timeline's points, telling a damaged checkpoint from a question none can answer."""

from circuits.core.cache import Entry
from circuits.core.errors import InputError
from circuits.core.progress import portion, report_progress
from circuits.models.architecture import Architecture
from circuits.scores.result import Scores
from circuits.training.schedule import Answers, Questions, Schedule
from circuits.training.series import Series, Source
from circuits.training.timeline import Point, identical_steps


def last_readable(schedule: Schedule, series: Series, questions: Questions) -> tuple[Source, Entry]:
    """The latest checkpoint that loads, and its vitals. It decides which edge is followed."""
    reasons = []
    for source in reversed(series.sources):
        outcome = schedule.ask([source], questions)[source.step]
        if not isinstance(outcome, str):
            return source, outcome["vitals"]
        reasons.append(outcome)
    raise InputError(f"No checkpoint of {series.name} can be read. {reasons[0]}")


def assemble(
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
        elif outcome["vitals"]["shape"] != final["vitals"]["shape"]:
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
    vitals, ablation = answers["vitals"], answers.get("ablation")
    return Point(source.step, source.name, **vitals, scores=scores, ablation=ablation)
