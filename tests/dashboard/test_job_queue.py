import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import circuits
from circuits.dashboard.job_queue import MAX_RUNNING, MAX_WAITING, JobQueue
from circuits.dashboard.text import sentence


def finished(job):
    assert job.finished.wait(60)
    return job


def test_tabs_share_one_job_and_a_stopped_job_ends():
    queue, go = JobQueue(), threading.Event()
    first = queue.start("key", "title", lambda progress: go.wait() and progress("step", 0.5))

    assert queue.start("key", "title", lambda _: None) is first
    queue.stop(first)
    go.set()
    assert finished(first).stopped and queue.active() == []


def test_jobs_past_the_limit_wait_and_then_are_refused():
    queue, go, ran = JobQueue(), threading.Event(), []
    jobs = [
        queue.start(n, "title", lambda _, n=n: go.wait() and ran.append(n))
        for n in range(MAX_RUNNING + MAX_WAITING)
    ]
    assert [job.waiting for job in jobs] == [False] * MAX_RUNNING + [True] * MAX_WAITING
    with pytest.raises(circuits.InputError, match="Stop one"):
        queue.start("one more", "title", print)
    assert finished(queue.start("page", "title", lambda _: 7, asked=False)).result == 7

    queue.stop(jobs[-1])
    go.set()

    assert [finished(job).stopped for job in jobs] == [False] * 7 + [True]
    assert sorted(ran) == list(range(7))


def test_five_models_do_not_pile_up(small_folder):
    queue, models = JobQueue(), []
    for family in ("gpt2", "llama", "opt", "qwen2", "gemma2"):
        job = queue.start(
            family, "", lambda _, f=family: circuits.load(small_folder(f)), size="model"
        )
        models.append(weakref.ref(finished(job).result))
    gc.collect()
    assert [model() is not None for model in models] == [False, False, False, True, True]


def test_four_threads_on_one_model_get_the_numbers_of_one(small):
    def job(head):
        edge = circuits.verify(small("gemma2"), f"L0H{head}:L2H1:K").effect
        return edge, circuits.sweep(small("gemma2"), seed=head, exact=2, cache=False).frame()[
            "effect"
        ].tolist()

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(job, range(4)))

    for (edge, every), (own_edge, own_every) in zip(together, map(job, range(4)), strict=True):
        assert [edge, *every] == pytest.approx([own_edge, *own_every], abs=1e-6)


@pytest.mark.parametrize(
    "word", ["![x](y)", "**b**", "$x$", "www.example.org", ":smile:", "a@b.co", "<b>"]
)
def test_markup_in_a_message_is_shown_as_code(word):
    assert sentence(f"No such word: {word} (of 1,024).") == f"No such word: ` {word} ` (of 1,024)."
