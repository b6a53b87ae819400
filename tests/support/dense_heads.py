"""Heads as dense float64 matrices, with every norm written out as a matrix of its own."""

import numpy as np


def _array(tensor):
    return tensor.detach().double().numpy()


def _linear_part(norm, width):
    centring = np.eye(width) - (norm.kind == "layer") / width
    return centring if norm.gain is None else centring * _array(norm.gain)


class Dense:
    def __init__(self, model):
        self.model, self.d, self.m = model, model.arch.d_model, model.arch.d_head
        network, size = model.network, model.vocabulary.size
        self.embed = _array(network.embedding.tokens[:size]) * network.embedding.scale
        rows = _array(network.unembedding.linear.weight[:size])
        self.unembed = _linear_part(network.unembedding.norm, self.d) @ rows.T

    def _input(self, layer, head, kind):
        attention = self.model.attention(layer)
        weight = _array(attention.projection(kind).weight).T
        gain = attention.inner_norm(kind).gain
        if gain is not None:
            weight = weight * np.resize(_array(gain), weight.shape[1])
        groups = np.split(weight, weight.shape[1] // self.m, axis=1)
        own = groups[head // (attention.n_heads // len(groups))]
        return _linear_part(attention.norm, self.d) @ own

    def output(self, layer, head):
        attention = self.model.attention(layer)
        rows = _array(attention.o.weight).T[head * self.m :][: self.m]
        centring = np.eye(self.d) - (attention.norm.kind == "layer") / self.d
        return rows @ _linear_part(attention.post_norm, self.d) @ centring

    def ov(self, layer, head):
        return self._input(layer, head, "V") @ self.output(layer, head)

    def qk(self, layer, head):
        return self._input(layer, head, "Q") @ self._input(layer, head, "K").T

    def neuron(self, layer, index):
        """What it reads, as one or two columns, and the row that it writes."""
        mlp = self.model.network.blocks[layer].mlp
        reads = np.stack([_array(each.weight[index]) for each in (mlp.up, mlp.gate) if each], 1)
        centring = np.eye(self.d) - (mlp.norm.kind == "layer") / self.d
        row = _array(mlp.down.weight).T[None, index] @ _linear_part(mlp.post_norm, self.d)
        return _linear_part(mlp.norm, self.d) @ reads, row @ centring

    def reading(self, layer, head, kind):
        qk = self.qk(layer, head)
        return {"Q": qk, "K": qk.T, "V": self.ov(layer, head)}[kind]


def llama_maps(model, layer, head):
    """`OV` and `QK` straight from a small Hugging Face Llama."""
    block = model.model.layers[layer]
    gain, attention = _array(block.input_layernorm.weight), block.self_attn
    own, group = (slice(12 * index, 12 * index + 12) for index in (head, head // 2))
    q = _array(attention.q_proj.weight[own]) * gain
    k, v = (_array(linear.weight[group]) * gain for linear in (attention.k_proj, attention.v_proj))
    return v.T @ _array(attention.o_proj.weight[:, own]).T, q.T @ k
