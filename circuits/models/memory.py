"""How much memory a job may use. One that cannot fit is refused before it starts.

Free memory is the least that any limit leaves: the machine's, a container's or a scheduler's
control group, a SLURM job's request, and `ulimit -v`.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from circuits.core.devices import GB, gigabytes_setting
from circuits.core.errors import NotEnoughMemoryError

SETTING = "CIRCUITS_MEMORY_GB"
RUN_BUDGET = 2 * GB
_OF_FREE = 0.8
_NEVER_REFUSED = GB // 2  # a setting below this asks for small batches, not for a refusal
_OUT_OF_MEMORY = (
    *("allocate memory", "bad_alloc", "backend out of memory"),
    *("not enough memory", "bad allocation", "paging file is too small"),  # on Windows
)
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_GROUP_FILES = {  # by controller, for versions 2 and 1: the limit, the use, and a prefix of counts
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def memory_budget(device: torch.device, cpu_default: int = RUN_BUDGET) -> int:
    """The bytes that one job may work in, beyond the model: the setting, if that much is free."""
    free = free_memory(device)
    default = free // 2 if device.type == "cuda" else cpu_default
    return min(gigabytes_setting(SETTING, default / GB), int(_OF_FREE * free))


def check_memory(
    needed: int, device: torch.device, what: str, remedy: str, cpu_default: int | None = None
) -> None:
    """Refuses working memory that cannot be split up, if it passes the setting or what is free.

    With nothing set it may take all that is free, or on the CPU, `cpu_default` if that is given.
    """
    check_free(needed, device, what, remedy)
    if os.environ.get(SETTING) or (cpu_default is not None and device.type != "cuda"):
        allowed = gigabytes_setting(SETTING, (cpu_default or 0) / GB)
        if needed > max(allowed, _NEVER_REFUSED):
            enough = math.ceil(needed / GB)
            raise NotEnoughMemoryError(
                f"{what} will not fit: it needs about {needed / GB:.1f} GB of memory, and the "
                f"memory setting is {allowed / GB:g} GB. Allow more, with --memory {enough} or "
                f"{SETTING}={enough}. {remedy.replace('Use ', 'Or use ', 1)}"
            )


def check_free(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if needed > (free := free_memory(device)):
        raise NotEnoughMemoryError(
            f"{what} will not fit: it needs about {needed / GB:.1f} GB of memory, and {device} has "
            f"{free / GB:.1f} GB free. {remedy}"
        )


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return max(0, min([psutil.virtual_memory().available, *_in_groups(), *_in_process()]))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain `RuntimeError`, in the words of the system's allocator."""
    worded = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return worded or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _in_groups() -> Iterator[int]:
    """The room in this process's control group and in each one above it. Only Linux has them."""
    lines = _OWN_GROUPS.read_text("utf-8", "replace").splitlines() if _OWN_GROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _GROUP_FILES:
            continue
        limit, used, prefix = _GROUP_FILES[controller]
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            folder = _GROUPS / controller / group
            with suppress(
                OSError, ValueError
            ):  # a container hides the group, or its limit is "max"
                room = int((folder / limit).read_bytes()) - int((folder / used).read_bytes())
                yield room + _reclaimable(folder, prefix)


def _reclaimable(group: Path, prefix: str) -> int:
    """Cached files count as used, but the system drops them before it kills anything."""
    with suppress(OSError):
        counts = dict(map(str.split, (group / "memory.stat").read_text("ascii").splitlines()))
        return sum(int(counts.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
    return 0


def _in_process() -> Iterator[int]:
    """Some clusters enforce a job's request by watching it, without a control group."""
    process = psutil.Process()
    with suppress(KeyError, ValueError):
        megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
            int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"])
        )
        if megabytes:
            yield megabytes * 2**20 - process.memory_info().rss
    if hasattr(psutil, "RLIMIT_AS"):
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms
