"""A folder of small files that is saved as it changes, and keeps in memory what it cannot save."""

import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from circuits.core.errors import InputError
from circuits.core.files import write_file

T = TypeVar("T")

UPGRADE = "Upgrade Head Circuits."  # ends the refusal of any file that a newer release wrote


class _Parsed(NamedTuple):
    stamp: tuple[int, ...] | None
    digest: bytes
    value: Any


class Folder:
    """Files are named by their paths within it, such as `inputs/1a2b`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failure: str | None = None  # why the last changes are not on the disk
        self.set_aside: list[str] = []  # a message for each file that could not be read
        self.deleted = False
        self._unsaved: dict[str, bytes] = {}
        self._parsed: dict[str, _Parsed] = {}
        self._threads = threading.RLock()
        self._processes = FileLock(path.with_name(f".{path.name}.lock"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold it from a read to the write that depends on it."""
        with self._threads, ExitStack() as held:
            with suppress(OSError):  # then nothing can be saved either, which `failure` will say
                held.enter_context(self._processes)
            yield

    def has(self, name: str) -> bool:
        return name in self._unsaved or self._stamp(name) is not None

    def names(self, subfolder: str) -> list[str]:
        with self._threads:
            saved = (f"{subfolder}/{path.name}" for path in (self.path / subfolder).glob("[!.]*"))
            unsaved = (name for name in self._unsaved if name.startswith(f"{subfolder}/"))
            return sorted(name for name in {*saved, *unsaved} if not name.endswith(".unreadable"))

    def read(self, name: str) -> bytes | None:
        with self._threads:
            try:
                return self._unsaved.get(name) or (self.path / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return self._unsaved.get(name)
            except OSError as error:
                raise InputError(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def load(self, name: str, parse: Callable[[str, bytes], T]) -> T | None:
        """The file, parsed once. It is read again if another process has written it since.

        A damaged file is set aside. One from a newer release is left alone, and raises each time.
        """
        with self._threads:
            stamp, known = self._stamp(name), self._parsed.get(name)
            # Two quick writes can leave one stamp, so a change must rest on the bytes themselves.
            if known and known.stamp == stamp and not self._processes.is_locked:
                return known.value
            if (data := self.read(name)) is None:
                return None
            digest = hashlib.sha256(data).digest()
            try:
                same = known is not None and known.digest == digest
                value = known.value if known and same else parse(str(self.path / name), data)
            except InputError as error:
                if str(error).endswith(UPGRADE):
                    raise
                aside = (self.path / name).with_suffix(f".{digest.hex()[:8]}.unreadable")
                with suppress(OSError):
                    (self.path / name).replace(aside)
                self.set_aside.append(f"{error} It is set aside as {aside.name}.")
                stamp, value = self._stamp(name), None
            self._parsed[name] = _Parsed(stamp, digest, value)
            return value

    def write(self, name: str, data: bytes, parsed: object = None) -> None:
        """`parsed` is what `load` would make of the data. Nobody may change it afterwards."""
        with self.locked():
            self._unsaved[name] = data
            self._parsed.pop(name, None)
            self.save()
            if parsed is not None:
                digest = hashlib.sha256(data).digest()
                self._parsed[name] = _Parsed(self._stamp(name), digest, parsed)

    def save(self) -> None:
        """Writes all that is not on the disk yet, and sets `failure` if that cannot be done."""
        with self.locked():
            self.failure = None
            for name, data in [] if self.deleted else list(self._unsaved.items()):
                try:
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    write_file(self.path / name, data)
                except OSError as error:
                    self.failure = f"Cannot write {self.path}: {error.strerror}."
                except InputError as error:
                    self.failure = str(error).removesuffix(" Choose another path.")
                else:
                    del self._unsaved[name]

    def delete(self) -> None:
        """A job that is still running cannot bring the folder back."""
        with self.locked():
            try:
                if self.path.exists():
                    shutil.rmtree(self.path)
            except OSError as error:
                raise InputError(f"Cannot delete {self.path}: {error.strerror}.") from None
            self.deleted = True

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        try:
            found = (self.path / name).stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size, found.st_ino
