"""The kernel for AMD processors. It gives the same numbers on any, so it is tested on all."""

import threading

import pytest
import torch

from circuits.engine.pairs import Job, Span
from circuits.scores.small_tiles import in_threads

SPANS = [Span(0, 5, 1), Span(5, 45, 13), Span(45, 48, 25)]


def job_of(d_model, **options):
    factors = torch.randn(25 + 48, 8, d_model, generator=torch.Generator().manual_seed(0))
    return Job(*factors.split([25, 48]), SPANS, 10**9, **options)


@pytest.mark.parametrize("width", [64, 128, 192])
@pytest.mark.parametrize("d_model", [192, 255, 289, 320])
def test_whole_and_ragged_tiles_give_the_squared_norms(d_model, width):
    job = job_of(d_model)
    couplings = torch.einsum("wad,rbd->wrab", job.writers.double(), job.readers.double())

    found = in_threads(job, width)

    for start, stop, count in SPANS:
        expected = couplings[:count, start:stop].square().sum((2, 3))
        torch.testing.assert_close(found[:count, start:stop].double(), expected, rtol=1e-5, atol=0)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    tables = []
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        tables.append(in_threads(job_of(289), 64))

    assert torch.equal(*tables)


def test_stopping_leaves_no_thread_at_work():
    def stop(done):
        raise KeyboardInterrupt

    before = set(threading.enumerate())

    with pytest.raises(KeyboardInterrupt):
        in_threads(job_of(320, report=stop), 64)

    assert set(threading.enumerate()) <= before
