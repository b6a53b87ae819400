"""What heads do, and what they say to each other."""

from circuits.api.models import ModelLike, load
from circuits.api.tasks import TaskLike, make_task
from circuits.core.devices import analysis_mode
from circuits.core.heads import Edge
from circuits.core.progress import Progress, silent
from circuits.explain.roles import Roles, find_roles
from circuits.explain.share import share_of_reader


@analysis_mode()
def head_roles(
    model: ModelLike, *, seed: int = 0, bos: bool = True, progress: Progress = silent
) -> Roles:
    """Every head's behaviour scores and label, and the loss by position, on repeated tokens."""
    return find_roles(load(model, progress=progress), seed, bos, progress)


@analysis_mode()
def edge_share(model: ModelLike, edge: str | Edge, task: TaskLike = "induction") -> float:
    """The share of the reader's scores, or for a V edge of its output, that comes from the writer.

    For Q or K: the lift of the terms that have the writer as their query part (Q) or key part (K),
    over the lift of the whole score. For V: `⟨o_w, o⟩ / ‖o‖²`, where `o` is the reader's output
    and `o_w` the part of it that the writer's part of the values gives. Numerator and denominator
    are each summed over the positions after 0 of the task's first four prompts, with the pattern
    and the norms' scales held at their true values.

    The shares of all of an input's parts add up to 1, but one share may be negative or above 1.
    It is 0 for a reader that attends evenly (Q, K) or writes nothing (V).
    """
    loaded = load(model)
    return share_of_reader(loaded, loaded.arch.edge(edge), make_task(loaded, task))
