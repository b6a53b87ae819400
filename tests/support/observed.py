"""What a Hugging Face model itself computes on a prompt, seen through torch hooks."""

import re
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

_OUTPUT = re.compile(r"\.(\d+)\.(attn\.c_proj|.*out_proj|attention\.dense|self_attn\.o_proj)$")


class _Softmaxes(TorchFunctionMode):
    """Records what goes into each softmax: the scores, capped and masked."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "softmax":
            self.inputs.append(args[0][0].clone())
        return func(*args, **(kwargs or {}))


def output_projections(model):
    """Each layer's `W_O` module, whose input is all heads' z."""
    return [module for name, module in model.named_modules() if _OUTPUT.search(name)]


@torch.no_grad()
def observe(model, ids, edit=lambda layer, z: z):
    """Scores, patterns and z by layer, the logits and each token's loss. `edit` may replace z."""
    seen, n_heads = defaultdict(list), model.config.num_attention_heads

    def hook(module, inputs):
        z = inputs[0][0].unflatten(-1, (n_heads, -1))  # pos, head, d_head
        seen["z"].append(z)
        return edit(len(seen["z"]) - 1, z.clone()).flatten(-2)[None]

    tokens = torch.tensor([list(ids)])
    with ExitStack() as stack:
        for module in output_projections(model):
            stack.enter_context(module.register_forward_pre_hook(hook))
        with _Softmaxes() as softmaxes:
            logits = model(tokens).logits[0]
    return SimpleNamespace(
        scores=softmaxes.inputs,
        patterns=[scores.softmax(-1) for scores in softmaxes.inputs],
        z=seen["z"],
        logits=logits,
        losses=torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:], reduction="none"),
    )
