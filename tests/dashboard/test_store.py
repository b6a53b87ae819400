import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from circuits.dashboard.store import CancelledError, Store

import circuits
from circuits.dashboard import work
from circuits.dashboard.text import sentence
from circuits.graph.build import new_graph


def finished(job):
    assert job.finished.wait(60)
    return job


def test_tabs_share_one_job_and_a_stopped_job_ends():
    store, go = Store(4), threading.Event()
    first = store.start("key", lambda progress: go.wait() and progress("step", 0.5))

    assert store.start("key", lambda _: None) is first
    first.cancelled.set()
    go.set()
    assert isinstance(finished(first).error, CancelledError)


def test_five_models_do_not_pile_up(small_folder):
    store, models = Store(2), []
    for family in ("gpt2", "llama", "opt", "qwen2", "gemma2"):
        job = finished(store.start(family, lambda _, f=family: circuits.load(small_folder(f))))
        models.append(weakref.ref(job.result))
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


def test_verdicts_and_notes_survive_a_restart_and_an_estimate_replaces_no_exact_run():
    key, record = (
        ("L0H0", "L1H0", "K"),
        {"task": "induction", "ablation": "zero", "verdict": "confirmed"},
    )
    work.record_verifications(
        "weights", {key: [record, record | {"exact": False, "verdict": "local"}]}
    )
    work.record_nodes("weights", {"L0H0": {"name": "previous"}})
    work._GRAPHS.clear()

    graph = work.annotated(new_graph({}, [(key, {"excess": 0.1})]), work.recall("weights"))

    assert graph.edges[key] == {"excess": 0.1, "verifications": [record]}
    assert graph.nodes["L0H0"]["name"] == "previous"


@pytest.mark.parametrize(
    "word", ["![x](y)", "**b**", "$x$", "www.example.org", ":smile:", "a@b.co", "<b>"]
)
def test_markup_in_a_message_is_shown_as_code(word):
    assert sentence(f"No such word: {word} (of 1,024).") == f"No such word: ` {word} ` (of 1,024)."
