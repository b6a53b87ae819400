"""What an ablation showed about an edge, and the rule that names it."""

import math
from dataclasses import dataclass
from typing import Literal

from circuits.core.errors import InputError

Ablation = Literal["zero", "mean", "resample"]
ABLATIONS: tuple[Ablation, ...] = ("zero", "mean", "resample")

Verdict = Literal["confirmed", "local", "weak"]


@dataclass(frozen=True)
class Cutoffs:
    """`confirmed` needs the effect's size to reach `effect` and `stderrs` standard errors.

    Failing that, `local` needs the reader's output to change by `output_change`.
    """

    effect: float = 0.01
    stderrs: float = 3.0
    output_change: float = 0.2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise InputError(f"The cut-off {name} must be zero or more, not {value}.")

    def judge(
        self, effect: float, stderr: float | None, output_change: float, exact: bool = True
    ) -> tuple[Verdict, str]:
        """The verdict, and its reason in words. An estimate never confirms an edge."""
        large = abs(effect) >= self.effect
        steady = stderr is None or abs(effect) >= self.stderrs * stderr
        task = f"Ablating it {'moves' if exact else 'is estimated to move'} the metric by "
        task += f"{effect:+.3g}" + ("" if stderr is None else f" ± {stderr:.2g}")
        if exact and large and steady:
            support = "on one prompt, so with no error" if stderr is None else "beyond noise"
            use = "The task depends on this edge" if effect < 0 else "This edge lowers the metric"
            return "confirmed", f"{task}, {support}. {use}."
        if not large:
            task += f", under the cut-off of {self.effect:g}."
        elif not exact:
            task += "; only a run in full can confirm that."
        else:
            task += f", within {self.stderrs:g} standard errors of nothing."
        reader = f"The reader's output changes by {output_change:.0%}"
        if output_change >= self.output_change:
            return (
                "local",
                f"{task} {reader}: the two do talk, but the task is not shown to care.",
            )
        return "weak", f"{task} {reader}, under the cut-off of {self.output_change:.0%}."
