"""What heads do, and what they say to each other.

Wherever a verb takes `text`, it is a string, a list of token ids used exactly as given, or None for
the induction task's first prompt: random tokens given twice, drawn from `seed`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.ablation.verification import verify_edge
from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Edge, Node, parse_head
from circuits.core.progress import Progress, silent, track
from circuits.explain.channels import Channels, open_edge
from circuits.explain.damage import Damage, measure_damage
from circuits.explain.decomposition import Decomposition, decompose_head
from circuits.explain.erasers import Erasers, measure_erasers
from circuits.explain.logits import Attribution, attribute
from circuits.explain.positions import PositionCircuit, position_circuit
from circuits.explain.roles import Roles, find_roles
from circuits.explain.share import share_of_reader
from circuits.explain.text import TextLike, read_text
from circuits.explain.token_circuits import TokenCircuit, full_circuit, ov_circuit, qk_circuit
from circuits.explain.tokens import Tables
from circuits.explain.viewer import Patterns, record_patterns
from circuits.models.loading import ModelLike, load, open_weights
from circuits.models.model import Model
from circuits.scores.paths import Paths, score_paths
from circuits.scores.scoring import check_distance
from circuits.tasks.making import TaskLike, make_task
from circuits.tasks.task import Task

Heads = str | Node | Iterable[str | Node]
CIRCUITS = ("OV", "QK", "position")


@analysis_mode()
def head_roles(
    model: ModelLike, *, seed: int = 0, bos: bool = True, progress: Progress = silent
) -> Roles:
    """Every head's behaviour scores and label, and the loss by position, on repeated tokens."""
    return find_roles(load(model, progress=progress), seed, bos, progress)


