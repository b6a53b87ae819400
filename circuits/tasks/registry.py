"""The built-in tasks, as the library, the command line and the pages list them.

Importing this does not import torch: a task's own module is imported when it is built.
"""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from circuits.core.errors import check_count

if TYPE_CHECKING:
    from circuits.models.model import Model
    from circuits.tasks.task import Task

MAX_GENERATED = 10_000


@dataclass(frozen=True)
class BuiltIn:
    description: str
    builder: str  # `module.function` in `builtin/`, called as (model, seed, bos, n_prompts)
    n_prompts: int  # how many it makes unless told
    most: int = MAX_GENERATED  # how many it can make

    def build(
        self, model: "Model", seed: int = 0, bos: bool = True, n_prompts: int | None = None
    ) -> "Task":
        n_prompts = self.n_prompts if n_prompts is None else n_prompts
        check_count("The number of prompts", n_prompts, most=MAX_GENERATED)
        check_count("The seed", seed, least=0)
        module, function = self.builder.split(".")
        builder = getattr(importlib.import_module(f"circuits.tasks.builtin.{module}"), function)
        return builder(model, int(seed), bos, min(int(n_prompts), self.most))


TASKS = {
    "induction": BuiltIn(
        "Random tokens, then the same again: predict the repeat.", "induction.induction", 8
    ),
    "ioi": BuiltIn("Two people are named and one gives something: name the other.", "ioi.ioi", 32),
    "greater-than": BuiltIn(
        "A span of years has begun: end it in a later year.", "greater_than.greater_than", 32
    ),
    "text": BuiltIn("Paragraphs of prose: predict each next token.", "prose.text", 8, most=8),
    "ioi-abc": BuiltIn(
        "As ioi, in varied sentences, with all three names replaced in each pair.",
        "ioi.ioi_abc",
        32,
    ),
    "capitals": BuiltIn(
        "A country is named: recall its capital.", "capitals.capitals", 32, most=1000
    ),
    "agreement": BuiltIn(
        "A verb comes next: match its subject's number, not the nearer noun's.",
        "agreement.agreement",
        32,
        most=5000,
    ),
}
DEFAULT_TASK = "induction"

LEFT_OUT = ("skipped_rows", "incorrect_rows")  # a result records these counts, unless they are 0
ANSWERS = ("whole", "first")  # how much of an answer is scored

YEARS = "greater-than"
METRICS = {
    "logit-difference": "The right answer's logit minus the wrong one's.",
    "probability-difference": "The right answers' summed probability minus the wrong ones'.",
    "log-probability": "The right answer's log-probability.",
    "next-token": "The mean log-probability of each next token of the prompt.",
    "kl": "Minus the KL divergence from the model's own prediction on the clean prompt.",
    YEARS: "The answers are start years: the probability of later years minus the others'.",
}


def built_in_name(task: object) -> str | None:
    """The built-in task that a string names, as `IOI` and `greater_than` do."""
    name = task.strip().lower().replace("_", "-") if isinstance(task, str) else None
    return name if name in TASKS else None
