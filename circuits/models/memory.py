"""Refuses a job that would not fit, before it starts."""

import psutil
import torch

from circuits.core.devices import GB
from circuits.core.errors import InputError


def check_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if needed > (free := free_memory(device)):
        raise InputError(
            f"{what} will not fit: it needs about {needed / GB:.1f} GB of memory, and {device} has "
            f"{free / GB:.1f} GB free. {remedy}"
        )


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