@analysis_mode()
def attention(
    model: ModelLike,
    text: TextLike = None,
    *,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Patterns:
    """Every head's attention pattern on a text, and a search from one token to another."""
    model = load(model, progress=progress)
    return record_patterns(model, read_text(model, text, bos, seed), progress)


@analysis_mode()
def decompose(
    model: ModelLike,
    head: str | Node,
    text: TextLike = None,
    *,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Decomposition:
    """Splits a head's attention scores into one term for each (query part, key part) pair."""
    head = parse_head(head)
    model = load(model, progress=progress)
    return decompose_head(model, model.arch.head(head), read_text(model, text, bos, seed), progress)


@analysis_mode()
def attribute_logits(
    model: ModelLike,
    text: TextLike = None,
    *,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Attribution:
    """Each part's direct share of the logit of each token, as predicted from those before it."""
    model = load(model, progress=progress)
    return attribute(model, read_text(model, text, bos, seed), progress)


@analysis_mode()
def ablate_heads(
    model: ModelLike,
    heads: Heads | None = None,
    text: TextLike = None,
    *,
    ablation: str | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Damage:
    """The loss on each token with `heads` ablated together, or else with each head in turn.

    `ablation` is `zero`, `mean` (over this text; the default for it) or `resample` (the default
    for the repeated tokens, which alone have a corrupt pair).
    """
    model = load(model, progress=progress)
    chosen = None if heads is None else _heads(model, heads)
    tokens = read_text(model, text, bos, seed)
    if text is None:
        task = make_task(model, "induction", seed=seed, bos=bos, n_prompts=1)
    elif ablation == "resample":
        raise InputError(
            "A text has no corrupt pair to resample from. Use the ablation mean or zero."
        )
    else:
        task = Task("text", (tokens.ids,))
    return measure_damage(Experiment(model, task, ablation), tokens, chosen, progress)


@analysis_mode()
def weight_circuit(
    model: ModelLike,
    of: Heads | Edge,
    circuit: str | None = None,
    *,
    extended: bool = False,
    distance: int = 0,
    progress: Progress = silent,
) -> TokenCircuit | PositionCircuit:
    """What weights alone do to tokens or positions.

    For a head, `circuit` is `OV` (the default; also for a list of heads, summed), `QK` or
    `position`. For an edge, leave it out: the result is the edge's full circuit. `extended` counts
    the first MLP as part of the embedding. `distance` is from key to query, for rotary models.
    """
    tables = Tables(load(model, progress=progress), extended, progress)
    model = tables.model
    check_distance(model, distance)
    if isinstance(of, Edge) or (isinstance(of, str) and ":" in of):
        if circuit is not None:
            raise InputError(f"The edge {of} has one full circuit. Leave {circuit!r} out.")
        edge = model.arch.edge(of)
        tables.check_extends(edge.writer.layer if edge.kind == "V" else edge.reader.layer)
        return full_circuit(tables, edge, distance, progress)
    heads = _heads(model, of)
    check_choice("circuit", circuit or "OV", CIRCUITS)
    if circuit not in (None, "OV") and len(heads) > 1:
        raise InputError(
            "Heads' scores do not add up, so only OV circuits are summed. Give one head."
        )
    if circuit == "position":
        return position_circuit(model, heads[0])
    tables.check_extends(heads[0].layer)
    if circuit == "QK":
        return qk_circuit(tables, heads[0], distance, progress)
    return ov_circuit(tables, heads, progress)


@analysis_mode()
def edge_channels(
    model: ModelLike,
    edge: str | Edge | tuple[str, str, str],
    *,
    ablate: int | Sequence[int] = (),
    task: TaskLike = "induction",
    ablation: str | None = None,
    extended: bool = False,
    distance: int = 0,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Channels:
    """An edge's coupling matrix, bandwidth and channels, with the tokens at their ends.

    Each channel in `ablate` is ablated alone on `task`, as `verify` ablates an edge. The result's
    `ablations` table sets them beside the whole edge.
    """
    tables = Tables(load(model, progress=progress), extended, progress)
    model, edge = tables.model, tables.model.arch.edge(edge)
    check_distance(model, distance)
    tables.check_extends(edge.writer.layer if edge.kind == "V" else edge.reader.layer)
    channels = open_edge(tables, edge, distance)
    chosen = list(ablate) if isinstance(ablate, Iterable) else [ablate]
    if not chosen:
        return channels
    task = make_task(model, task, seed=seed, bos=bos)
    table = _ablate_channels(model, channels, chosen, task, ablation, progress)
    return replace(channels, ablations=table)


@analysis_mode()
def rank_paths(
    model: ModelLike,
    reader: str | Node,
    writer: str | Node | None = None,
    *,
    distance: int = 0,
    progress: Progress = silent,
) -> Paths:
    """The three-head paths into `reader`, from every head or from `writer`, ranked by weights."""
    weights = open_weights(model, progress=progress)
    check_distance(weights, distance)
    start = None if writer is None else weights.arch.head(writer)
    return score_paths(weights, weights.arch.head(reader), start, distance, progress)


@analysis_mode()
def find_erasers(model: ModelLike, *, progress: Progress = silent) -> Erasers:
    """Every neuron's cosine between its input and output weights, the most opposed first."""
    return measure_erasers(load(model, progress=progress), progress)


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


def _heads(model: Model, heads: Heads) -> list[Node]:
    several = isinstance(heads, Iterable) and not isinstance(heads, str | Node)
    chosen = sorted({model.arch.head(name) for name in (heads if several else [heads])})  # type: ignore[arg-type]
    if not chosen:
        raise InputError("No head was given. Name at least one, as in 'L4H11'.")
    return chosen


def _ablate_channels(
    model: Model,
    channels: Channels,
    chosen: list[int],
    task: Task,
    ablation: str | None,
    progress: Progress,
) -> pd.DataFrame:
    for channel in chosen:
        check_count("A channel", channel, 0, len(channels.svd.strengths) - 1)
    experiment, rows = Experiment(model, task, ablation), []
    parts = {"whole edge": None} | {f"channel {i}": channels.svd.projector(i) for i in chosen}
    for name, through in track(parts.items(), progress, "Ablating channels"):
        result = verify_edge(experiment, channels.edge, through=through)
        columns = "effect", "stderr", "pattern_change", "output_change", "verdict"
        rows.append({"ablated": name} | {column: getattr(result, column) for column in columns})
    return pd.DataFrame(rows).astype({"stderr": float})
