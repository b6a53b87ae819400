"""What one node of a Hugging Face model writes straight to the logits."""

import re

import torch

from tests.support.patched import PatchedRun, layers_of

_DOWN = re.compile(r"(mlp\.c_proj|fc2|dense_4h_to_h|down_proj)$")


def final_norm(hf, stream):
    """Hugging Face's last norm as a linear map of one part, with its scale held."""
    norm = [module for name, module in hf.named_modules() if "norm" in name or "ln_f" in name]
    norm = norm[-1]
    layer = isinstance(norm, torch.nn.LayerNorm)
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    gain = norm.weight + (hf.config.model_type == "gemma2")

    def centre(x):
        return x - x.mean(-1, keepdim=True) if layer else x

    return lambda x: (
        centre(x) * gain / (centre(stream).square().mean(-1, keepdim=True) + eps).sqrt()
    )


def neuron(hf, ids, layer, index):
    """Its value at each token, and its output."""
    modules = dict(layers_of(hf)[layer].named_modules())
    (down,), seen = [module for name, module in modules.items() if _DOWN.search(name)], []
    with down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        hf(torch.tensor([ids]))
    hidden = seen[0].reshape(len(ids), -1)
    output = down(hidden * (torch.arange(hidden.shape[1]) == index)) - down(0 * hidden)
    if post := modules.get("post_feedforward_layernorm"):
        output = output * post(down(hidden)) / down(hidden)
    return hidden[:, index], output


def direct_logits(hf, ids, node):
    """The run's logits before any cap, and the part of them that one node writes."""
    run = PatchedRun(hf, ids)
    stream, head = sum(run.outputs.values()) + run.bias, hf.get_output_embeddings()
    numbers = re.fullmatch(r"L(\d+)N(\d+)", node)
    output = neuron(hf, ids, *map(int, numbers.groups()))[1] if numbers else run.outputs[node]
    return run.logits, final_norm(hf, stream)(output) @ head.weight.T
