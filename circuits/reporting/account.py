"""A report in a few plain sentences: its question, and its figure from the input to the answer.

Each clause is filled from a measurement or an arrow. None names a task, a model or a head.
"""

from circuits.charts.mechanism_layout import token_runs
from circuits.charts.mechanism_words import counted
from circuits.core.parts import INTO
from circuits.graph.build import Graph, Record
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, arrow_id, is_input, nodes_of, weight_of
from circuits.reporting.sentences import figure, listed, number, quoted
from circuits.tasks.positions import OTHER

MOST_SENTENCES = 8
_NAMED = 2  # members of a box, and boxes that it feeds
_INPUTS = {"Q": "queries", "K": "keys", "V": "values", INTO: "MLPs"}
_WRITES = {"raises it": "raises that token", "lowers it": "lowers that token"}


def question(graph: Graph) -> str:
    about, example = graph.graph, graph.graph["example"]
    prompt = quoted("".join(example["tokens"]), 160)
    if "wrong" in example and "answer" in example:
        what = f"weigh {quoted(example['answer'])} against {quoted(example['wrong'])} after"
    elif "answer" in example:
        what = f"decide how likely {quoted(example['answer'])} is after"
    else:
        what = "predict the next token in"
    return f"Which parts of {about['model']} {what} prompts like {prompt}?"


def account(graph: Graph) -> list[str]:
    """The inputs, then the boxes that matter most in the order of their work, then the result."""
    outline = Outline.of(graph)
    groups = outline.in_order()
    inputs = [group for group in groups if is_input(group) and "measured_role" not in group]
    main = {arrow["source"] for arrow in outline.main_path}

    def importance(group: Record) -> tuple[bool, float]:
        leaving = sum(map(weight_of, outline.out_of(group["id"])))
        return group["id"] in main, leaving

    others = [group for group in groups if group not in inputs]
    told = sorted(others, key=importance, reverse=True)[: MOST_SENTENCES - 1 - bool(inputs)]
    sentences = [_inputs(graph, inputs)] if inputs else []
    sentences += [_box(graph, outline, group) for group in others if group in told]
    return [*sentences, _result(graph, outline, [group for group in others if group not in told])]


def _place(graph: Graph, at: str) -> str:
    """A position, with the example's word if it has just one there."""
    runs = [run for run in token_runs(graph.graph["example"]) if run["name"] == at]
    if at == OTHER:
        return "the unnamed tokens"
    short = len(runs) == 1 and 0 < len(runs[0]["text"].strip()) <= 24
    return f"{at} ({quoted(runs[0]['text'])})" if short else at


def _inputs(graph: Graph, groups: list[Record]) -> str:
    order = [run["name"] for run in token_runs(graph.graph["example"])]
    places = sorted({group["at"] for group in groups}, key=lambda at: [*order, at].index(at))
    nodes = [node for group in groups for node in nodes_of(group)]
    sorts = ["MLPs"] * any(x.is_mlp for x in nodes) + ["heads"] * any(x.is_head for x in nodes)
    text = f"The circuit starts from the input at {listed([_place(graph, at) for at in places])}"
    return text + (f", with the {listed(sorts)} that work on it there." if sorts else ".")


def _box(graph: Graph, outline: Outline, group: Record) -> str:
    members, at = group["members"], "the unnamed tokens" if group["at"] == OTHER else group["at"]
    more = len(members) - _NAMED
    names = members if more <= 1 else [*members[:_NAMED], f"{more} more"]
    start = f"At {at}, {quoted(group['name'], 80)} ({listed(names)})"
    if "measured_role" in group:
        return f"{start} has the role that you gave it: {group['role'].rstrip('.')}."
    clauses = []
    if group.get("attends") and group.get("attention") is not None:
        clauses.append(
            f"attends to {_place(graph, group['attends'])} with weight {number(group['attention'])}"
        )
    elif sources := [outline.by_id[arrow["source"]] for arrow in outline.into(group["id"])]:
        clauses.append(f"reads {_some([quoted(source['name'], 80) for source in sources])}")
    clauses += _outputs(outline, group)
    return f"{start} {', and '.join(clauses) or 'is joined to no other box'}."


def _outputs(outline: Outline, group: Record) -> list[str]:
    """Where its strongest arrow on the main path leads, or else its strongest, and with what."""
    main = {*map(arrow_id, outline.main_path)}
    arrows = sorted(outline.out_of(group["id"]), key=lambda arrow: arrow_id(arrow) not in main)
    if not arrows:
        return []
    first, carried = arrows[0], carried_words(arrows[0])
    if first["target"] == OUTPUT:
        effect = _WRITES.get(writes := group.get("writes"), writes)
        passes = f"writes {carried} to the logits" if carried else "writes to the logits"
        return [f"{passes}, where it {effect}" if effect else passes]
    alike = [x for x in arrows if (x["kinds"], carried_words(x)) == (first["kinds"], carried)]
    names = [quoted(outline.by_id[x["target"]]["name"], 80) for x in alike if x["target"] != OUTPUT]
    inputs = f"the {listed([_INPUTS[kind] for kind in first['kinds']])} of {_some(names)}"
    return [f"passes {carried} to {inputs}" if carried else f"feeds {inputs}"]


def carried_words(record: Record) -> str:
    """The variables that it carries, with `some` before one that it carries far less of."""
    slight = record.get("carries_some", ())
    return listed([f"{'some ' * (name in slight)}{name}" for name in record.get("carries", ())])


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return listed(
        [*names[:_NAMED], counted(more, "other box", "other boxes")] if more > 0 else names
    )


def _result(graph: Graph, outline: Outline, untold: list[Record]) -> str:
    about = graph.graph
    if outline.drawn is None:
        return (
            f"These are only the strongest links of a circuit that recovers "
            f"{figure(about, 'kl_recovered')} of the KL; they were never run alone."
        )
    rest = (
        f"With {_some([quoted(group['name'], 80) for group in untold])}, and" if untold else "With"
    )
    return (
        f"{rest} everything outside the figure ablated, this recovers "
        f"{figure(outline.drawn, 'kl_recovered')} of the KL, and has the model's top token "
        f"{outline.drawn['agreement']:.0%} of the time."
    )
