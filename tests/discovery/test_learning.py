"""What makes a step of the search cheap: the sampled KL, and a loop that never waits for a GPU."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import circuits
from circuits.ablation.circuit import full_graph_of
from circuits.ablation.experiment import Experiment
from circuits.core.parts import Part
from circuits.discovery import gates, sampled_kl
from circuits.discovery.evaluator import Evaluator, step_tokens
from circuits.discovery.ranking import as_circuit, main_edges, random_circuit, random_ranking
from circuits.engine.plan import Plan
from circuits.graph.files import graph_bytes
from circuits.tasks.readout import Readout
from tests.support.small_tasks import UNEVEN


@pytest.fixture
def evaluator(small):
    experiment = Experiment(small("llama"), UNEVEN)
    return Evaluator(experiment, full_graph_of(experiment, by_position=True))


@pytest.fixture
def half_the_vocabulary(small, monkeypatch):
    monkeypatch.setattr(sampled_kl, "LEAST_TOKENS", small("llama").arch.d_vocab // 2)
    monkeypatch.setattr(sampled_kl, "TOKENS_A_ROW", 0)


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(gates, "fixed_route", gates.whole_route)


def test_the_sampled_kl_averages_to_the_exact_one(evaluator, half_the_vocabulary):
    (batch,) = evaluator.batches
    estimate = sampled_kl.SampledKL(batch, torch.Generator().manual_seed(0))
    draws = torch.stack([estimate(batch.empty.resid) for _ in range(200)])
    assert draws.std() > 0
    assert float(draws.mean()) == pytest.approx(evaluator.empty_kl, rel=0.03)
    assert float(estimate(batch.clean)) == pytest.approx(0, abs=1e-6)


def test_one_route_for_all_steps_learns_the_same_order(small, paired, monkeypatch):
    experiment = Experiment(small("llama"), paired)
    evaluator = Evaluator(experiment, full_graph_of(experiment, by_position=True))
    shortlist = random_ranking(evaluator.full_graph, 0)[:600]
    sparse = gates.learn_order(evaluator, shortlist, 4)
    as_on_a_gpu(monkeypatch)
    fixed = gates.learn_order(evaluator, shortlist, 4)
    assert not torch.equal(sparse[:100], shortlist[:100])
    assert len({*sparse[:100].tolist()} & {*fixed[:100].tolist()}) >= 98


def test_no_step_waits_for_a_gpu(evaluator, half_the_vocabulary, monkeypatch):
    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            indices = args[1] if name.startswith(("index", "_index_put")) else ()
            masks = isinstance(indices, list) and any(
                each is not None and each.dtype == torch.bool for each in indices
            )
            seen[name] += masks or name in ("_local_scalar_dense", "nonzero", "bincount", "equal")
            return func(*args, **(kwargs or {}))

    as_on_a_gpu(monkeypatch)
    shortlist, counts = random_ranking(evaluator.full_graph, 0)[:300], []
    for steps in (1, 3):
        seen = Counter()
        with Waits():
            gates.learn_order(evaluator, shortlist, steps)
        counts.append(+seen)
    assert counts[0] and counts[0] == counts[1]


def test_a_gpus_step_fills_its_memory_and_no_more():
    def tokens(shape, device):
        return step_tokens(Plan(*shape, 20, torch.device(device), 30 * 10**9), 100)

    gpt2, llama = (12, 12, 768, 64), (32, 32, 4096, 128)
    assert tokens(gpt2, "cpu") == tokens(llama, "cuda") == 100
    assert 3000 < tokens(gpt2, "cuda") < 4000


def test_a_heads_main_edges_are_its_largest_input_and_its_largest_outputs(evaluator):
    sizes = {
        "embed:L0H0:V@place": 5,
        "embed:L0H0:K@END": 4,
        "L0H0:MLP1@place": 1,
        "L0H0:MLP1@END": 2,
        "L0H0:logits@END": 3,
        "MLP1:logits@END": 9,
    }
    full_graph = evaluator.full_graph
    edges = torch.cat([full_graph.circuit([Part.parse(x)]).flatten().nonzero()[0] for x in sizes])
    main = main_edges(full_graph, edges, torch.tensor([*sizes.values()], dtype=torch.float32))
    assert main.tolist() == [True, False, True, False, True, False]


def test_workers_give_the_same_stability(small):
    class Pickling(ThreadPoolExecutor):
        def submit(self, *call):
            return super().submit(*pickle.loads(pickle.dumps(call)))

    model = small("llama")
    task = circuits.make_task(model, "induction", n_prompts=6)
    options = {"edges": 20, "steps": 2, "stability": 2, "cache": False}
    with Pickling(2) as pool:
        here, there = (circuits.report(model, task, executor=x, **options) for x in (None, pool))
    assert here.graph.graph["evidence"]["stable"]["searches"] == 2
    assert graph_bytes(here.graph) == graph_bytes(there.graph)


def test_without_room_for_the_models_logits_the_figures_are_the_same(evaluator, monkeypatch):
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "1e-6")
    monkeypatch.setattr(Readout, "keep_clean", None)
    lean = Evaluator(evaluator.experiment, evaluator.full_graph)
    circuit = as_circuit(lean.full_graph, random_ranking(lean.full_graph, 0)[:900])
    assert lean.judge(circuit).means == pytest.approx(evaluator.judge(circuit).means, abs=1e-5)


@pytest.mark.parametrize("size", [3, 12, 40])
def test_a_random_circuit_is_connected_and_as_large_as_the_one_it_is_compared_with(evaluator, size):
    for seed in range(5):
        drawn = random_circuit(evaluator.full_graph, size, seed)
        assert size <= drawn.sum() <= size + 5
        assert torch.equal(evaluator.full_graph.connected(drawn), drawn)
