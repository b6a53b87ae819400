"""Ablations by torch hooks on the Hugging Face model, one prompt at a time, in float64.

It shares no code with the product, and is slow on purpose.
"""

import copy
from contextlib import ExitStack

import torch

_LLAMA = "model.layers", "input_layernorm", "self_attn.{}_proj", "self_attn.o_proj", None
_MODULES = {  # layers, norm before attention, q/k/v, output, norm after attention
    "gpt2": ("transformer.h", "ln_1", "attn.c_attn", "attn.c_proj", None),
    "gpt_neo": ("transformer.h", "ln_1", "attn.attention.{}_proj", "attn.attention.out_proj", None),
    "opt": ("model.decoder.layers", "self_attn_layer_norm", _LLAMA[2], "self_attn.out_proj", None),
    "gpt_neox": (
        "gpt_neox.layers",
        _LLAMA[1],
        "attention.query_key_value",
        "attention.dense",
        None,
    ),
    "gemma2": (*_LLAMA[:4], "post_attention_layernorm"),
    "olmo2": (_LLAMA[0], None, *_LLAMA[2:4], "post_attention_layernorm"),
    "phi": (*_LLAMA[:3], "self_attn.dense", None),
    "phi3": (*_LLAMA[:2], "self_attn.qkv_proj", *_LLAMA[3:]),
    "gptj": ("transformer.h", "ln_1", "attn.{}_proj", "attn.out_proj", None),
}
_MODULES |= {"gemma3_text": _MODULES["gemma2"], "olmo3": _MODULES["olmo2"]}


class PlainAblation:
    def __init__(self, model, task, ablation):
        self.model, self.task = copy.deepcopy(model).double().requires_grad_(False), task
        self.family, self.n_heads = model.config.model_type, model.config.num_attention_heads
        self.layers_name, self.before, self.qkv, self.out, self.after = _MODULES.get(
            self.family, _LLAMA
        )
        self.model.set_experts_implementation("eager")  # the other takes no float64
        self.layers = self.model.get_submodule(self.layers_name)
        self.clean = [self._run(prompt) for prompt in task.clean]
        self.ablation = ablation
        self.corrupt = [self._run(p) for p in task.corrupt] if ablation == "resample" else None

    def edge(self, edge):
        """Each prompt's (effect, pattern_change, output_change)."""
        (layer, _, head), rows = edge.reader, []
        for row, clean in enumerate(self.clean):
            changed = clean["resid"][layer] + self._change(edge.writer, row)
            # First all of the layer's heads read the changed input; then only one's z is kept.
            every = self._run(self.task.clean[row], self._feed(layer, edge.kind, changed))
            z = clean["z"][layer].clone()
            z[:, head] = every["z"][layer][:, head]
            splice = self._module(layer, self.out).register_forward_pre_hook(
                lambda _, inputs, z=z: (z.reshape(inputs[0].shape),)
            )
            rows.append(
                self._compare(row, edge.reader, every, self._run(self.task.clean[row], splice))
            )
        return torch.tensor(rows)

    def head(self, edge):
        rows = []
        for row, prompt in enumerate(self.task.clean):
            change = self._change(edge.writer, row)
            module = self._module(edge.writer.layer, self.after or self.out)
            run = self._run(
                prompt, module.register_forward_hook(lambda m, i, out, c=change: out + c)
            )
            rows.append(self._compare(row, edge.reader, run, run))
        return torch.tensor(rows)

    def metric(self, row, logits):
        task = self.task
        if task.metric == "next-token":
            scores = logits.log_softmax(-1)
            prompt = task.clean[row]
            values = [scores[i, prompt[i + 1]] for i in range(task.first_scored, len(prompt) - 1)]
            return float(sum(values) / len(values))
        last, right = logits[-1], list(task.answers[row])
        if task.metric == "log-probability":
            return float(last.softmax(-1)[right].sum().log())
        wrong = list(task.wrong[row])
        if task.metric == "logit-difference":
            return float(last[right[0]] - last[wrong[0]])
        return float(last.softmax(-1)[right].sum() - last.softmax(-1)[wrong].sum())

    def _module(self, layer, name):
        return self.layers[layer].get_submodule(name)

    def _run(self, prompt, handle=None):
        seen = {"resid": {}, "z": {}, "gain": {}}
        with ExitStack() as hooks:
            if handle:
                hooks.enter_context(handle)
            for i, layer in enumerate(self.layers):

                def resid(_, inputs, i=i):
                    seen["resid"][i] = inputs[0][0]

                def z(_, inputs, i=i):
                    seen["z"][i] = inputs[0].reshape(len(prompt), self.n_heads, -1)

                def gain(module, inputs, i=i):
                    seen["gain"][i] = (module.forward(inputs[0]) / inputs[0])[0]

                hooks.enter_context(layer.register_forward_pre_hook(resid))
                hooks.enter_context(self._module(i, self.out).register_forward_pre_hook(z))
                if self.after:
                    hooks.enter_context(self._module(i, self.after).register_forward_pre_hook(gain))
            output = self.model(torch.tensor([prompt]), output_attentions=True, use_cache=False)
        return seen | {"logits": output.logits[0], "pattern": [p[0] for p in output.attentions]}

    def _output(self, run, head, scaled_as=None):
        weight = self._module(head.layer, self.out).weight
        rows = (weight if self.family == "gpt2" else weight.T).chunk(self.n_heads)[head.index]
        gain = (scaled_as or run)["gain"].get(head.layer, 1.0)
        return run["z"][head.layer][:, head.index] @ rows * gain

    def _change(self, writer, row):
        own = self._output(self.clean[row], writer)
        if self.ablation == "zero":
            return -own
        if self.ablation == "resample":
            return self._output(self.corrupt[row], writer) - own
        change = torch.cat([self._output(run, writer)[1:] for run in self.clean]).mean(0) - own
        change[0] = 0
        return change

    def _feed(self, layer, kind, resid):
        normed = self._module(layer, self.before)(resid) if self.before else resid
        projection = self._module(layer, self.qkv.format(kind.lower()))
        new = projection(normed)[None]

        def replace(_, inputs, output):
            if "{}" in self.qkv:
                return new
            if self.family == "phi3":  # grouped, so k and v are each half as wide as q
                mixed, part = output.clone(), "QKV".index(kind)
                sizes = [output.shape[-1] // n for n in (2, 4, 4)]
                mixed.split(sizes, -1)[part].copy_(new.split(sizes, -1)[part])
                return mixed
            groups = self.n_heads if self.family == "gpt_neox" else 1
            mixed, third = output.clone().unflatten(-1, (groups, 3, -1)), "QKV".index(kind)
            mixed[..., third, :] = new.unflatten(-1, (groups, 3, -1))[..., third, :]
            return mixed.flatten(-3)

        return projection.register_forward_hook(replace)

    def _compare(self, row, reader, local, whole):
        clean, (layer, _, head) = self.clean[row], reader
        moved = (local["pattern"][layer][head] - clean["pattern"][layer][head])[1:]
        before, after = self._output(clean, reader)[1:], self._output(local, reader, clean)[1:]
        effect = self.metric(row, whole["logits"]) - self.metric(row, clean["logits"])
        return (
            effect,
            float(moved.abs().sum(-1).mean() / 2),
            float((after - before).norm() / before.norm()),
        )
