"""Products with weights: in float32, or with `fast`, of bfloat16 inputs with float32 sums.

Precision is an argument here, never one of torch's settings: those hold for the whole process, and
would let one thread's fast run change another's float32 one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_ONE_DNN_LEAST = 2**24  # multiplications: it prepares a kernel for each new shape
_CONVERTED = 2**22  # of a matrix's entries at once on the CPU, where a larger copy is slower
_CONVERTED_ON_A_GPU = 2**26  # where a whole unembedding in float32 might not fit
_TALL = 16  # times its width
_LEAST_FAST_WIDTH = 512  # narrower products gain nothing, and average out less of the rounding


def input_type(x: Tensor, width: int, fast: bool) -> torch.dtype:
    """What a product's inputs are rounded to: bfloat16 only where that is asked for, and faster."""
    helps = fast and width >= _LEAST_FAST_WIDTH and _multiplies_bfloat16(x.device)
    return torch.bfloat16 if helps else x.dtype


@cache
def _multiplies_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    abilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older releases may lack it
    return device.type == "cpu" and bool(abilities.get("avx512_bf16"))


@cache
def one_dnn_linear() -> Callable[..., Tensor] | None:
    """oneDNN's product, where it has AVX-512, which torch's default library uses only on Intel's.

    Torch has no public name for it. If a release moves it, products are merely slower.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def inner_products(
    left: Float[Tensor, "part left cell"],
    right: Float[Tensor, "part right cell"],
    kind: torch.dtype,
) -> Float[Tensor, "left right"]:
    """Of long rows that are split into parts, which a GPU multiplies side by side."""
    if len(left) == 1:
        return _product(left[0], right[0], None, kind)
    sums = {"out_dtype": kind} if left.is_cuda and left.dtype != kind else {}
    return torch.bmm(left, right.mT, **sums).sum(0, dtype=kind)  # type: ignore[call-overload]


def product(
    x: Float[Tensor, "... row in"], weights: Float[Tensor, "... in out"], fast: bool = False
) -> Float[Tensor, "... row out"]:
    """`x @ weights` in the type of `x`, for some heads' weights, which are small."""
    kind = input_type(x, max(weights.shape[-2:]), fast)
    return (x.to(kind) @ weights.to(kind)).to(x.dtype)


def linear(
    x: Float[Tensor, "... in"],
    weight: Float[Tensor, "out in"],
    bias: Float[Tensor, "out"] | None = None,
    fast: bool = False,
) -> Float[Tensor, "... out"]:
    """`x @ weight.T + bias` in the type of `x`, whatever type the weight is stored in."""
    if weight.requires_grad:  # it is being trained
        return F.linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        return _FixedWeight.apply(x, weight, bias, fast)
    kind = input_type(x, min(weight.shape), fast)
    rows, bias = x.reshape(-1, x.shape[-1]).to(kind), None if bias is None else bias.to(x.dtype)
    step = max(1, (_CONVERTED if x.is_cpu else _CONVERTED_ON_A_GPU) // weight.shape[1])
    # A CPU multiplies by an unembedding a third faster if it takes the vocabulary in blocks.
    tall = x.is_cpu and len(weight) > _TALL * weight.shape[1]
    if (weight.dtype == kind and not tall) or len(weight) <= step:
        out = _product(rows, weight.to(kind), bias, x.dtype)
    else:
        out = x.new_empty(len(rows), len(weight))
        for part in (slice(first, first + step) for first in range(0, len(weight), step)):
            own = None if bias is None else bias[part]
            out[:, part] = _product(rows, weight[part].to(kind), own, x.dtype)
    return out.view(*x.shape[:-1], len(weight))


def _product(
    rows: Float[Tensor, "row in"],
    weight: Float[Tensor, "out in"],
    bias: Float[Tensor, "out"] | None,
    kind: torch.dtype,
) -> Float[Tensor, "row out"]:
    if rows.dtype != kind:
        # Only CUDA hands back the float32 sums. Elsewhere they are rounded once, at the end.
        out = torch.mm(rows, weight.T, out_dtype=kind) if rows.is_cuda else rows @ weight.T
        return out.to(kind) if bias is None else out + bias
    large = rows.numel() * len(weight) >= _ONE_DNN_LEAST
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    if large and dense and rows.is_cpu and kind == torch.float32 and (faster := one_dnn_linear()):
        return faster(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


class _FixedWeight(torch.autograd.Function):
    """Keeps the weight as it is stored. Autograd would keep a widened copy of each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, fast: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.fast = fast
        return linear(x, weight, bias, fast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return linear(gradient, ctx.saved_tensors[0].T, None, ctx.fast), None, None, None
