"""A two-layer model whose induction circuit is written by hand: L0H0 feeds L1H0's keys."""

import torch
from transformer_lens.model_bridge import TransformerBridge

TOKENS, POSITIONS = 64, 64
_TOKEN, _POSITION, _PREVIOUS, _ANSWER, _SPARE = (slice(64 * i, 64 * (i + 1)) for i in range(5))


def planted_model():
    """L0H1 writes where nothing reads, and L1H1 reads where nothing is written."""
    config = {"d_model": 320, "d_head": 64, "n_heads": 2, "n_layers": 2, "n_ctx": POSITIONS}
    config |= {"d_vocab": TOKENS, "attn_only": True, "normalization_type": None}
    bridge = TransformerBridge.boot_native(config, device="cpu").requires_grad_(False)
    for parameter in bridge.parameters():
        parameter.zero_()
    eye, first, second = torch.eye(64), slice(0, 64), slice(64, 128)
    bridge.embed.weight[:, _TOKEN] = eye
    bridge.pos_embed.weight[:, _POSITION] = eye
    early, late = (block.attn for block in bridge.blocks)
    early.q.weight[first, _POSITION] = 200 * eye.roll(1, 1)  # position i asks for i - 1
    early.k.weight[first, _POSITION] = eye
    early.v.weight[first, _TOKEN] = early.v.weight[second, _TOKEN] = eye
    early.o.weight[_PREVIOUS, first] = early.o.weight[_SPARE, second] = eye
    late.q.weight[first, _TOKEN] = 200 * eye
    late.k.weight[first, _PREVIOUS] = eye
    late.v.weight[first, _TOKEN] = late.o.weight[_ANSWER, first] = eye
    bridge.unembed.weight[:, _ANSWER] = 10 * eye
    return bridge
