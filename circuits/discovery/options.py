"""The settings of a search. Importing this does not import torch."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from circuits.core.errors import InputError, check_choice, check_count
from circuits.tasks.registry import TASKS, built_in_name

TARGET = 0.8
REPORT_TARGET = 0.95
MOST_BOXES, MOST_ARROWS = 12, 25
LARGEST_FIGURE = 40, 200  # the boxes and arrows that may be asked for
UNITS = ("edge", "node", "neuron")
STEPS = 100
STEPS_BY_POSITION = 400
STEPS_BY_NODE = 60
STEPS_BY_NEURON = 200
STEPS_OF_A_FIGURE = 70
SEARCHES_ON_A_GPU = 5  # for stability
MOST_SEARCHES = 100
MAX_STEPS = 100_000
MAX_PROMPTS = 256
SHORTLIST = 3000
SHORTLIST_BY_POSITION = 6000
SIZES = (3, 5, 10, 20, 30, 50, 75, 100, 150, 200, 300, 400, 600, 800, 1000)
SIZES_IF_SHORT = (2000, 4000, 8000)  # tried until one reaches the target


@dataclass(frozen=True)
class Options:
    edges: int | None = None
    target: float = TARGET
    steps: int = STEPS
    max_prompts: int = MAX_PROMPTS
    baselines: bool = True
    seed: int = 0
    positions: bool = False
    cache: bool = True
    unit: str = "edge"
    nodes: int | None = None
    boxes: int = MOST_BOXES
    arrows: int = MOST_ARROWS

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, UNITS)
        if self.edges is not None:
            check_count("The number of edges", self.edges)
        if self.nodes is not None:
            check_count("The number of nodes", self.nodes)
        if self.unit == "edge" and self.nodes is not None:
            raise InputError(
                "A number of nodes is the size of a circuit of nodes, and the unit is edge. Choose "
                "the unit node, or give a number of edges."
            )
        if self.unit != "edge" and self.edges is not None:
            raise InputError(
                "A number of edges is the size of a circuit of edges, and the unit is "
                f"{self.unit}. Give a number of nodes, or leave the unit out."
            )
        if not (isinstance(self.target, Real) and 0 < float(self.target) <= 1):
            raise InputError(
                f"The target is a share of the KL, above 0 and at most 1, not {self.target!r}."
            )
        check_count("The number of steps", self.steps, 0, MAX_STEPS)
        check_count("The most prompts", self.max_prompts, 2)
        check_count("The most boxes", self.boxes, 2, LARGEST_FIGURE[0])
        check_count("The most arrows", self.arrows, 2, LARGEST_FIGURE[1])
        check_count("The seed", self.seed, 0)

    @property
    def size(self) -> int | None:
        """The one that was asked for, in the search's unit."""
        return self.edges or self.nodes

    @property
    def limits(self) -> tuple[int, int]:
        return self.boxes, self.arrows

    def record(self) -> dict[str, Any]:
        """The settings that decide which circuit is found, but for the seed."""
        names = "edges", "nodes", "target", "steps", "max_prompts"
        chosen = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        chosen |= {} if self.unit == "edge" else {"unit": self.unit}
        return chosen | ({"positions": True} if self.positions else {})


def search_prompts(task: object, positions: bool = False) -> int | None:
    """A built-in task is made at twice its usual size, since half is held out. By position there
    is more to choose from, and it is made at eight times."""
    name = built_in_name(task)
    return None if name is None else (8 if positions else 2) * TASKS[name].n_prompts


def default_steps(steps: int | None, positions: bool, unit: str = "edge") -> int:
    by_edge = STEPS_BY_POSITION if positions else STEPS
    usual = {"node": STEPS_BY_NODE, "neuron": STEPS_BY_NEURON}.get(unit, by_edge)
    return usual if steps is None else steps
