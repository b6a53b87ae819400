"""Finds a named model: a folder as it is, or a hub repository, downloaded once.

`name@revision` names a branch, such as one of Pythia's training steps. A model that is already
downloaded is used without asking the hub.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import huggingface_hub as hf

from circuits.core.errors import InputError, first_line
from circuits.core.files import expand
from circuits.core.progress import portion, report_progress, track
from circuits.models.downloads import in_background, watched
from circuits.models.folders import WEIGHT_FILES, Location, read_config, weight_files
from circuits.models.presets import full_name
from circuits.models.twin import certify_config
from circuits.models.vocabulary import GENERATION_FILE, TOKENIZER_FILES

TIMEOUT = 15
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_CONFIGS = ("config.json", "adapter_config.json")
_TEXT_FILES = ("*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "*.jinja")
_WEIGHTS = (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*",))
_REFUSALS = {
    401: "the hub does not accept your token. Run `hf auth login` again, and check HF_TOKEN.",
    403: "your token may not read it. In the token's settings on huggingface.co, allow it to read "
    "gated repositories, or run `hf auth login` with another.",
    429: "the hub has had too many requests from you. Wait a few minutes; after `hf auth login` "
    "it allows more.",
}


def locate(name: str) -> Location:
    found = find_local(name)
    if found is not None and (is_folder(name) or has_tokenizer(found.folder)):
        return found
    check_name(name)
    try:
        return _download(name)
    except InputError:
        if found is None:
            raise
        return found  # its weights are here, and only its tokenizer is out of reach


def find_local(name: str) -> Location | None:
    """The model, if using it needs no download."""
    if is_folder(name):
        path = expand(name)
        return Location(str(path.resolve()), path)
    if not _REPOSITORY.fullmatch(name):
        return None
    typed, revision = split_revision(name)
    for repository in (full_name(typed), typed):
        try:
            config = hf.try_to_load_from_cache(repository, "config.json", revision=revision)
            if isinstance(config, str):
                location = Location(_recorded_name(name), Path(config).parent)
                weight_files(location)
                return location
        except ValueError:  # an invalid name, or a download that did not finish
            continue
    return None


def check_name(name: str) -> None:
    if not _REPOSITORY.fullmatch(name):
        raise InputError(
            f"There is no folder {name!r}, and it is not a hub name. Check the path, or give a "
            "name such as gpt2 or EleutherAI/pythia-70m."
        )


def is_folder(name: str) -> bool:
    return os.path.isdir(expand(name))  # noqa: PTH112 (this one never raises)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def locate_tokenizer(name: str) -> Path:
    """The folder of a hub repository's tokenizer, fetched without the repository's weights."""
    with hub_errors(name):
        cached = hf.try_to_load_from_cache(full_name(name), TOKENIZER_FILES[0])
    if isinstance(cached, str):
        return Path(cached).parent
    files = _matching(list_files(name), _TEXT_FILES)
    if not files:
        raise InputError(f"{name} holds no tokenizer.")
    # The file that marks it as downloaded comes last.
    files.sort(key=lambda file: file == TOKENIZER_FILES[0])
    return [download_file(name, file) for file in files][0].parent


def list_revisions(name: str) -> dict[str, str]:
    """Each branch's and tag's commit, by its name."""
    with hub_errors(name):  # this request takes no timeout
        refs = in_background(partial(hf.list_repo_refs, full_name(name))).result(TIMEOUT)
    return {ref.name: ref.target_commit for ref in [*refs.tags, *refs.branches]}


def downloaded_revisions(name: str) -> dict[str, str]:
    """The same, of those that are in the hub's cache on this machine."""
    try:  # where downloads go now: the scanner's own default is fixed when it is imported
        cached = hf.scan_cache_dir(hf.constants.HF_HUB_CACHE).repos
    except hf.errors.CacheNotFound:
        return {}
    found = [repo for repo in cached if repo.repo_id == full_name(name)]
    return {ref: revision.commit_hash for repo in found for ref, revision in repo.refs.items()}


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, revision or None


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns a failed request into a message with its cause and remedy."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's HTTP client has its own errors, outside OSError
        # A download that is refused is reported as a file missing from the cache.
        hidden = isinstance(error, hf.errors.LocalEntryNotFoundError) and error.__cause__
        raise InputError(_explain(name, hidden or error)) from error


def _explain(name: str, error: BaseException) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    unknown = isinstance(error, hf.errors.RepositoryNotFoundError | hf.errors.HFValidationError)
    if isinstance(error, hf.errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if isinstance(error, hf.errors.RevisionNotFoundError):
        return f"{name}: the hub has no such revision. Check what follows @."
    if unknown or status == 404:
        return (
            f"{name} was not found: it is neither a folder nor a model that the hub lets you "
            "read. Check the spelling; for a private model, run `hf auth login`."
        )
    if status is not None:
        return f"{name}: " + _REFUSALS.get(
            status, f"the hub failed with status {status}. Try later."
        )
    if "Timeout" in type(error).__name__:  # whichever HTTP client the hub's library uses
        return f"{name}: the hub timed out. Check the network, and try again later."
    return (
        f"{name} could not be downloaded ({first_line(error)}). Check the network and the "
        "disk, or use a local folder or the model toy, which need no network."
    )


def download_file(name: str, filename: str) -> Path:
    """Whatever the progress callback raises stops the download, and reaches the caller as it is."""
    repository, revision = split_revision(_recorded_name(name))
    report = partial(report_progress, f"Downloading {filename}")
    report(0.0)
    result = watched(partial(hf.hf_hub_download, repository, filename, revision=revision), report)
    with hub_errors(name):
        path = Path(result.result())
    report(1.0)
    return path


def list_files(name: str) -> list[str]:
    repository, revision = split_revision(_recorded_name(name))
    with hub_errors(name):
        info = hf.model_info(repository, revision=revision, timeout=TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def _recorded_name(name: str) -> str:
    repository, at, revision = name.partition("@")
    return full_name(repository) + at + revision


def _matching(files: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [file for file in files if "/" not in file and any(fnmatch(file, p) for p in patterns)]


def _download(name: str) -> Location:
    files = list_files(name)
    if split_revision(name)[1] and any(f"{whole}.index.json" in files for whole in WEIGHT_FILES):
        # Beside a step's shards, the single file is often the final model's.
        files = [file for file in files if file not in WEIGHT_FILES]
    matching = partial(_matching, files)
    with portion(0, 0):
        configs = [download_file(name, file) for file in matching(_CONFIGS)]
    if not configs:
        raise InputError(f"{name} has no config.json, so it is not a transformers model.")
    location = Location(_recorded_name(name), configs[0].parent)
    certify_config(location.name, read_config(location))
    for file in matching((*_TEXT_FILES, GENERATION_FILE)):
        with portion(0, 0):
            download_file(name, file)
    weights = matching(_WEIGHTS[0]) or matching(_WEIGHTS[1])
    for file in track(weights):
        download_file(name, file)
    return location
