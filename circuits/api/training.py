"""Training a small model, and following any model's circuits over its checkpoints."""

from pathlib import Path

from circuits.api.models import Device
from circuits.core.devices import analysis_mode, choose_device
from circuits.core.files import PathLike
from circuits.core.progress import Progress, silent
from circuits.training.recipe import Recipe
from circuits.training.runs import Run
from circuits.training.trainer import Watcher, train_run


@analysis_mode()
def train(
    folder: PathLike,
    *,
    layers: int = Recipe.layers,
    heads: int = Recipe.heads,
    width: int = Recipe.width,
    positions: str = Recipe.positions,
    data: str = Recipe.data,
    learning_rate: float = Recipe.learning_rate,
    init_scale: float = Recipe.init_scale,
    steps: int = Recipe.steps,
    seed: int = Recipe.seed,
    device: Device = None,
    watch: Watcher | None = None,
    progress: Progress = silent,
) -> Run:
    """Trains an attention-only model, saving checkpoints in `folder`. The defaults make `toy`.

    The same call resumes a stopped run. A folder that holds anything else is refused. `watch` is
    called with the run so far, each time its loss and induction are measured.
    """
    recipe = Recipe(layers, heads, width, positions, data, learning_rate, init_scale, steps, seed)
    return train_run(Path(folder).expanduser(), recipe, choose_device(device), progress, watch)
