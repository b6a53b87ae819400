"""Edits from their definition: Hugging Face with hooks, one prompt at a time, in float64."""

import torch

from tests.support.patched import _BLOCKS, PatchedRun, _first

_DOWN = {"gpt2": "mlp.c_proj", "gpt_neo": "mlp.c_proj", "opt": "fc2"}
_DOWN |= {"gpt_neox": "mlp.dense_4h_to_h"}


class EditedRun(PatchedRun):
    """`change(name, x)` gives each part's output. Of neurons, only those `named` are parts.

    Afterwards `values` has every part's unedited output, and `hidden` each MLP's activations.
    `spliced` replaces some of those.
    """

    def __init__(self, hf, tokens, change=lambda name, x: x, named=(), spliced=None):
        self.change, self.named, self.spliced = change, named, spliced or {}
        self.values, self.hidden, self.neurons, self.streams = {}, {}, {}, {}
        self.depth = hf.config.num_hidden_layers
        super().__init__(hf, tokens, self._carry, self._write)

    def _carry(self, edge, x):
        return self.change(":".join(edge).removesuffix(":in"), x)

    def _write(self, name, x):
        self.values[name] = x
        return self.change(name, x)

    def _enter(self, layer):
        stream = self.bias + sum(self.outputs.values())
        self.streams[f"resid{layer}"] = new = self._write(f"resid{layer}", stream)
        self.bias = self.bias + new - stream

    def _read(self, target, key, state=None):
        if target == "logits":
            self._enter(self.depth)
        within = (self.neurons | self.streams).items()
        changes = (self._carry((name, target, key), x) - x for name, x in within)
        return super()._read(target, key, state) + sum(changes)

    def _patch_block(self, layer, block):
        names = _BLOCKS.get(self.family, _BLOCKS[None])
        down = block.get_submodule(_DOWN.get(self.family, "mlp.down_proj"))
        post = block.get_submodule(names[5]) if names[5].endswith("norm") else None
        rows = down.weight if self.family == "gpt2" else down.weight.T
        own = {name: int(name.split("N")[1]) for name in self.named if f"L{layer}N" in name}

        def hidden(x):
            self.hidden[layer] = first = _first(x, self.n_heads).clone()
            for name in own.keys() & self.spliced.keys():
                first[:, own[name]] = self.spliced[name]
            return first.repeat(self.n_heads, 1).view(x.shape)

        def neurons(output):
            total = down.forward(self.hidden[layer])
            gain, added = post.forward(total) / total if post else 1, 0
            for name, index in own.items():
                x = self.hidden[layer][:, index, None] * rows[index] * gain
                self.neurons[name] = self._write(name, x)
                added = added + self.neurons[name] - x
            return (_first(output, self.n_heads) + added).repeat(self.n_heads, 1).view(output.shape)

        self._before(block, lambda _: self._enter(layer))
        self._before(down, hidden)
        self._after(block.get_submodule(names[5]), neurons)
        super()._patch_block(layer, block)


def edited_logits(hf, task, row, edits, names=None, lined_up=None, ending=()):
    """`edits` are (part, options) pairs, and `names` has each prompt's positions' names."""
    tokens = task.clean[row] + ending
    own = [*(names[row] if names else ["?"] * (len(task.clean[row]) - 1) + ["END"])]
    own += ["END"] * len(ending)
    neurons = {x for part, _ in edits for x in part.partition("@")[0].split(":") if "N" in x}
    sources = {how["to"] for _, how in edits if isinstance(how.get("to"), str)} - {"zero"}
    runs = {}
    for source in sources:
        if source == "mean":
            runs[source] = [EditedRun(hf, each, named=neurons) for each in task.clean]
        else:
            pairs = task.corrupt if source == "resample" else task.variables[source].donors
            runs[source] = EditedRun(hf, pairs[row] + ending, named=neurons)

    def target(to, writer):
        if not isinstance(to, str):
            return to[row] if to.ndim == 2 else to
        if to == "zero":
            return 0
        if to == "mean":
            return torch.cat([run.values[writer][1:] for run in runs[to]]).mean(0)
        values = runs[to].values[writer]
        after = range(len(values) - len(ending), len(values))
        return values[[*lined_up[row], *after]] if lined_up else values

    def change(name, x):
        for part, how in edits:
            what, _, at = part.partition("@")
            if what != name:
                continue
            where = torch.tensor([at in ("", each) for each in own])
            where[0] &= not (isinstance(how.get("to"), str) and how["to"] == "mean")
            if "add" in how:
                way = target(how["add"], None).to(x)
            else:
                way = target(how["to"], name.split(":")[0]) - x
            if "along" in how:
                along = how["along"].to(x)
                way = way @ torch.linalg.pinv(along, rtol=1e-5) @ along
            x = x + how.get("scale", 1) * where[:, None] * way
        return x

    return EditedRun(hf, tokens, change, neurons).logits
