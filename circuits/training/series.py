"""Lists a run's checkpoints in order, without loading or downloading any."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from circuits.core.errors import InputError
from circuits.core.files import expand
from circuits.models import hub, teaching_models
from circuits.models.presets import TOY, full_name
from circuits.training import runs, toy

MAX_CHECKPOINTS = 5000

_NAMED_STEP = re.compile(r"(.*?(?:step|checkpoint|ckpt|iter)[-_=]?)([0-9]{1,18})", re.I)
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})[^0-9]*$")


class Source(NamedTuple):
    step: int
    name: str  # what `load` takes
    stamp: str  # changes whenever the checkpoint may have
    path: str | None = None  # where it is, if its name alone would make a worker train it again


@dataclass(frozen=True)
class Series:
    name: str
    sources: tuple[Source, ...]
    data: str | None = None  # what it was trained on, if the run is ours
    warnings: tuple[str, ...] = ()

    def thinned(self, count: int) -> "Series":
        """At most `count` checkpoints, spread evenly through the list, with its first and last."""
        last = len(self.sources) - 1
        kept = sorted({round(last * index / (count - 1)) for index in range(count)})
        return replace(self, sources=tuple(self.sources[index] for index in kept))


def find_series(name: str) -> Series:
    if name == TOY:
        ours = _of_run(toy.ensure_toy())
        named = (s._replace(name=f"{TOY}@{s.step}", path=s.name) for s in ours.sources)
        return replace(ours, name=TOY, sources=tuple(named))
    if hub.is_folder(name):
        folder = expand(name).resolve()
        series = _of_run(folder) if runs.is_run(folder) else _of_folder(folder)
    elif repository := teaching_models.repository(name):
        steps = teaching_models.checkpoint_files(hub.list_files(repository))
        series = Series(repository, tuple(Source(n, f"{repository}@{n}", "") for n in steps))
    else:
        series = _of_repository(name)
    if not series.sources:
        raise InputError(
            f"{name} has no numbered checkpoints. Give a training run, a folder of folders named "
            "like checkpoint-500, or a hub model with revisions, such as EleutherAI/pythia-70m."
        )
    return series


def _of_run(folder: Path) -> Series:
    run = runs.open_run(folder)
    sources = tuple(Source(n, str(path), _stamp(path)) for n, path in run.checkpoints.items())
    due = [step for step in run.recipe.checkpoint_steps if step <= run.step]
    missing = tuple(f"Step {n} is missing from {folder}." for n in due if n not in run.checkpoints)
    return Series(str(folder), sources, run.recipe.data, missing)


def _of_folder(folder: Path) -> Series:
    """Its numbered folders or `.pth` files, or those in its `checkpoints` folder."""
    inner = folder / "checkpoints"
    try:
        paths = {
            path.name: path
            for path in (inner if inner.is_dir() else folder).iterdir()
            if not path.name.startswith(".")
            and (path.is_dir() or path.suffix in teaching_models.SUFFIXES)
        }
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    steps = _steps(paths, _NAMED_STEP) or _steps(paths, _LAST_NUMBER)
    others = [
        name for name in paths.keys() - steps.values() if (paths[name] / "config.json").exists()
    ]
    sources = tuple(Source(n, str(paths[name]), _stamp(paths[name])) for n, name in steps.items())
    return Series(str(folder), sources, warnings=_left_out(others))


def _of_repository(name: str) -> Series:
    if "@" in name:
        raise InputError(f"{name} is one checkpoint. Leave out the @ and what follows it.")
    hub.check_name(name)
    warnings: tuple[str, ...] = ()
    try:
        commits = hub.list_revisions(name)
    except InputError as error:
        commits = hub.downloaded_revisions(name)
        if not _steps(commits, _NAMED_STEP):
            raise
        warnings = (f"Only revisions that are already downloaded are shown. {error}",)
    steps, full = _steps(commits, _NAMED_STEP), full_name(name)
    others = [rev for rev in commits.keys() - steps.values() if _NAMED_STEP.match(rev)]
    sources = tuple(Source(n, f"{full}@{rev}", commits[rev]) for n, rev in steps.items())
    return Series(full, sources, warnings=warnings + _left_out(others))


def _steps(names: Iterable[str], pattern: re.Pattern[str]) -> dict[int, str]:
    """The largest family of names that begin alike, by step.

    Families are not mixed: the second stage of a training may count its steps from 0 again.
    """
    families = defaultdict(list)
    for name in sorted(names):
        if match := pattern.match(name):
            families[match[1]].append((int(match[2]), name))
    largest = max([[], *families.values()], key=len)
    steps: dict[int, str] = {}
    for step, name in sorted(largest):
        if steps.setdefault(step, name) != name:
            raise InputError(f"{steps[step]} and {name} are both step {step}. Move one away.")
    return steps


def _left_out(names: list[str]) -> tuple[str, ...]:
    listed = ", ".join(sorted(names)[:5]) + ", …" * (len(names) > 5)
    return (f"Left out, as not numbered like the other checkpoints: {listed}.",) if names else ()


def _stamp(path: Path) -> str:
    """Covers the files that a checkpoint is loaded from. A `.pth` has its config nearby."""
    files = [*path.glob("*")]
    if not path.is_dir():
        files = [path, *(file for folder in path.parents[:2] for file in folder.glob("*.json"))]
    stamps = []
    for file in sorted(files):
        with suppress(OSError):
            stat = file.stat()
            stamps.append((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return repr(stamps)
