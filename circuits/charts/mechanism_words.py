"""The words round a report's figure: its title, warnings and number above, and the prompt below."""

from itertools import pairwise

from circuits.charts import style
from circuits.charts.mechanism_layout import (
    BOTTOM,
    MARGIN,
    Placed,
    shortened,
    text_width,
    token_runs,
    wrapped,
)
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.outline import Outline
from circuits.tasks.bad_rows import counted

INK, FAINT, _WARNING = "#1A1A1A", "#5F6670", "#B23C00"
_TOKEN_SIZE = 14
_WIDEST_FONT = 1.15  # times the one that is measured, for a browser that lacks it
_DRAFT = "A first draft, while the search goes on."


def text(
    x: float,
    y: float,
    words: str,
    size: float,
    colour: str = INK,
    align: str = "center",
    weight: str = "normal",
    slant: str = "normal",
) -> Record:
    row = {"x": x, "y": y, "text": words, "size": size, "color": colour}
    return row | {"look": f"{align} {weight} {slant}"}


def title_of(graph: Graph) -> str:
    about = graph.graph
    return str(about.get("title") or f"{about.get('model')} on {about.get('task')}")


def warnings_of(graph: Graph) -> list[str]:
    """The notes that stand at the top of every form. A report with no `arrows` marks none."""
    return list(graph.graph.get("warnings" if "arrows" in graph.graph else "notes", ()))


def figure_size(outline: Outline) -> str:
    boxes = counted(len(outline.groups), "box", "boxes")
    return f"{boxes} and {counted(len(outline.arrows), 'arrow')}"


def caption(graph: Graph, outline: Outline) -> str:
    """What is drawn, with the number for exactly that."""
    about, drawn = graph.graph, outline.drawn
    size = figure_size(outline)
    if "arrows" not in about:
        hidden = f", without {counted(outline.hidden, 'slight group')}" if outline.hidden else ""
        return (
            f"The strongest links of a circuit of {describe_size(graph)}{hidden}. This selection "
            "was never run alone, so it has no score. Make the report again for one that was."
        )
    if drawn is None:
        return f"{size}, which have not been run."
    found = ", ".join(
        f"{name} {drawn[key]:z.2f}".replace("-", "−")
        for key, name in (
            ("kl_recovered", "KL recovered"),
            *((x, x) for x in ("agreement", "faithfulness")),
        )
        if drawn.get(key) is not None
    )
    if about.get("draft"):
        return f"Its {size}, run alone on search prompts: {found}."
    prompts = counted(about["n_held_out"], "held-out prompt")
    return f"These {size}, run alone: {found} ({prompts}, {about['ablation']} ablation)."


def heading(
    graph: Graph, outline: Outline, room: float, titled: bool, compared: bool
) -> list[Record]:
    """Lines of text, from the top. They are not yet placed."""
    key = (
        "An arrow enters queries (Q), keys (K) or values (V), or else MLPs. The main path is thick."
    )
    key += " Italics and colours say which variables are carried." * any(
        x.get("carries") for x in outline.arrows
    )
    key += " Matched boxes share a letter and a colour." * compared
    blocks = [(title_of(graph), 16, INK, "bold", 3)] * titled
    blocks += [(f"Warning: {x}", 12, _WARNING, "bold", 6) for x in warnings_of(graph) * titled]
    blocks += [(_DRAFT, 12, _WARNING, "bold", 1)] * bool(graph.graph.get("draft"))
    blocks += [(caption(graph, outline), 12, INK, "normal", 4), (key, 11, FAINT, "normal", 3)]
    return [
        text(0, 0, line, size, colour, "left", weight)
        for words, size, colour, weight, most in blocks
        for line in wrapped(words, room / _WIDEST_FONT, size, most, weight == "bold")
    ]


def prompt(example: Record, placed: Placed, width: float) -> list[Record]:
    """Under each column its tokens and its position's name, and between them the other tokens."""
    runs, y = token_runs(example), BOTTOM - 12
    homes = {run["name"]: n for n, run in enumerate(runs) if run["home"]}
    rows, gaps = [], [(-1, MARGIN - 8.0, MARGIN - 8.0)]
    for at, (left, _, right, _) in placed.columns.items():
        x, room = (left + right) / 2, right - left + 4
        words = _legible(runs[homes[at]]["text"]) if at in homes else ""
        words = shortened(words, room, _TOKEN_SIZE, bold=True)
        rows.append(text(x, y, words, _TOKEN_SIZE, weight="bold"))
        rows.append(text(x, y - 17, shortened(at, room, 11.5), 11.5, FAINT))
        half = text_width(words, _TOKEN_SIZE, bold=True) / 2
        gaps += [(homes[at], x - half - 5, x + half + 5)] if at in homes else []
    for (first, _, left), (last, right, _) in pairwise([*gaps, (len(runs), width - 4, 0)]):
        if between := "".join(run["text"] for run in runs[first + 1 : last]):
            words = shortened(_legible(between), right - left, 12)
            rows.append(text((left + right) / 2, y, words, 12, FAINT))
    return [row for row in rows if row["text"]]


def _legible(tokens: str) -> str:
    return tokens.strip(" ").replace("\n", "\\n") if tokens.strip() else style.token_label(tokens)
