"""The loop's contract with its source, and the settings that every verb runs under."""

import subprocess
import sys
import threading
import weakref
from copy import copy

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import circuits
from circuits import InputError
from circuits.core import cache
from circuits.core.devices import analysis_mode
from circuits.engine.loop import Pass, forward, run
from tests.support.released_outputs import numbers, verbs
from tests.support.small_models import byte_tokenizer, small_model


def test_every_batch_passes_a_layer_before_the_next_is_asked_for(small):
    network, asked = small("llama").network, []

    class OneAtATime:
        n_layers = network.n_layers

        def block(self, layer):
            assert all(held() is None for _, held in asked)
            block = copy(network.blocks[layer])
            asked.append((layer, weakref.ref(block)))
            return block

    batches = torch.arange(12).view(2, 6), torch.arange(9).view(1, 9)
    passes = [Pass(network.embedding(tokens)) for tokens in batches]
    run(OneAtATime(), passes)
    assert [layer for layer, _ in asked] == [0, 1, 2]
    for done, tokens in zip(passes, batches, strict=True):
        assert torch.equal(done.resid, forward(network, tokens).resid)


def test_overlapping_verbs_keep_float32_and_give_the_callers_setting_back(small):
    model, seen = small("gpt2"), set()
    started, first_done = threading.Event(), threading.Event()

    def slow(*_):
        started.set()
        first_done.wait(30)
        seen.add(torch.get_float32_matmul_precision())

    def quick(*_):
        if not started.is_set():
            second.start()
            started.wait(30)

    second = threading.Thread(target=lambda: circuits.ablate(model, "L0H0", progress=slow))
    torch.set_float32_matmul_precision("medium")
    try:
        circuits.ablate(model, "L0H0", progress=quick)
        first_done.set()
        second.join()
        assert seen == {"highest"}
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")


_LEVELS = [torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul]
_LEVELS += [torch.backends.mkldnn.matmul]


@pytest.mark.parametrize("older", ["highest", "high"])
@pytest.mark.parametrize("level", range(len(_LEVELS)))
def test_the_callers_precision_comes_back_exactly_as_it_was_set(older, level):
    def after(work):
        """The settings, then how they read once the level is cleared: an inherited one moves."""
        torch.set_float32_matmul_precision(older)
        for each in _LEVELS:
            each.fp32_precision = "tf32" if each is _LEVELS[level] else "none"
        work()
        seen = [each.fp32_precision for each in _LEVELS]
        _LEVELS[level].fp32_precision = "none"
        return seen, [x.fp32_precision for x in _LEVELS], torch.get_float32_matmul_precision()

    @analysis_mode()
    def verb():
        assert {each.fp32_precision for each in _LEVELS} <= {"none", "ieee"}

    try:
        assert after(verb) == after(lambda: None)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_callers_default_dtype_changes_no_result(small, small_folder, dtype):
    expected = {name: numbers(verb())[0] for name, verb in verbs(small("qwen3")).items()}
    cache.clear()
    torch.set_default_dtype(dtype)
    try:
        model = circuits.load(small_folder("qwen3"), device="cpu")
        found = {name: numbers(verb())[0] for name, verb in verbs(model).items()}
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-6, rtol=1e-6)


def test_loading_draws_no_random_numbers(small_folder):
    for source in (small_model("gpt2"), small_folder("gpt2")):
        before = torch.get_rng_state()
        circuits.load(source, device="cpu")
        assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"device": "cuda:1"}, {"tokenizer": byte_tokenizer()}]
)
def test_a_loaded_model_refuses_what_it_would_ignore(small, options):
    with pytest.raises(InputError):
        circuits.load(small("gpt2"), **options)
    assert circuits.load(small("gpt2"), dtype="float32", device="cpu") is small("gpt2")


def test_a_change_to_the_code_leaves_no_stale_result(tmp_path, monkeypatch):
    kernel = tmp_path / "engine" / "pairs.py"
    kernel.parent.mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "core" / "cache.py"))
    monkeypatch.setattr(cache, "code_key", cache.code_key.__wrapped__)
    found = []
    for number, source in enumerate(["a", "a", "b"]):
        kernel.write_text(source)
        found.append(cache.cached("key", lambda number=number: {"run": number})["run"])
    assert found == [0, 0, 2]


@pytest.mark.real
def test_a_task_of_another_tokenizer_is_refused_and_one_of_the_same_is_run(real):
    task = circuits.make_task(real("distilgpt2"), [{"clean": "The cat sat on the mat"}])
    for verb in (circuits.verify, circuits.ablate):
        with pytest.raises(InputError, match="whose tokenizer is not"):
            verb(real("pythia-70m"), "L2H1:L3H6:K", task)
    for verb in (circuits.sweep, circuits.discover, circuits.check_task):
        with pytest.raises(InputError, match="whose tokenizer is not"):
            verb(real("pythia-70m"), task)
    own = circuits.verify(real("pythia-70m"), "L2H1:L3H6:K", ["The cat sat on the mat"])
    assert own.metric_clean == pytest.approx(-5.384, abs=2e-3)
    assert circuits.ablate(real("gpt2"), "L0H0", task).kl > 0


def test_analysis_imports_no_chart_library():
    names = "load score verify sweep verify_graph ablate discover head_roles activations timeline"
    code = f"import sys, circuits; [getattr(circuits, n) for n in {names.split()}]; "
    subprocess.run([sys.executable, "-c", code + "assert 'altair' not in sys.modules"], check=True)


def test_a_first_sweep_spends_no_time_importing_sympy(small_folder):
    circuits.load(small_folder("gpt2"), device="cpu")  # certifying imports it, but only once
    code = (
        "import sys, circuits; circuits.sweep(circuits.load(sys.argv[1], device='cpu'), exact=1); "
        "assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, small_folder("gpt2")], check=True)


def test_results_show_themselves_in_a_notebook_with_text_as_text(small):
    model = small("gpt2")
    task = circuits.make_task(model, ["<b>bold</b> $x$", "plain"])
    found = circuits.discover(model, task, edges=3, steps=0, baselines=False)
    shown = [model, task, found, circuits.score(model), circuits.verify(model, "embed:MLP0", task)]
    shown += [circuits.ablate(model, "L0H0", task), circuits.activations(model, task, "L0H0")]
    shown += [circuits.attention(model, "<b>bold</b>"), circuits.head_roles(model)]
    for result in shown:
        assert getattr(circuits, type(result).__name__) is type(result)
        assert "<b>" not in (page := result._repr_html_()) and "<p" in page


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.size = max(self.size, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("kind", ["gpt_neox", "mistral", "gemma2"])
def test_no_tensor_of_an_ablation_is_as_large_as_a_long_prompts_pattern(kind, monkeypatch):
    model, length = circuits.load(small_model(kind, max_position_embeddings=1000)), 1000
    clean = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    corrupt = [*clean[:300], 0, *clean[301:]]  # so the ablated run is of a window
    task = circuits.make_task(model, [{"clean": clean, "corrupt": corrupt}])
    whole = circuits.ablate(model, ["L0H1", "L1H0:L2H2:K"], task).frame()

    monkeypatch.setattr("circuits.engine.attention._CELLS", 2**15)
    with Largest() as largest:
        in_parts = circuits.ablate(model, ["L0H1", "L1H0:L2H2:K"], task).frame()

    assert largest.size < length**2
    pd.testing.assert_frame_equal(in_parts, whole, atol=1e-5)
