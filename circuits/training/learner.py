"""An attention-only model and its optimiser. It runs through the same engine as every analysis."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.engine.layouts import Whole
from circuits.engine.loop import Network, Pass, run
from circuits.engine.weights import Attention, Block, Embedding, Linear, Norm, Rotary, Unembedding
from circuits.training.language import CONTEXT, TOKENS, training_batch
from circuits.training.recipe import Recipe

BATCH = 32
WEIGHT_DECAY = 0.05
BETAS = (0.9, 0.98)
ROTARY_BASE = 10_000

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Learner:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        self.weights = {
            name: weight.to(device).requires_grad_() for name, weight in _initial(recipe).items()
        }
        self.network = _network(recipe, self.weights)
        self._optimiser = torch.optim.AdamW(
            self.weights.values(),
            lr=recipe.learning_rate,
            betas=BETAS,
            weight_decay=WEIGHT_DECAY,
            fused=True,
        )
        self._loss: float | None = None

    def loss(self) -> float:
        """On the batch that the next step will learn from. Its gradient is kept for that step."""
        if self._loss is None:
            with torch.enable_grad():
                loss = self._forward()
                loss.backward()
            self._loss = float(loss.detach())
        return self._loss

    def _forward(self) -> Float[Tensor, ""]:
        batch = training_batch(self.recipe.data, self.recipe.seed, self.step, BATCH)
        tokens, counted = (part.to(self.device) for part in batch)
        embedding = self.network.embedding
        # Plain indexing sums its gradient in an order that changes from run to run.
        resid = F.embedding(tokens, embedding.tokens)
        if embedding.positions is not None:
            resid = resid + embedding.positions
        # The fused kernel rounds differently, and a recipe must keep giving the same model.
        done = Pass(resid, Whole.of(resid, fused=False))
        run(self.network, [done])
        logits = self.network.unembedding(done.resid)
        targets = tokens.masked_fill(~counted, -1).roll(-1, -1)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        if not loss.isfinite():
            raise InputError(
                f"Training diverged at step {self.step}: the loss is not finite. Start a new run "
                "with a lower learning rate or initial scale."
            )
        return loss

    def advance(self) -> None:
        self.loss()
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.step, self._loss = self.step + 1, None

    def state(self) -> dict[str, Tensor]:
        """Everything that the next step depends on, once one step has been taken."""
        state = dict(self.weights)
        for name, weight in self.weights.items():
            state |= {f"{name}:{key}": self._optimiser.state[weight][key] for key in _MOMENTS}
        return state

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(state[name])
            moments = {key: state[f"{name}:{key}"].to(self.device, copy=True) for key in _MOMENTS}
            self._optimiser.state[weight] = moments
        self._optimiser.zero_grad()
        self.step, self._loss = step, None


def _initial(recipe: Recipe) -> dict[str, Tensor]:
    """Drawn on the CPU, whatever the device. The names are TransformerLens's."""
    rows = {"embed": len(TOKENS)} | ({} if recipe.positions == "rotary" else {"pos_embed": CONTEXT})
    for layer in range(recipe.layers):
        rows |= {f"blocks.{layer}.attn.{letter}": recipe.width for letter in "qkvo"}
    rows["unembed"] = len(TOKENS)
    generator = torch.Generator().manual_seed(recipe.seed)
    return {
        f"{name}.weight": torch.randn(count, recipe.width, generator=generator, dtype=torch.float32)
        * (1.0 if name in ("embed", "pos_embed") else recipe.init_scale)
        for name, count in rows.items()
    }


def _network(recipe: Recipe, weights: dict[str, Tensor]) -> Network:
    tokens, table = weights["embed.weight"], weights.get("pos_embed.weight")
    exponents = torch.arange(0, recipe.d_head, 2, device=tokens.device) / recipe.d_head
    rotary = Rotary(ROTARY_BASE**-exponents, interleaved=True) if table is None else None
    shortformer = recipe.positions == "shortformer"

    def block(layer: int) -> Block:
        q, k, v, o = (Linear(weights[f"blocks.{layer}.attn.{x}.weight"]) for x in "qkvo")
        scale, positions = recipe.d_head**-0.5, table if shortformer else None
        return Block(
            Attention(Norm(), q, k, v, o, recipe.heads, scale, rotary=rotary, positions=positions)
        )

    return Network(
        Embedding(tokens, None if shortformer else table),
        tuple(map(block, range(recipe.layers))),
        Unembedding(Norm(), Linear(weights["unembed.weight"])),
    )
