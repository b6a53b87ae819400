"""Checks our engine, layer by layer, against TransformerLens running the model itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from circuits.core.devices import analysis_mode
from circuits.core.errors import UnsupportedModelError
from circuits.engine.attention import HeadStates, Resid, pattern, raw_scores, write
from circuits.engine.loop import Network, Pass, run
from circuits.engine.weights import Attention

TOLERANCE = 1e-4
ROUNDING = 3e-7  # float32's error in a score, relative to the score


@analysis_mode()
def certify(name: str, bridge: Any, network: Network, length: int) -> None:
    """Raises, naming the first step that differs. Each layer starts from the model's own input."""
    table = network.embedding.tokens
    tokens = torch.randint(len(table), (1, length), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(table.device)
    check = _Check(name, network, tokens)
    hooks: list[tuple[str, Any]] = [("ln_final.hook_in", check.enter_layer)]
    for layer in range(len(network.blocks)):
        hooks.append((f"blocks.{layer}.hook_in", check.enter_layer))
        hooks.append((f"blocks.{layer}.attn.o.hook_in", check.leave_heads))
    with _in_float32(bridge):
        logits = bridge.run_with_hooks(tokens, fwd_hooks=hooks)
    if check.layer != len(network.blocks):
        check.fail("its layers do not each run once, with attention")
    check.compare(network.unembedding(check.resid), logits, "its final norm or its logits")


class _Check:
    def __init__(self, name: str, network: Network, tokens: Tensor) -> None:
        self.name, self.network, self.length = name, network, tokens.shape[1]
        self.layer = 0
        self.resid = torch.zeros((), device=tokens.device)
        self.expected = network.embedding(tokens)
        self.step = "its embedding"

    def enter_layer(self, resid: Tensor, hook: object) -> None:
        rounding = ROUNDING * float(resid.norm())
        self.compare(self.expected - self.resid, resid - self.resid, self.step, floor=rounding)
        self.resid = resid.float().clone()

    def leave_heads(self, z: Tensor, hook: object) -> None:
        ours = _FromTheirHeads(self, z)
        run(self.network, [ours])
        self.expected = ours.resid
        self.step = f"the MLP or the residual sum in layer {self.layer}"
        self.layer += 1

    def compare(
        self,
        ours: Tensor,
        theirs: Tensor,
        step: str,
        tolerance: float = TOLERANCE,
        floor: float = 0,
    ) -> None:
        if ours.shape != theirs.shape:
            self.fail(f"the shape of {step} is not one that we support")
        error, size = float((ours - theirs).norm()), float(theirs.norm())
        if not error <= tolerance * size + floor:
            self.fail(
                f"on {self.length} tokens, our run of {step} differs from TransformerLens's "
                f"by {error / max(size, 1e-30):.2%}"
            )

    def fail(self, reason: str) -> None:
        raise UnsupportedModelError(
            f"{self.name} cannot be analysed: {reason}. Use a model of a supported family, "
            "such as GPT-2, Pythia, Llama, Qwen or Gemma-2."
        )


class _FromTheirHeads(Pass):
    """One layer, which checks its heads against the model's and then goes on from the model's."""

    def __init__(self, check: _Check, z: Tensor) -> None:
        super().__init__(check.resid, start=check.layer, stop=check.layer + 1)
        self.check, self.z = check, z

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        ours = super().heads(layer, attention, resid)
        theirs = self.z.unflatten(-1, (attention.n_heads, -1)) if self.z.ndim == 3 else self.z
        theirs, (q, k, v) = theirs.transpose(1, 2), ours.qkv
        # Pythia's scores reach 1e5, where rounding alone moves the pattern.
        largest = float(raw_scores(attention, q, k).abs().max())
        step = f"the attention in layer {layer} (its norm, positions, scale or mask)"
        for z in (ours.z, pattern(attention, q, k) @ v):  # fused, and as it is when it is read
            self.check.compare(z, theirs, step, TOLERANCE + min(ROUNDING * largest, 0.05))
        return write(attention, ours.qkv, theirs)


@contextmanager
def _in_float32(bridge: Any) -> Iterator[None]:
    """Widens a bfloat16 model one module at a time, as our engine does."""
    stored: list[tuple[Tensor, Tensor]] = []

    def restore() -> None:
        while stored:
            tensor, data = stored.pop()
            tensor.data = data

    def widen_only(module: nn.Module, *_: object) -> None:
        restore()
        for tensor in [*module.parameters(), *module.buffers()]:
            if tensor.is_floating_point() and tensor.dtype != torch.float32:
                stored.append((tensor, tensor.data))
                tensor.data = tensor.data.float()

    names = ("embed", "pos_embed", "ln_final", "unembed")
    ends = [module for name, module in bridge._modules.items() if name in names]
    with ExitStack() as stack:
        stack.callback(restore)
        for module in [*ends, *bridge.blocks]:
            stack.enter_context(module.register_forward_pre_hook(widen_only))
        yield
