"""Where a model's layers are kept: on one device, on several, or in its files."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from circuits.core.devices import choose_devices, describe_device
from circuits.core.errors import check_choice
from circuits.engine.loop import Fetched, Network
from circuits.engine.weights import Block, map_tensors, widen
from circuits.models import memory
from circuits.models.assembly import Parts

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
PRECISIONS = ("float32", "fast")
_FOR_WEIGHTS = 0.8  # of the free memory: the rest is for running them


def choose_dtype(name: str | torch.dtype) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return DTYPES[name]


@dataclass(frozen=True)
class Placement:
    devices: tuple[torch.device, ...]  # activations stay on the first
    dtype: torch.dtype = torch.float32  # what the weights are rounded to
    stream: bool | None = None  # None until it is known whether the model fits
    precision: str = "float32"

    @classmethod
    def of(
        cls,
        device: Any = None,
        dtype: Any = None,
        stream: bool | None = None,
        precision: str | None = None,
    ) -> "Placement":
        precision = precision or "float32"
        check_choice("precision", precision, PRECISIONS)
        return cls(choose_devices(device), choose_dtype(dtype or "float32"), stream, precision)

    def __str__(self) -> str:
        devices = " and ".join(map(describe_device, self.devices))
        streamed, fast = ", streamed from its files", ", in fast precision"
        return devices + streamed * bool(self.stream) + fast * (self.precision == "fast")

    @property
    def built_on(self) -> torch.device:
        """Where a library may build the whole model."""
        return self.devices[0] if len(self.devices) == 1 else torch.device("cpu")

    def options(self) -> dict[str, Any]:
        """What `load` takes on a worker, which chooses its own device and knows its own memory."""
        return {"dtype": self.dtype, "stream": self.stream or None, "precision": self.precision}


def fit(
    name: str, asked: Placement, n_parameters: int, stored_bytes: int, n_layers: int
) -> tuple[Placement, bool]:
    """Settles whether to stream, and whether there is room to widen 16-bit weights beforehand.

    Neither changes a number: a matrix that is not widened then is widened where it is used.
    """
    room = _FOR_WEIGHTS * sum(map(memory.free_memory, set(asked.devices)))
    wide = n_parameters * asked.dtype.itemsize
    narrow = min(wide, stored_bytes)
    if not (narrow > room if asked.stream is None else asked.stream):
        if len(asked.devices) == 1:
            remedy = "Stream it: that is the default for a model that does not fit."
            memory.check_free(narrow, asked.devices[0], name, remedy)
        return replace(asked, stream=False), asked.dtype == torch.float32 and wide <= room
    what, remedy = f"Even a layer at a time, {name}", "Free some memory, or use a smaller model."
    memory.check_free(2 * narrow // n_layers, asked.devices[0], what, remedy)
    return replace(asked, devices=asked.devices[:1], stream=True), False


def place(read: Callable[[], Parts], placement: Placement, widened: bool) -> Network:
    """`read` opens a checkpoint's files afresh, so the host holds one layer of them at most."""
    parts, home, resident = read(), placement.devices[0], not placement.stream
    n_layers = parts.arch.n_layers

    def move(tensor: Tensor, device: torch.device = home) -> Tensor:
        moved = widen(tensor.to(device)) if widened else tensor.to(device)
        return moved.clone() if resident and moved is tensor else moved  # the file may change

    def block(layer: int, device: torch.device = home) -> Block:
        return map_tensors(read().block(layer), lambda tensor: move(tensor, device))

    once = cache(move)  # a tied unembedding stays the embedding's own tensor
    embedding, unembedding = map_tensors((parts.embedding(), parts.unembedding()), once)
    if not resident:
        return Network(embedding, Fetched(block, n_layers), unembedding)
    blocks = [block(*each) for each in enumerate(_owners(placement.devices, n_layers))]
    return Network(embedding, _reachable(blocks, placement.devices), unembedding)


def spread(network: Network, devices: Sequence[torch.device]) -> Network:
    """The same, from a model that was built on the host."""
    owners = zip(network.blocks, _owners(devices, network.n_layers), strict=True)
    blocks = _reachable([_on(block, device) for block, device in owners], devices)
    return Network(_on(network.embedding, devices[0]), blocks, _on(network.unembedding, devices[0]))


def _owners(devices: Sequence[torch.device], n_layers: int) -> list[torch.device]:
    """By free memory. The first device takes less, since it also holds the activations."""
    rooms = [float(memory.free_memory(device)) for device in devices]
    rooms[0] *= _FOR_WEIGHTS
    ends = list(accumulate(rooms))
    middles = ((layer + 0.5) / n_layers * ends[-1] for layer in range(n_layers))
    return [devices[bisect_right(ends[:-1], middle)] for middle in middles]


def _reachable(blocks: Sequence[Block], devices: Sequence[torch.device]) -> Sequence[Block]:
    """An MLP runs where it is kept. The heads, which analyses take apart, come to the first."""
    if len(devices) == 1:
        return tuple(blocks)

    def fetch(layer: int) -> Block:
        return replace(blocks[layer], attention=_on(blocks[layer].attention, devices[0]))

    return Fetched(fetch, len(blocks))


def _on(part: Any, device: torch.device) -> Any:
    return map_tensors(part, lambda tensor: tensor.to(device))
