"""`Edit`: a change to one part's output, as data, and the vectors that it may hold."""

import io
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from torch import Tensor

from circuits.core.errors import InputError, first_line
from circuits.core.files import PathLike, expand, write_file
from circuits.core.parts import Part, PartLike
from circuits.core.verdicts import ABLATIONS
from circuits.engine.edits import PlacedEdit
from circuits.engine.layouts import Layout
from circuits.engine.outputs import Outputs
from circuits.tasks.batching import Batch

VectorLike = Tensor | np.ndarray | PathLike
VECTOR_SUFFIXES = (".safetensors", ".npy")
MAX_VECTOR_BYTES = 2**29
_DEPENDENT = 1e-5  # of the largest singular value, below which unit rows span nothing more


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Edit:
    """Changes a part's output `x`, to `x + scale · P (to − x)` or to `x + scale · add`.

    Args:
        part: A node (`L9H9`, `MLP3`, `L10N7`, `embed`), the stream that enters a layer (`resid9`)
            or an edge (`L8H6:L9H9:Q`). It may end in `@POSITION`.
        to: `zero`, `mean`, `resample`, the name of one of the task's variables, or a tensor.
        add: A tensor. Either is (d_model,) or (prompt, d_model), or a `.safetensors` or `.npy`
            file of one.
        along: Rows of width d_model. `P` projects onto their span, and is otherwise the identity.
        scale: With `to="zero"`, 1 removes the part and −1 doubles it.
    """

    part: Part
    to: str | Tensor | None
    add: Tensor | None
    along: Tensor | None
    scale: float

    def __init__(
        self,
        part: PartLike,
        *,
        to: VectorLike | None = None,
        add: VectorLike | None = None,
        along: VectorLike | None = None,
        scale: float = 1,
    ) -> None:
        part = Part.parse(part)
        if (to is None) == (add is None):
            raise InputError(
                f"The edit of {part} needs either `to` or `add`, and not both. To multiply a part "
                "by k, move it to zero with the scale 1 − k."
            )
        if along is not None and add is not None:
            raise InputError(f"The edit of {part} adds a vector, so it has no use for `along`.")
        scale = scale.item() if isinstance(scale, Tensor) and scale.numel() == 1 else scale
        finite = isinstance(scale, Real) and abs(float(scale)) <= torch.finfo(torch.float32).max
        if not finite or isinstance(scale, bool):
            raise InputError(f"The scale of {part} must be a finite number, not {scale!r}.")
        values: dict[str, Any] = {"to": to, "add": add, "along": along}
        for name, value in values.items():
            named = name == "to" and isinstance(value, str) and not _names_a_file(value)
            if value is not None and not named:
                values[name] = _vectors(value, f"`{name}` in the edit of {part}")
        if values["along"] is not None and not values["along"].any():
            raise InputError(f"`along` in the edit of {part} is all zero, so it spans nothing.")
        vars(self).update(values, part=part, scale=float(scale))

    def __repr__(self) -> str:
        return f"<Edit {self}>"

    def __str__(self) -> str:
        vector = self.to if self.add is None else self.add
        if isinstance(vector, Tensor):
            size = f"{float(vector.norm(dim=-1).mean()):.3g}"
            plural = "each prompt's vector, of mean norm"
            vector = f"{'a vector of norm' if vector.ndim == 1 else plural} {size}"
        words = [f"{self.part} {'to' if self.add is None else 'plus'} {vector}"]
        if self.basis is not None:
            words.append(f"along {len(self.basis)} direction{'s' * (len(self.basis) > 1)}")
        return " ".join(words + [f"at scale {self.scale:g}"] * (self.scale != 1))

    @property
    def source(self) -> str | None:
        """The ablation or the variable that gives the part its new value, if one does."""
        return self.to if isinstance(self.to, str) else None

    @property
    def is_ablation(self) -> bool:
        return self.source in ABLATIONS and self.along is None and self.scale == 1

    @cached_property
    def basis(self) -> Float[Tensor, "rank d_model"] | None:
        """Orthonormal rows with the span of `along`."""
        if self.along is None:
            return None
        rows = torch.nn.functional.normalize(torch.atleast_2d(self.along).double(), eps=1e-300)
        _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
        return directions[sizes > _DEPENDENT * sizes[0]].float()

    def checked(self, part: Part, source: str | None, d_model: int, n_prompts: int) -> "Edit":
        """With its names spelt as the task spells them, if its tensors fit the model and task."""
        for name in ("to", "add", "along"):
            value = getattr(self, name)
            if not isinstance(value, Tensor):
                continue
            rows = len(value) if name == "along" else n_prompts
            if value.shape not in ((d_model,), (rows, d_model)):
                wanted = "(directions, {})" if name == "along" else f"({n_prompts}, {{}})"
                each = "" if name == "along" else " with a row for each prompt"
                raise InputError(
                    f"`{name}` in the edit of {part} has the shape {tuple(value.shape)}. It must "
                    f"be ({d_model},), the width of this model's residual stream, or "
                    f"{wanted.format(d_model)}{each}."
                )
        new = object.__new__(Edit)
        vars(new).update(vars(self), part=part, to=source or self.to)
        return new

    def tokens(self, batch: Batch) -> Bool[Tensor, "sequence pos"]:
        """Where it applies. Position 0, whose activations are huge, is never set to a mean."""
        where = batch.at(self.part.at)
        return where & batch.after_first if self.source == "mean" else where

    def placed(self, batch: Batch, layout: Layout, values: Callable[[str], Outputs]) -> PlacedEdit:
        """`values` gives the outputs that an ablation or a variable puts in a part's place."""

        def by_token(vector: Tensor) -> Tensor:
            if vector.ndim == 1:
                return vector[None].to(batch.device)
            by_sequence = vector[batch.rows].to(batch.device)[batch.owners]
            return layout.select(by_sequence[:, None].expand(*batch.tokens.shape, -1))

        to: Outputs | Tensor | None = None
        if self.to is not None and self.source != "zero":
            to = values(self.to) if isinstance(self.to, str) else by_token(self.to)
        weight = layout.select(self.tokens(batch)) * self.scale
        add = None if self.add is None else by_token(self.add)
        along = None if self.basis is None else self.basis.to(batch.device)
        return PlacedEdit(self.part.what, weight, to, add, along)


