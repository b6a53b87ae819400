"""One rule for every file that a command writes. `common.Command` applies it.

Before the work, an output is refused if it cannot be written or is one of the command's inputs. A
graph that holds notes or verdicts is copied before it is replaced. A result that still cannot be
written is saved elsewhere.
"""

import argparse
import filecmp
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from circuits.core import files
from circuits.core.errors import InputError
from circuits.tasks.registry import built_in_name

OUTPUTS = ("output", "figure", "vectors")
"""The arguments that name a file to write."""

_INPUTS = ("FILE", "GRAPH", "T", "TASK", "FIRST", "SECOND")
"""An argument that is shown in the help by one of these words may name a file to read."""

_MODELS = ("MODEL", "RUN")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth")
_MODEL_FILES = {*_WEIGHTS, "config.json", "run.json", "*.index.json", "chat_template.jinja"}
_MODEL_FILES |= {"tokenizer.*", "tokenizer_config.json", "vocab.json", "merges.txt"}
_MODEL_FILES |= {"added_tokens.json", "special_tokens_map.json"}
_IN_A_REPORT = "title", "edits", "own_claims", "measured_name", "measured_role"
_GRAPH_BYTES = 512_000_000  # a larger file does not open as a graph


@contextmanager
def protected(args: argparse.Namespace, arguments: Sequence[argparse.Action]) -> Iterator[None]:
    """Checks the outputs among a command's `args`, and watches over them while it runs."""
    names = [each.dest for each in arguments if each.dest in OUTPUTS and each.metavar == "FILE"]
    given = {name: path for name in names if (path := getattr(args, name)) is not None}
    for name, path in given.items():
        files.check_writable(path)
        setattr(args, name, Path(path))  # only now: a Path drops the slash that ends a folder
    outputs = [files.expand(path) for path in given.values() if not files.is_stream(path)]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError(f"Two outputs are both {outputs[0]}. Give each its own name.")
    for source in _inputs(args, arguments):
        for path in outputs:
            if files.is_same_file(source, path):
                raise InputError(
                    f"The output would replace {source}, which this command reads. Choose another "
                    "name."
                )
    with ExitStack() as backups:
        for path in filter(_holds_findings, outputs):
            backups.enter_context(_backed_up(path))
        try:
            yield
        except files.WriteError as error:
            raise InputError(f"{error} {_rescue(error)}") from None


def _inputs(args: argparse.Namespace, arguments: Sequence[argparse.Action]) -> Iterator[Path]:
    for argument in arguments:
        value, shown = getattr(args, argument.dest, None), argument.metavar or argument.dest.upper()
        for name in value if isinstance(value, list) else [value]:
            if argument.dest in OUTPUTS or not isinstance(name, str | Path):
                continue
            if shown in _MODELS:
                yield from _model_files(files.expand(name))
            elif argument.type is Path or (shown in _INPUTS and not built_in_name(name)):
                yield Path(name)


def _model_files(model: Path) -> Iterator[Path]:
    """A model's own files. Results may still be kept in its folder."""
    with suppress(OSError):
        if model.is_dir():
            for path in [*model.glob("*"), *model.glob("*/*")]:
                if any(fnmatch(path.name, pattern) for pattern in _MODEL_FILES):
                    yield path
        elif any(fnmatch(model.name, pattern) for pattern in _WEIGHTS):
            yield from (model, model.with_name("config.json"))


def _holds_findings(path: Path) -> bool:
    """Whether the file is a graph of ours with a name, a note, a verdict or an edit in it."""
    try:
        content = json.loads(files.read_file(path, _GRAPH_BYTES))
        records = [*content["nodes"], *content["edges"]]
        if any(each.get(key) for each in records for key in ("name", "note", "verifications")):
            return True
        records = [content["graph"], *content["graph"].get("groups", ())]
        return any(each.get(key) for each in records for key in _IN_A_REPORT)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


@contextmanager
def _backed_up(path: Path) -> Iterator[None]:
    """The copy is made before the work, and dropped again if the file turns out not to change."""
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    try:
        backup = next(name for name in names if not name.exists() or _equal(name, path))
        if is_new := not backup.exists():
            shutil.copy2(path, backup)
    except OSError as error:
        raise InputError(
            f"{path} holds notes or verdicts, and no backup of it can be made: {error.strerror}. "
            "Choose another name for the output."
        ) from None
    try:
        yield
    finally:
        if not _equal(backup, path):
            print(f"{path} held notes or verdicts. It is kept as {backup}.", file=sys.stderr)
        elif is_new:
            backup.unlink()


def _equal(one: Path, other: Path) -> bool:
    filecmp.clear_cache()  # it goes by size and time, which a quick rewrite may not change
    with suppress(OSError):
        return filecmp.cmp(one, other, shallow=False)
    return False


def _rescue(error: files.WriteError) -> str:
    """Saves the result in the cache folder, or failing that in the temporary one."""
    for folder in (files.cache_folder() / "unwritten", None):
        with suppress(OSError, InputError):
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
            own = Path(tempfile.mkdtemp(prefix="circuits-", dir=folder))
            files.write_file(spare := own / Path(error.path).name, error.data)
            return f"The result is saved as {spare} instead."
    return "The result could not be saved anywhere else either."
