"""Flags as values, and those that several commands share.

A command lists its flags in `@command`. One that no other command takes is written there, and one
that others take is written here, once. The flags of a task are in `task_flags`.
"""

import argparse
from pathlib import Path
from typing import Any

from circuits.core.verdicts import ABLATIONS, Cutoffs
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES


class Flag:
    """It takes what `add_argument` takes."""

    def __init__(self, *names: str, **settings: Any) -> None:
        self.names, self.settings = names, settings

    def but(self, **changes: Any) -> "Flag":
        """The same flag, for a command that needs it or gives it another default."""
        return Flag(*self.names, **self.settings | changes)

    def add_to(self, parser: Any) -> None:
        parser.add_argument(*self.names, **self.settings)


class Flags:
    """Flags that go together. With a `title`, the help gives them a heading."""

    def __init__(self, *members: "Flag | Flags", title: str = "", about: str | None = None) -> None:
        self.members, self.title, self.about = members, title, about

    def add_to(self, parser: Any) -> None:
        group = self._group(parser)
        for member in self.members:
            member.add_to(group)

    def _group(self, parser: Any) -> Any:
        return parser.add_argument_group(self.title, self.about) if self.title else parser


class OneOf(Flags):
    """Flags that exclude each other."""

    def __init__(self, *members: Flag, required: bool = False) -> None:
        super().__init__(*members)
        self.required = required

    def _group(self, parser: Any) -> Any:
        return parser.add_mutually_exclusive_group(required=self.required)


def switch(name: str, help: str) -> Flag:
    return Flag(name, action="store_true", help=help)


def count(name: str, help: str, default: int | None = None) -> Flag:
    return Flag(name, type=int, default=default, metavar="N", help=_with_default(help, default))


def number(name: str, help: str, default: float | None = None) -> Flag:
    return Flag(name, type=float, default=default, metavar="X", help=_with_default(help, default))


def position(name: str, help: str) -> Flag:
    """A position's name, or a token's index."""
    return Flag(name, type=_name_or_index, metavar="AT", help=help)


def graph_file(name: str) -> Flag:
    about = "graph JSON, ours or EAP-IG's, or MIB's .pt"
    return Flag(name, type=Path, metavar=name.upper(), help=about)


def _with_default(help: str, default: object) -> str:
    return help if default is None else f"{help} (default: %(default)s)"


def _name_or_index(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text


DEVICE = Flag("--device", help="cpu, cuda, cuda:N, cuda:0,cuda:1 or mps (default: CUDA if present)")
OUTPUT = Flag("-o", "--output", metavar="FILE")
EVERY_ANALYSIS = Flags(
    DEVICE,
    Flag(
        "--memory",
        type=float,
        metavar="GB",
        help="to work in, beyond the model (default: 2, or half of what a GPU has free)",
    ),
    count("--seed", "for random prompts and samples", 0),
)

LOADING = Flags(
    Flag(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 holds the weights in half the memory",
    ),
    Flag(
        "--stream",
        action=argparse.BooleanOptionalAction,
        help="read each layer from the files when it is run (default: if it would not fit)",
    ),
    Flag(
        "--precision",
        choices=("float32", "fast"),
        default="float32",
        help="fast allows bfloat16 products in scores, estimates and searches",
    ),
    Flag("--no-bos", dest="bos", action="store_false", help="add no start token"),
)
MODEL = Flags(Flag("model", metavar="MODEL", help="a hub name, a folder, or toy"), LOADING)
CACHE = Flag("--no-cache", dest="cache", action="store_false", help="compute afresh")
SCHEDULER = Flag("--scheduler", metavar="ADDRESS", help="share the work out on this Dask cluster")

REPLACEMENT = Flag(
    "--ablation", choices=ABLATIONS, help="default: resample if the task has pairs, else mean"
)
REFERENCE = Flag("--reference", metavar="T", help="a task or file whose prompts give the mean")
ABLATION = Flags(REPLACEMENT, REFERENCE, title="ablation")
CUTOFFS = Flags(
    number("--min-effect", "the least size of a confirmed effect", Cutoffs.effect),
    number("--min-stderrs", "the least standard errors of a confirmed effect", Cutoffs.stderrs),
    number(
        "--min-output-change",
        "the least change in the reader's output that is local",
        Cutoffs.output_change,
    ),
    title="verdicts",
)

MEASURE = Flag("--measure", choices=MEASURES, default=DEFAULT_MEASURE)
CALIBRATION = Flag("--calibration", metavar="FILE", help="your own text, for calibrated")
DISTANCE = count("--distance", "from key to query, if rotary", 0)

GRAPH = graph_file("graph")
FIGURE = Flag("--figure", metavar="FILE", help="draw it, as .svg, .png, .pdf or .html")
PARTS = Flag("--part", action="extend", nargs="+", required=True, metavar="PART")
HEAD = Flag("--head", required=True, metavar="H", help="such as L5H1")
EDGE = Flag("--edge", required=True, metavar="E", help="such as L4H11:L5H1:K")
HEADS_ONLY = switch("--heads-only", "leave out every part that is not a head")
MAX_PROMPTS = count("--max-prompts", "of a larger task, use a random N")
