"""A mean over the very prompts that it is tested on still holds what a part wrote on them."""

import warnings

from circuits.ablation.experiment import Experiment

ENOUGH_PROMPTS = 8  # for no one prompt to be much of their mean


class LeakWarning(UserWarning):
    """The mean that replaces a part comes from one text, or from only a few prompts."""


def warn_of_leak(experiment: Experiment) -> tuple[str, ...]:
    """Called by a verb. It also gives the warning, if there is one, for the result's notes."""
    own_mean = experiment.ablation == "mean" and experiment.reference is None
    if not own_mean or (count := len(set(experiment.means.prompts.clean))) >= ENOUGH_PROMPTS:
        return ()
    source = "this text alone" if count == 1 else f"only these {count} prompts"
    note = (
        f"The mean that replaces a part comes from {source}, so it leaks what the part wrote "
        "about the answer, and can hide or reverse its effect. Give reference prompts, such as "
        "the built-in task text, or use the ablation zero."
    )
    warnings.warn(note, LeakWarning, stacklevel=5)
    return (note,)
