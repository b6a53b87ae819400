"""The gated run against a plain Hugging Face forward pass with every edge patched by hooks."""

from dataclasses import replace

import pytest
import torch

import circuits
from circuits.ablation.experiment import Experiment
from circuits.discovery.attribution import EAP, EAP_IG, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.engine.weights import map_tensors
from tests.support import circuit_oracle
from tests.support.patched import PatchedRun
from tests.support.small_models import small_model, small_native


def evaluator_of(model, task):
    return Evaluator(Experiment(model, task))


def keys(full_graph, circuit):
    return [full_graph.edge(*cell).key for cell in circuit.nonzero().tolist()]


def random_circuit(full_graph, density, seed=0):
    """With dead ends and nodes that nothing feeds, and at least one path."""
    draws = torch.rand(full_graph.edges.shape, generator=torch.Generator().manual_seed(seed))
    circuit = full_graph.edges & (draws < density)
    circuit[-1, 0] = True
    return circuit


def test_the_oracle_unpatched_is_the_model_and_has_the_same_edges(family, small, paired):
    hf, full_graph = small_model(family).double(), small(family).full_graph
    run = PatchedRun(hf, paired.clean[0])
    expected = hf(torch.tensor([paired.clean[0]])).logits[0]
    torch.testing.assert_close(run.logits, expected, atol=1e-4, rtol=0)
    assert run.edges == set(keys(full_graph, full_graph.edges))


@pytest.mark.parametrize("which", ["paired", "unpaired"])
def test_circuits_match_a_patched_forward_pass(family, small, which, request):
    task, hf = request.getfixturevalue(which), small_model(family).double()
    evaluator = evaluator_of(small(family), task)
    everything, nothing = (
        evaluator.judge(evaluator.full_graph.edges),
        evaluator.judge(evaluator.full_graph.nothing()),
    )
    assert (everything.faithfulness, everything.kl_recovered) == pytest.approx((1, 1), abs=2e-4)
    assert (nothing.faithfulness, nothing.kl_recovered) == (0, 0)
    for density in (0.12, 0.6):
        circuit = random_circuit(evaluator.full_graph, density)
        expected = circuit_oracle.figures(hf, task, set(keys(evaluator.full_graph, circuit)))
        found = evaluator.judge(circuit)
        assert (found.faithfulness, found.kl_recovered) == pytest.approx(expected, 2e-4, 2e-4)


def test_eap_ig_matches_its_definition(family, small, paired):
    task = paired.take([0, 1])
    evaluator = evaluator_of(small(family), task)
    edges = keys(evaluator.full_graph, evaluator.full_graph.edges)
    expected = circuit_oracle.attribution(small_model(family).double(), task, edges, EAP_IG)
    found = attribute(evaluator).metric[evaluator.full_graph.edges]
    assert EAP_IG == (0, 0.2, 0.4, 0.6, 0.8)
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=1e-3)


def test_eap_matches_its_definition_under_mean_ablation(small, unpaired):
    evaluator = evaluator_of(small("llama"), unpaired)
    edges = keys(evaluator.full_graph, evaluator.full_graph.edges)
    expected = circuit_oracle.attribution(small_model("llama").double(), unpaired, edges, [1])
    found = attribute(evaluator, EAP).metric[evaluator.full_graph.edges]
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=1e-3)


def test_gates_of_a_sparse_circuit_have_the_oracles_gradient(family, small, paired):
    task, hf = paired.take([0]), small_model(family).double()
    evaluator = evaluator_of(small(family), task)
    support, (batch,) = (
        evaluator.full_graph.connected(random_circuit(evaluator.full_graph, 0.3)),
        evaluator.batches,
    )
    gates = support * torch.rand(support.shape, generator=torch.Generator().manual_seed(1))
    index = {
        edge: number
        for number, edge in enumerate(keys(evaluator.full_graph, evaluator.full_graph.edges))
    }
    (ablated,), full = circuit_oracle.ablated_outputs(hf, task), PatchedRun(hf, task.clean[0])
    with torch.enable_grad():
        run = batch.run(evaluator.route(support), gates)
        found = run.gradient(batch.readout.measure(batch.read(run.final()), kl=True).kl.sum())[
            support
        ]
        flat = gates[evaluator.full_graph.edges].double().requires_grad_()
        patched = PatchedRun(
            hf, task.clean[0], lambda edge, x: ablated[edge[0]].lerp(x, flat[index[edge]])
        )
        circuit_oracle.kl(task, full.logits, patched.logits).backward(inputs=[flat])
    expected = flat.grad[support[evaluator.full_graph.edges]]
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=1e-3)


