"""A task's prompts for people to read: their tokens, their positions, and how pairs line up."""

from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from circuits.models.vocabulary import Vocabulary
from circuits.tasks.positions import END, OTHER, line_up, token_names
from circuits.tasks.token_ids import Answers, Ids, tokens_of

if TYPE_CHECKING:
    import pandas as pd

    from circuits.tasks.task import Task

NOTEBOOK_ROWS = 10

_SHOWN_ANSWERS = 4
_VISIBLE = {code: repr(chr(code))[1:-1] for code in range(32)} | {ord(" "): "·"}
_TOKEN = "border:1px solid #8886;border-radius:3px;margin-right:1px;white-space:pre-wrap"


def show(vocabulary: Vocabulary, ids: Ids) -> str:
    """Tokens as text with their boundaries marked: `[The][·sky][·is]`."""
    return "".join(f"[{piece}]" for piece in vocabulary.pieces(list(ids))).translate(_VISIBLE)


def show_answers(vocabulary: Vocabulary, answers: Answers) -> str:
    """Alternatives have bars between them: `[·is] | [·New][·Delhi]`."""
    shown = [show(vocabulary, tokens_of(answer)) for answer in answers[:_SHOWN_ANSWERS]]
    return " | ".join(shown + ["…"] * (len(answers) > _SHOWN_ANSWERS))


def show_line_up(
    vocabulary: Vocabulary, clean: Ids, corrupt: Ids, other: str = "corrupt prompt"
) -> str:
    """The clean tokens that are replaced, and what stands in for each, in order."""
    lined = line_up(clean, corrupt)
    runs = groupby(range(len(clean)), key=lambda at: clean[at] != corrupt[lined[at]])
    parts = [
        f"{show(vocabulary, tuple(clean[at] for at in run))} <- "
        f"{show(vocabulary, tuple(corrupt[lined[at]] for at in run))}"
        for run in [list(run) for differs, run in runs if differs]
    ]
    if extra := tuple(corrupt[at] for at in sorted({*range(len(corrupt))} - {*lined})):
        parts.append(f"only in the {other}: {show(vocabulary, extra)}")
    return "; ".join(parts) or "the same tokens"


def show_positions(vocabulary: Vocabulary, task: "Task", row: int) -> str:
    """Each name with its tokens: `country [·Japan]; country+1 [,]; END [·is]`."""
    named = _named_tokens(task, row).items()
    return "; ".join(f"{name} {show(vocabulary, ids)}" for name, ids in named if name != OTHER)


def describe(task: "Task") -> str:
    """The task's size and metric, and how a user's table was read."""
    size = f"{len(task):,} prompt{'s' * (len(task) > 1)}"
    return " ".join([f"{task.name}: {size}, judged by {task.metric}.", *task.notes])


def task_frame(task: "Task") -> "pd.DataFrame":
    import pandas as pd

    vocabulary = task.vocabulary or _no_tokenizer()

    def text(ids: Ids) -> str:
        return vocabulary.decode(list(ids[task.start_token and ids[0] == vocabulary.bos :]))

    def texts(answers: Answers) -> str | list[str]:
        words = [vocabulary.decode(list(tokens_of(answer))) for answer in answers]
        return words if len(words) > 1 else words[0]

    columns: dict[str, list] = {"clean": list(map(text, task.clean))}
    columns |= {"corrupt": list(map(text, task.corrupt))} if task.corrupt else {}
    for name, column in (("answer", task.answers), ("wrong", task.wrong)):
        columns |= {name: list(map(texts, column))} if column else {}
    donors: dict[str, list] = {}
    for name, variable in task.variables.items():
        donors[f"variable:{name}"] = list(map(text, variable.donors))
        if answers := task.donor_answers(name):
            donors[f"variable:{name}:answer"] = list(map(texts, answers))
    return pd.DataFrame(columns | layout_columns(vocabulary, task) | donors | label_columns(task))