def parse_edits(edits: Any) -> list[Edit]:
    """One edit, or any number of them."""
    several = isinstance(edits, Iterable) and not isinstance(edits, str | Mapping | Tensor)
    listed = [] if edits is None else list(edits) if several else [edits]
    for edit in listed:
        if not isinstance(edit, Edit):
            shown = repr(edit) if isinstance(edit, str) else f"A {type(edit).__name__}"
            raise InputError(
                f"{shown} is not an edit. Make one with circuits.Edit, as in "
                "Edit('L9H9@END', to='zero') or Edit('resid6', add=vector)."
            )
    return listed


def read_vectors(name: PathLike, data: bytes | None = None) -> Tensor:
    """From `.npy` or `.safetensors`. One of several tensors is named as in `v.safetensors:cat`.

    `data` is the file's content, if it is not on disk.
    """
    file, marked, key = os.fspath(name).rpartition(".safetensors:")
    path = expand(f"{file}.safetensors" if marked else name)
    if path.suffix.lower() not in VECTOR_SUFFIXES:
        raise InputError(
            f"{path} is not a file of vectors. Save them as .safetensors or .npy: other kinds, "
            "such as .pt, are pickles, which can run code when they are read."
        )
    try:
        if (path.stat().st_size if data is None else len(data)) > MAX_VECTOR_BYTES:
            raise InputError(f"{path} is over 512 MB. Save the vectors in a file of their own.")
        data = path.read_bytes() if data is None else data
        if path.suffix.lower() == ".npy":
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            return _tensor(array, str(path))
        return _one_tensor(path, safetensors.torch.load(data), key if marked else None)
    except InputError:
        raise
    except (OSError, ValueError, MemoryError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{path} cannot be read as an array of numbers: {cause}.") from None


def write_vectors(path: PathLike, vectors: Tensor) -> None:
    """As `read_vectors` reads them."""
    buffer = io.BytesIO()
    if check_vector_file(path) == ".npy":
        np.save(buffer, vectors.numpy())
    write_file(path, buffer.getvalue() or safetensors.torch.save({"vectors": vectors.contiguous()}))


def check_vector_file(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in VECTOR_SUFFIXES:
        raise InputError(
            f"{path} does not say how to save vectors. End it in .safetensors or .npy."
        )
    return suffix


def _one_tensor(path: Path, tensors: dict[str, Tensor], key: str | None) -> Tensor:
    names = sorted(tensors)
    if key in names or (key is None and len(names) == 1):
        return _tensor(tensors[key or names[0]], str(path))
    listed = ", ".join(names[:8]) + ", …" * (len(names) > 8) or "no tensor"
    raise InputError(f"{path} holds {listed}. Name one after a colon, as in {path.name}:NAME.")


def _names_a_file(text: str) -> bool:
    return ".safetensors:" in text or text.lower().endswith((*VECTOR_SUFFIXES, ".pt", ".pth"))


def _tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach().to("cpu", torch.float32, copy=True)
    try:
        if (array := np.asarray(value)).dtype.kind in "fiub":
            return torch.tensor(array.astype(np.float64)).float()
    except (ValueError, TypeError, RuntimeError):
        pass
    raise InputError(f"{what} is not an array of real numbers. Give a tensor.")


def _vectors(value: Any, what: str) -> Tensor:
    """A float32 copy on the CPU, so that nothing the caller does later changes the edit."""
    with torch.inference_mode(False):
        tensor = _tensor(
            read_vectors(value) if isinstance(value, str | os.PathLike) else value, what
        )
    if tensor.ndim not in (1, 2) or not math.prod(tensor.shape):
        raise InputError(
            f"{what} has the shape {tuple(tensor.shape)}. Give one vector as wide as the residual "
            "stream, or rows of them."
        )
    if not tensor.isfinite().all():
        raise InputError(f"{what} holds NaN or infinity. Give finite numbers.")
    return tensor
