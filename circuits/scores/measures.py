"""The registry of measures. It imports nothing, so help texts and pages can read it at once."""

from typing import NamedTuple


class Measure(NamedTuple):
    sees: str
    comparison: str = "frobenius"  # a function of `engine.pairs`
    whitened: bool = False
    needs_text: bool = False
    adjusts: str | None = None  # the measure whose scores it starts from


DEFAULT_MEASURE = "frobenius"
MEASURES = {
    "frobenius": Measure("The field's standard: how much of the writer's map the reader passes."),
    "tight": Measure("Frobenius over the most that these two spectra allow.", "tight"),
    "spectral": Measure("The single strongest channel.", "spectral"),
    "overlap": Measure(
        "How far the written and read subspaces meet, whatever the gain.", "overlap"
    ),
    "whitened": Measure("Frobenius in the basis that whitens the token embeddings.", whitened=True),
    "calibrated": Measure(
        "The share of what the reader reads, on real text, that comes from the writer.",
        needs_text=True,
    ),
    "responsive": Measure(
        "Calibrated, times how strongly the reader responds to that input.",
        needs_text=True,
        adjusts="calibrated",
    ),
}