def shortformer_logits(weights, prompt, edges, ablated=None):
    """An attention-only model by the textbook, from TransformerLens's own weights."""
    outputs, bias = {"embed": weights.W_E[list(prompt)]}, 0
    positions = weights.W_pos[: len(prompt)]

    def read(target, key, sources):
        kept = (edges is None or (source, target, key) in edges for source in sources)
        return bias + sum(
            (outputs if k else ablated)[s] for s, k in zip(sources, kept, strict=True)
        )

    for layer in range(2):
        sources = list(outputs)
        for head in range(4):
            name, at = f"L{layer}H{head}", (layer, head)
            q = (read(name, "Q", sources) + positions) @ weights.W_Q[at] + weights.b_Q[at]
            k = (read(name, "K", sources) + positions) @ weights.W_K[at] + weights.b_K[at]
            v = read(name, "V", sources) @ weights.W_V[at] + weights.b_V[at]
            z = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            outputs[name] = z @ weights.W_O[at]
        bias = bias + weights.b_O[layer]
    return read("logits", "in", list(outputs)) @ weights.W_U + weights.b_U, outputs


def test_an_attention_only_shortformer_matches_the_textbook(paired):
    native = small_native()
    evaluator = evaluator_of(circuits.load(native, device="cpu"), paired)
    circuit = random_circuit(evaluator.full_graph, 0.6)
    edges, expected = set(keys(evaluator.full_graph, circuit)), []
    for row, (clean, corrupt) in enumerate(zip(paired.clean, paired.corrupt, strict=True)):
        plain, ablated = shortformer_logits(native, corrupt, None)
        torch.testing.assert_close(plain, native(torch.tensor([corrupt]))[0], atol=1e-4, rtol=1e-4)
        logits, _ = shortformer_logits(native, clean, edges, ablated)
        expected.append(float(circuit_oracle.metric(paired, row, logits)))
    assert evaluator.full_graph.n_edges == 12 * 1 + 12 * 5 + 9
    assert evaluator.judge(circuit).metric == pytest.approx(sum(expected) / 3, abs=1e-4)


def test_prompts_give_the_same_in_one_batch_as_alone(small, paired):
    together = evaluator_of(small("mistral"), paired)
    circuit = random_circuit(together.full_graph, 0.5)
    alone = [evaluator_of(small("mistral"), paired.take([row])).judge(circuit) for row in range(3)]
    assert len(together.batches) == 1
    expected = sum(figures.metric for figures in alone) / 3
    assert together.judge(circuit).metric == pytest.approx(expected, abs=1e-5)


def test_a_pair_that_does_not_differ_still_counts(small, paired):
    task = replace(paired, corrupt=(paired.clean[0], *paired.corrupt[1:]))
    evaluator = evaluator_of(small("gpt2"), task)
    circuit = random_circuit(evaluator.full_graph, 0.5)
    edges = set(keys(evaluator.full_graph, circuit))
    expected = circuit_oracle.figures(small_model("gpt2").double(), task, edges)
    found = evaluator.judge(circuit)
    assert (found.faithfulness, found.kl_recovered) == pytest.approx(expected, 2e-4, 2e-4)


def test_bfloat16_weights_give_the_attributions_of_their_float32_copy(small_folder, paired):
    narrow = circuits.load(small_folder("qwen3"), device="cpu", dtype="bfloat16")
    parts = narrow.network
    widened = replace(
        map_tensors(parts, torch.Tensor.float),
        blocks=tuple(map_tensors(block, torch.Tensor.float) for block in parts.blocks),
    )
    found, expected = (
        attribute(evaluator_of(model, paired)).kl
        for model in (narrow, replace(narrow, network=widened))
    )
    assert parts.blocks[0].attention.q.weight.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
def test_cuda_gives_the_cpus_numbers(family, small, small_folder, paired, unpaired):
    on_gpu = circuits.load(small_folder(family), device="cuda")
    for task in (paired, unpaired):
        cpu, gpu = evaluator_of(small(family), task), evaluator_of(on_gpu, task)
        circuit = random_circuit(cpu.full_graph, 0.3)
        assert gpu.judge(circuit).metric == pytest.approx(cpu.judge(circuit).metric, abs=1e-4)
        torch.testing.assert_close(attribute(gpu).kl, attribute(cpu).kl, atol=1e-4, rtol=1e-3)
    for options in ({"by": "head"}, {"by": "residual"}, {"edge": "L0H1:L1H3:K"}):
        expected, found = (
            circuits.patch_activations(model, paired, **options).frame()["effect"].tolist()
            for model in (small(family), on_gpu)
        )
        assert found == pytest.approx(expected, abs=1e-4)
    assert circuits.discover(on_gpu, paired, steps=3).kl_recovered >= 0.8
