"""A folder of small files that is saved as it changes, and keeps in memory what it cannot save."""

import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from circuits.core.errors import InputError
from circuits.core.files import write_file

T = TypeVar("T")


class Folder:
    """Files are named by their paths within it, such as `inputs/1a2b`. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()  # hold it from a read to the write that depends on it
        self.failure: str | None = None  # why the last changes are not on the disk
        self.set_aside: list[str] = []  # a message for each file that could not be read
        self.deleted = False
        self._unsaved: dict[str, bytes] = {}
        self._parsed: dict[str, tuple[int | None, Any]] = {}

    def has(self, name: str) -> bool:
        return name in self._unsaved or self._stamp(name) is not None

    def names(self, subfolder: str) -> list[str]:
        with self.lock:
            saved = (f"{subfolder}/{path.name}" for path in (self.path / subfolder).glob("[!.]*"))
            unsaved = (name for name in self._unsaved if name.startswith(f"{subfolder}/"))
            return sorted(name for name in {*saved, *unsaved} if not name.endswith(".unreadable"))

    def read(self, name: str) -> bytes | None:
        with self.lock:
            try:
                return self._unsaved.get(name) or (self.path / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return self._unsaved.get(name)
            except OSError as error:
                raise InputError(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def load(self, name: str, parse: Callable[[str, bytes], T]) -> T | None:
        """The file, parsed once. It is read again if another server has written it since."""
        with self.lock:
            stamp, known = self._stamp(name), self._parsed.get(name)
            if known and (name in self._unsaved or known[0] == stamp):
                return known[1]
            if (data := self.read(name)) is None:
                return None
            try:
                self._parsed[name] = stamp, parse(str(self.path / name), data)
            except InputError as error:  # never overwritten: it may be from a newer release
                aside = (self.path / name).with_suffix(f".{stamp}.unreadable")
                with suppress(OSError):
                    (self.path / name).replace(aside)
                self.set_aside.append(f"{error} It is set aside as {aside.name}.")
                self._parsed[name] = self._stamp(name), None
            return self._parsed[name][1]

    def write(self, name: str, data: bytes, parsed: object = None) -> None:
        """`parsed` is what `load` would make of the data. Nobody may change it afterwards."""
        with self.lock:
            self._unsaved[name] = data
            self._parsed.pop(name, None)
            if parsed is not None:
                self._parsed[name] = None, parsed
            self.save()

    def save(self) -> None:
        """Writes all that is not on the disk yet, and sets `failure` if that cannot be done."""
        with self.lock:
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
                    if name in self._parsed:
                        self._parsed[name] = self._stamp(name), self._parsed[name][1]

    def delete(self) -> None:
        """A job that is still running cannot bring the folder back."""
        with self.lock:
            try:
                if self.path.exists():
                    shutil.rmtree(self.path)
            except OSError as error:
                raise InputError(f"Cannot delete {self.path}: {error.strerror}.") from None
            self.deleted = True

    def _stamp(self, name: str) -> int | None:
        try:
            return (self.path / name).stat().st_mtime_ns
        except OSError:
            return None
