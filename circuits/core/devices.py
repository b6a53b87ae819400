"""Which device does the work, in what precision, and within how much memory."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import torch

from circuits.core.errors import InputError
from circuits.core.progress import takes_progress

T = TypeVar("T")
P = ParamSpec("P")
GB = 10**9


def choose_devices(names: str | torch.device | None = None) -> tuple[torch.device, ...]:
    """Names with commas between, or `CIRCUITS_DEVICE`; else CUDA if present, else the CPU."""
    names = names or os.environ.get("CIRCUITS_DEVICE") or "auto"
    if not isinstance(names, str):
        return (_one_device(names),)
    return tuple(_one_device(name.strip()) for name in names.split(","))


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """For work that needs only one: the first."""
    return choose_devices(name)[0]


def _one_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda, cuda:0,cuda:1 or mps.") from None
    present = {
        "cpu": True,
        "cuda": (device.index or 0) < torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
    }
    if not present.get(device.type, False):
        raise InputError(
            f"The device {str(device)!r} is not available on this machine with this build of "
            "torch. Use the device cpu, or leave the device out."
        )
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """A float64 copy, for small ill-conditioned steps. MPS has no float64: those use the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def gigabytes_setting(variable: str, default: float) -> int:
    text = os.environ.get(variable) or str(default)
    try:
        if 0 <= float(text) < math.inf:
            return int(float(text) * GB)
    except ValueError:
        pass
    raise InputError(f"{variable} is {text!r}. Set it to a number of gigabytes, such as 2.")


def halving(budget: int) -> Iterator[int]:
    """Ever smaller budgets, to try in turn while the device runs out of memory."""
    for step in range(8):
        yield budget >> step
        torch.cuda.empty_cache()
    raise InputError(
        "The device ran out of memory even on the smallest chunks. Use shorter prompts, "
        "--stream, the dtype bfloat16, or the device cpu."
    )


def shrinking(work: Callable[[int], T], budget: int) -> T:
    """Runs `work(budget)`, halving the budget each time the device runs out of memory."""
    budgets = halving(budget)
    while True:
        with suppress(torch.OutOfMemoryError):
            return work(next(budgets))


class _Float32:
    """Torch keeps these settings for the whole process. So the first verb to start, in any thread,
    sets them aside, and the last to finish puts them back."""

    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._running:
                self._set_aside()
            self._running += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                self._restore.close()

    def _set_aside(self) -> None:
        self._restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # A setting that is "none" reads as the one above it. So each is read once those are clear.
        backends: Any = torch.backends
        levels = (
            backends,
            backends.cudnn,
            backends.mkldnn,
            backends.cuda.matmul,
            backends.mkldnn.matmul,
        )
        for level in levels:
            self._restore.callback(_set_precision, level, level.fp32_precision)
            _set_precision(level, "none")
        if (older := torch.get_float32_matmul_precision()) != "highest":
            self._restore.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")


def _set_precision(level: Any, value: str) -> None:
    if level is torch.backends.mkldnn:  # whose attribute would set the level above it
        level.set_flags(_fp32_precision=value)
    else:
        level.fp32_precision = value


_FLOAT32 = _Float32()

# glibc hands freed memory back at once, until it has seen a block this large freed. Without this,
# a first sweep spends a sixth of its time being given the same pages again.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


@contextmanager
def analysis_mode() -> Iterator[None]:
    """True float32 and no gradients, whatever the caller has set. Also works as a decorator."""
    with (
        _FLOAT32,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def verb(function: Callable[P, T]) -> Callable[P, T]:
    """A public function that computes: in `analysis_mode`, and reporting to its `progress`."""
    return takes_progress(analysis_mode()(function))
