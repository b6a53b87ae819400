"""The tiled form of the Frobenius score, for AMD processors that have AVX-512.

On those, torch's batched products leave AVX-512 unused. NumPy's OpenBLAS uses it, with kernels for
small matrices that copy nothing and stay on the calling thread. So each thread takes whole tiles,
and every product is kept within the limits of those kernels.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from jaxtyping import Float

from circuits.engine import pairs

Factors = Float[np.ndarray, "_head d_head d_model"]
Tiles = Float[np.ndarray, "_head column row"]

_MOST_WORK = 10**6  # multiplications in a product that OpenBLAS counts as small
_HEIGHT, _WIDTHS = 64, (192, 128, 64)  # of a tile
_WRITERS, _READERS, _COLUMNS = 12, 36, 32  # of tiles, in one inner product
_CACHE_BYTES = 32 * 2**20  # that all threads' tiles must fit in


def tiled_squares(job: pairs.Job) -> pairs.Table:
    """`pairs.tiled_squares`, by this kernel where it applies and is the faster."""
    count, m, d = job.writers.shape
    if job.writers.is_cpu and not job.fast and _suits_this_machine():
        column_bytes = 4 * _HEIGHT * (count + _READERS) * torch.get_num_threads()
        room = min(job.scratch, _CACHE_BYTES) // column_bytes
        for width in _WIDTHS:
            if width <= min(d, _MOST_WORK // (_HEIGHT * m), room):
                return in_threads(job, width)
    return pairs.tiled_squares(job)


@cache
def _suits_this_machine() -> bool:
    processor = torch.cpu.get_capabilities()
    library = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    amd = processor.get("sse4a")  # no other maker has it
    return bool(amd and processor.get("avx512_f") and library == "scipy-openblas")


def in_threads(job: pairs.Job, width: int) -> pairs.Table:
    """The tiles are added up in order, so the number of threads does not change the sum."""
    ours, theirs, d = job.writers.numpy(), job.readers.numpy(), job.writers.shape[-1]
    rounded_up = len(ours) + -len(ours) % _WRITERS
    own, cores = threading.local(), torch.get_num_threads()
    # Torch aligns them, and this thread has freed memory that they can reuse.
    rooms = [job.writers.new_zeros(rounded_up + _READERS, width, _HEIGHT) for _ in range(cores)]

    def begin() -> None:
        own.tiles = rooms.pop().numpy()

    def one_tile(corner: tuple[int, int]) -> Float[np.ndarray, "writer reader"]:
        written, read = np.split(own.tiles, [rounded_up])
        columns = _build(ours, *corner, written)
        if corner[0] == corner[1]:
            written[:, :_HEIGHT] /= 2
        table = np.zeros((len(ours), len(theirs)), np.float32)
        for start, stop, count in job.spans:
            blocks = written[: count + -count % _WRITERS, :columns]
            for first in range(start, stop, _READERS):
                some = theirs[first : min(first + _READERS, stop)]
                _build(some, *corner, read)
                products = _inner_products(blocks, read[: len(some), :columns])
                table[:count, first : first + len(some)] = products[:count]
        return table

    corners = [(top, left) for top in range(0, d, _HEIGHT) for left in range(top, d, width)]
    total = np.zeros((len(ours), len(theirs)), np.float32)
    threads = ThreadPoolExecutor(cores, initializer=begin)
    try:
        for index, table in enumerate(threads.map(one_tile, corners)):
            job.report(index / len(corners))
            total += table
    finally:
        threads.shutdown(cancel_futures=True)
    return torch.from_numpy(2 * total)


def _build(factors: Factors, top: int, left: int, out: Tiles) -> int:
    """One tile of each head's `FᵀF`. Returns its columns, filled out with zeros at the edge."""
    rows, columns = factors[..., top : top + _HEIGHT], factors[..., left : left + out.shape[1]]
    height, width = rows.shape[-1], columns.shape[-1]
    filled = width + -width % _COLUMNS
    if (height, width) != (_HEIGHT, filled):
        out[:, :filled] = 0
    np.matmul(columns.mT, rows, out=out[: len(factors), :width, :height])
    return filled


def _inner_products(written: Tiles, read: Tiles) -> Float[np.ndarray, "_writer _reader"]:
    cells = _COLUMNS * _HEIGHT
    left = written.reshape(len(written) // _WRITERS, _WRITERS, -1, cells).transpose(2, 0, 1, 3)
    right = read.reshape(len(read), 1, -1, cells).transpose(2, 1, 3, 0)
    return (left @ right).sum(0).reshape(len(written), len(read))
