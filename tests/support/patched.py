"""A plain Hugging Face forward pass in which every edge can be patched. One prompt, float64.

Hooks rebuild each reader's input as the sum of what its edges carry. The batch holds one copy of
the prompt for each head, so that each head gets a q, k and v input of its own.
"""

from contextlib import ExitStack

import torch

_LLAMA = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
_NEO = tuple(f"attn.attention.{letter}_proj" for letter in "qkv"), "attn.attention.out_proj"
_STACKS = {
    "gpt2": ("transformer.h", "transformer.ln_f"),
    "gpt_neo": ("transformer.h", "transformer.ln_f"),
    "opt": ("model.decoder.layers", "model.decoder.final_layer_norm"),
    "gpt_neox": ("gpt_neox.layers", "gpt_neox.final_layer_norm"),
    None: ("model.layers", "model.norm"),
}
_IN, _POST, _OUT = "input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
_BLOCKS = {  # norm before attention, q/k/v, output, norm after it, the MLP's first and last module
    "gpt2": ("ln_1", ("attn.c_attn",), "attn.c_proj", None, "ln_2", "mlp"),
    "gpt_neo": ("ln_1", *_NEO, None, "ln_2", "mlp"),
    "opt": (
        "self_attn_layer_norm",
        _LLAMA[0],
        "self_attn.out_proj",
        None,
        "final_layer_norm",
        "fc2",
    ),
    "gpt_neox": (_IN, ("attention.query_key_value",), "attention.dense", None, _POST, "mlp"),
    "gemma2": (_IN, *_LLAMA, _POST, "pre_feedforward_layernorm", _OUT),
    "olmo2": (None, *_LLAMA, _POST, "mlp", _OUT),
    None: (_IN, *_LLAMA, None, _POST, "mlp"),
}


def layers_of(hf):
    return hf.get_submodule(_STACKS.get(hf.config.model_type, _STACKS[None])[0])


class PatchedRun:
    """`carry((source, target, key), output)` is what an edge carries, and `write(node, output)`
    is what a node writes. Afterwards `logits`, each node's `outputs` and all `edges` are set.
    """

    def __init__(self, hf, tokens, carry=lambda edge, x: x, write=lambda node, x: x):
        self.carry, self.write, self.family = carry, write, hf.config.model_type
        self.n_heads = hf.config.num_attention_heads
        self.outputs, self.edges, self.bias = {}, set(), 0
        final = hf.get_submodule(_STACKS.get(self.family, _STACKS[None])[1])
        with ExitStack() as self.hooks:
            self._before(layers_of(hf)[0], lambda x: self._store("embed", x[0]))
            for layer, block in enumerate(layers_of(hf)):
                self._patch_block(layer, block)
            self._before(final, lambda x: self._read("logits", "in").expand_as(x))
            batch = torch.tensor([tokens] * self.n_heads)
            self.logits = hf(batch, use_cache=False).logits[0]

    def _before(self, module, change):
        def hook(_, args):
            new = change(args[0])
            return None if new is None else (new, *args[1:])

        self.hooks.callback(module.register_forward_pre_hook(hook).remove)

    def _after(self, module, change):
        self.hooks.callback(module.register_forward_hook(lambda _, __, out: change(out)).remove)

    def _store(self, node, output):
        self.outputs[node] = self.write(node, output)

    def _read(self, target, key, state=None):
        outputs, bias = state or (self.outputs, self.bias)
        self.edges |= {(source, target, key) for source in outputs}
        return bias + sum(self.carry((source, target, key), x) for source, x in outputs.items())

    def _patch_block(self, layer, block):
        names = _BLOCKS.get(self.family, _BLOCKS[None])
        norm, out, post, mlp_first, mlp_last = (
            name and block.get_submodule(name) for name in (names[0], *names[2:])
        )
        heads, start = [f"L{layer}H{head}" for head in range(self.n_heads)], []
        self._before(block, lambda _: start.extend([dict(self.outputs), self.bias]))

        def project(module, kind):
            inputs = torch.stack([self._read(head, kind) for head in heads])
            return module.forward(norm(inputs) if norm else inputs)

        def fused(module, output):
            width, column = output.shape[-1] // 3, torch.arange(output.shape[-1])
            third = column // (width if self.family == "gpt2" else width // self.n_heads) % 3
            return sum(project(module, kind) * (third == i) for i, kind in enumerate("QKV"))

        modules = [block.get_submodule(name) for name in names[1]]
        if len(modules) == 1:
            self._after(modules[0], lambda output: fused(modules[0], output))
        else:
            for module, kind in zip(modules, "QKV", strict=True):
                self._after(module, lambda _, module=module, kind=kind: project(module, kind))

        def write_heads(z):
            owner = torch.arange(z.shape[-1]) // (z.shape[-1] // self.n_heads)
            bias = out.forward(torch.zeros_like(z[0]))
            each = out.forward(z * (owner == torch.arange(self.n_heads)[:, None, None])) - bias
            if post:
                each = each * post.forward(each.sum(0)) / each.sum(0)
            self.bias = self.bias + bias
            for head, output in zip(heads, each, strict=True):
                self._store(head, output)

        def mlp_input(x):
            read = self._read(f"MLP{layer}", "in", start if self.family == "gpt_neox" else None)
            return read.repeat(self.n_heads, 1).view(x.shape)

        self._before(out, write_heads)
        self._before(mlp_first, mlp_input)
        self._after(mlp_last, lambda y: self._store(f"MLP{layer}", _first(y, self.n_heads)))


def _first(output, copies):
    return output.reshape(copies, -1, output.shape[-1])[0]
