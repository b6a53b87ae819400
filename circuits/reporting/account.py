"""A report in a few plain sentences: its question, and its figure from the input to the answer.

Each clause is filled from a measurement or an arrow. None names a task, a model or a head.
"""

from collections import defaultdict

from circuits.charts.mechanism_layout import token_runs
from circuits.core.parts import INTO, is_head
from circuits.discovery.task_roles import UNCLEAR
from circuits.graph.build import Graph, Record
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, carried_by, is_input, nodes_of, weight_of
from circuits.reporting.sentences import figure, listed, quoted
from circuits.tasks.bad_rows import counted
from circuits.tasks.positions import OTHER

MOST_SENTENCES = 8
_NAMED = 2  # members of a box, and boxes that it feeds
_INPUTS = {"Q": "queries", "K": "keys", "V": "values", INTO: "MLPs"}
_WRITES = {"raises it": "raises", "lowers it": "lowers"}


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

    def importance(group: Record) -> tuple[bool, bool, float, float]:
        effect = abs(group.get("removed", {}).get("metric", {}).get("mean") or 0.0)
        leaving = sum(map(weight_of, outline.out_of(group["id"])))
        return group["id"] in main, not group["name"].startswith(UNCLEAR), effect, leaving

    others = [group for group in groups if group not in inputs]
    told = sorted(others, key=importance, reverse=True)[: MOST_SENTENCES - 1 - bool(inputs)]
    words = _examples(graph)
    sentences = [_inputs(outline, inputs, words)] if inputs else []
    sentences += [_box(outline, group, words) for group in others if group in told]
    return [*sentences, _result(graph, outline, [group for group in others if group not in told])]


def _examples(graph: Graph) -> dict[str, str]:
    """The example's words at each position that has one run of them."""
    runs = token_runs(graph.graph["example"])
    once = [run for run in runs if sum(x["name"] == run["name"] for x in runs) == 1]
    return {run["name"]: quoted(run["text"], 30) for run in once if run["text"].strip()}


def _place(at: str, words: dict[str, str]) -> str:
    """A position. The first time, it takes its word out of `words`."""
    if at == OTHER:
        return "the other tokens"
    return f"{at} ({words.pop(at)})" if at in words else at


def _inputs(outline: Outline, groups: list[Record], words: dict[str, str]) -> str:
    places = sorted({x["at"] for x in groups}, key=lambda at: [*outline.names, at].index(at))
    nodes = [node for group in groups for node in nodes_of(group)]
    sorts = ["MLPs"] * any(x.is_mlp for x in nodes) + ["heads"] * any(x.is_head for x in nodes)
    text = f"The circuit starts from the input at {listed([_place(at, words) for at in places])}"
    return text + (f", with the {listed(sorts)} that work on it there." if sorts else ".")


def _box(outline: Outline, group: Record, words: dict[str, str]) -> str:
    members = group["members"]
    if "attends" in group:  # its heads are what attend
        members = sorted(members, key=lambda name: not is_head(name))
    more = len(members) - _NAMED
    names = members if more <= 1 else [*members[:_NAMED], f"{more} more"]
    start = f"At {_place(group['at'], words)}, {_name(outline, group['id'])} ({listed(names)})"
    if "measured_role" in group:
        return f"{start} has the role that you gave it: {group['role'].rstrip('.')}."
    clauses = []
    if group.get("attends") and group.get("attention") is not None:
        clauses.append(
            f"pays {group['attention']:.0%} of its attention to {_place(group['attends'], words)}"
        )
    elif sources := [_name(outline, arrow["source"]) for arrow in outline.into(group["id"])]:
        clauses.append(f"reads {_some(sources)}")
    clauses += [f"carries {carried_words(group)}"] if group.get("carries") else []
    clauses += _outputs(outline, group)
    *first, last = clauses or ["is joined to no other box"]
    return f"{start} {''.join(f'{clause}, ' for clause in first)}{'and ' * bool(first)}{last}."


def _name(outline: Outline, box: str) -> str:
    return quoted(outline.by_id[box]["name"], 80)


def _outputs(outline: Outline, group: Record) -> list[str]:
    """Where its arrows on the main path lead, or else its strongest."""
    arrows = outline.out_of(group["id"])
    arrows = [arrow for arrow in arrows if arrow in outline.main_path][:_NAMED] or arrows[:1]
    by_kinds = defaultdict(list)
    for arrow in (arrow for arrow in arrows if arrow["target"] != OUTPUT):
        kinds = listed([_INPUTS[kind] for kind in arrow["kinds"]])
        by_kinds[kinds].append(_name(outline, arrow["target"]))
    inputs = " and ".join(f"the {kinds} of {listed(names)}" for kinds, names in by_kinds.items())
    clauses = [f"feeds {inputs}"] if inputs else []
    if all(arrow["target"] != OUTPUT for arrow in arrows):
        return clauses
    if group.get("writes") in _WRITES:
        return [*clauses, f"{_WRITES[group['writes']]} the attended token's logit"]
    return [
        *clauses,
        f"{group['writes']} in the logits" if group.get("writes") else "feeds the logits",
    ]


def carried_words(record: Record) -> str:
    return listed(carried_by(record))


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
    rest = _some([_name(outline, group["id"]) for group in untold])
    whole = f"the figure, which also has {rest}," if rest else "the figure"
    return (
        f"With everything else ablated, {whole} recovers "
        f"{figure(outline.drawn, 'kl_recovered')} of the KL, and has the model's top token "
        f"{outline.drawn['agreement']:.0%} of the time."
    )