def label_columns(task: "Task") -> dict[str, list]:
    return {f"label:{name}": list(values) for name, values in task.labels.items()}


def donor_columns(vocabulary: Vocabulary, task: "Task") -> dict[str, list[str]]:
    """For each variable and prompt: the tokens that its donor changes, and the donor's answer."""
    columns = {}
    for name, variable in task.variables.items():
        pairs = zip(task.clean, variable.donors, strict=True)
        shown = [show_line_up(vocabulary, *pair, "donor") for pair in pairs]
        for row, answers in enumerate(task.donor_answers(name) or ()):
            same = task.answers is not None and answers == task.answers[row]
            shown[row] += f"; answer {'unchanged' if same else show_answers(vocabulary, answers)}"
        columns[f"variable:{name}"] = shown
    return columns


def layout_columns(vocabulary: Vocabulary, task: "Task") -> dict[str, list[str]]:
    """For each prompt: its named tokens, how its pair lines up, and where it came from."""
    columns = {}
    if task.positions is not None or task.corrupt is not None:
        columns["named_tokens"] = [show_positions(vocabulary, task, i) for i in range(len(task))]
    if task.corrupt is not None:
        pairs = zip(task.clean, task.corrupt, strict=True)
        columns["lines_up"] = [show_line_up(vocabulary, *pair) for pair in pairs]
    columns |= {"origin": list(task.origins)} if task.origins else {}
    return columns


def task_html(task: "Task") -> str:
    """The first prompts as boxed tokens, with the name of each position after its tokens."""
    vocabulary = task.vocabulary or _no_tokenizer()
    body = []
    for row in range(min(len(task), NOTEBOOK_ROWS)):
        cells = {"clean": _tokens_html(vocabulary, task.clean[row], token_names(task, row))}
        if task.corrupt is not None:
            pair = task.corrupt[row]
            cells["corrupt"] = _tokens_html(vocabulary, pair, [OTHER] * len(pair))
        for name, column in (("answer", task.answers), ("wrong", task.wrong)):
            cells |= {name: escape(show_answers(vocabulary, column[row]))} if column else {}
        body.append("".join(f'<td style="text-align:left">{cell}</td>' for cell in cells.values()))
    header = "".join(f'<th style="text-align:left">{name}</th>' for name in cells)
    table = "".join(f"<tr>{line}</tr>" for line in (header, *body))
    more = len(task) - len(body)
    footer = f"<p>And {more:,} more: see <code>frame()</code>.</p>" if more else ""
    footer += f"<p>Variables: {escape(', '.join(task.variables))}.</p>" if task.variables else ""
    # The two classes keep a notebook from reading a prompt's dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(describe(task))}</p>'
        f"<table>{table}</table>{footer}</div>"
    )


def _tokens_html(vocabulary: Vocabulary, ids: Ids, names: list[str]) -> str:
    parts = []
    for name, run in groupby(zip(ids, names, strict=True), key=lambda pair: pair[1]):
        marked = name not in (OTHER, END) and not name.endswith("+1")
        style = _TOKEN + ";background:#e69f0044" * marked
        pieces = (vocabulary.piece(token).translate(_VISIBLE) for token, _ in run)
        parts += [f'<span style="{style}">{escape(piece)}</span><wbr>' for piece in pieces]
        parts += [f"<sub>{escape(name)}</sub> "] * marked
    return "".join(parts)


def _named_tokens(task: "Task", row: int) -> dict[str, Ids]:
    named: dict[str, list[int]] = {}
    for token, name in zip(task.clean[row], token_names(task, row), strict=True):
        named.setdefault(name, []).append(token)
    return {name: tuple(ids) for name, ids in named.items()}


def _no_tokenizer() -> Vocabulary:
    """For a task that was not made by `make_task`, whose tokens show as their ids."""
    return Vocabulary(None, 0)
