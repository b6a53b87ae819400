"""A report's findings in words. Each sentence is filled from a measurement in the graph."""

from typing import Any

from circuits.core.parts import is_head
from circuits.graph.build import Graph, Record

FIGURE_NAMES = {
    "kl_recovered": "KL recovered",
    "kl": "KL from the model, in nats",
    "agreement": "Agreement with the model's top token",
    "accuracy": "Accuracy",
    "accuracy_full": "The model's own accuracy",
    "faithfulness": "Faithfulness on the metric",
    "metric_circuit": "The circuit's metric",
    "metric_full": "The model's metric",
    "metric_empty": "The metric with every edge ablated",
}
_EDITED = "The figure was edited. If the edits were chosen by these numbers, they flatter it."


def number(value: float | None, span: list[float] | None = None, signed: bool = False) -> str:
    """A value, and after it any interval."""
    if value is None:
        return "no value"
    digits = 3 if 0 < abs(value) < 0.05 else 2
    form = f"{'+' * signed}z.{digits}f"
    text = f"{value:{form}}" + ("" if span is None else f" [{span[0]:{form}}, {span[1]:{form}}]")
    return text.replace("-", "−")


def estimate(record: Record, signed: bool = False) -> str:
    return number(record["mean"], record["interval"], signed)


def figure(record: Record, name: str) -> str:
    return number(record[name], record["intervals"].get(name))


def listed(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 2 else names)


def is_needed(removed: Record) -> bool:
    """Whether the circuit is surely worse without it."""
    change = removed["kl_recovered"]
    return (change["interval"] or [0, change["mean"]])[1] < 0


def quoted(text: str, most: int = 40) -> str:
    """A token, prompt or name on one line. Of a long one it keeps the end."""
    text = (text.strip(" ") or text).replace("\n", "\\n")
    return f"“{text if len(text) <= most else '…' + text[1 - most :]}”"


def parts_of(group: Record) -> list[str]:
    return [f"{name}@{group['at']}" for name in group["members"]]


def sufficient(metrics: Record, what: str) -> str:
    return (
        f"Run alone, {what} recovers {figure(metrics, 'kl_recovered')} of the KL. Its top token "
        f"is the model's at {figure(metrics, 'agreement')} of the scored positions, and its "
        f"faithfulness is {figure(metrics, 'faithfulness')}."
    )


def necessary(graph: Graph) -> str:
    rest = graph.graph["evidence"]["necessary"]
    return (
        f"Everything but the circuit recovers {figure(rest, 'kl_recovered')} of the KL, with "
        f"faithfulness {figure(rest, 'faithfulness')}."
    )


def specific(graph: Graph) -> str:
    controls = graph.graph["evidence"]["specific"]
    best = figure(max(controls, key=lambda each: each["kl_recovered"]), "kl_recovered")
    if "arrows" in graph.graph:
        swapped, heads = controls[0]["swapped"], sum(map(is_head, graph))
        if not swapped:
            return "This cannot be tested: the circuit's layers have no other heads to swap in."
        which = "its heads" if swapped == heads else f"{swapped} of its {heads} heads"
        return (
            f"With {which} swapped for others of the same layers, the best of {len(controls)} "
            f"circuits of the same shape recovers {best} of the KL."
        )
    sizes = sorted({each["size"] for each in controls})
    size = f"{sizes[0]:,}" + f" to {sizes[-1]:,}" * (len(sizes) > 1)
    return (
        f"The best of {len(controls)} random circuits of {size} pairs that reach the logits "
        f"recovers {best} of the KL."
    )


def minimal(graph: Graph) -> str:
    about = graph.graph
    sorts = {"boxes" if "arrows" in about else "groups": about["groups"]}
    sorts |= {"arrows": about.get("arrows", ()), "heads": graph.nodes.values()}
    tried = {name: [x["removed"] for x in own if x.get("removed")] for name, own in sorts.items()}
    counts = [f"{sum(map(is_needed, x))} of the {len(x)} {name}" for name, x in tried.items() if x]
    return (
        "Removing one at a time lowers the KL recovered, by more than its interval, for "
        f"{listed(counts) or 'nothing'}."
    )


def carried(record: Record) -> str:
    changes = [f"{estimate(own['kl'])} for {name}" for name, own in record["variables"].items()]
    return f"Taken from a donor prompt, it moves the model's output by a KL of {listed(changes)}."


def neurons(record: Record) -> str:
    """From a box's `neurons`."""
    text = (
        f"On {record['prompts']:,} prompts, removing its {record['n']:,} neurons from the whole "
        f"model moves the output by a KL of {number(record['kl'])}"
    )
    if record["enough"] is None:
        return f"{text}, which is too little to share out among them."
    if record["enough"] < record["n"]:
        text += f", and the leading {record['enough']:,} hold {number(record['kept'])} of that"
    else:
        text += ", and no half of them that was tried holds nine tenths of that"
    first = [f"{each['name']} ({each['share']:.0%})" for each in record["leading"][:5]]
    return f"{text}. The largest shares of their attribution go to {listed(first)}."


def written(record: Record) -> str:
    """What a box's MLPs write, from its `neurons`: the words whose logits surely move most."""
    names = {"answer": "the answer", "wrong": "the wrong answer", "donor": "the donor's answer"}
    sure = {
        names.get(word, f"the token at {word[1:]}"): each
        for word, each in record["writes"].items()
        if each["interval"] and each["interval"][0] * each["interval"][1] > 0
    }
    if not (first := sorted(sure, key=lambda word: -abs(sure[word]["mean"]))[:3]):
        return "Read as logits, what its MLPs write favours none of each prompt's own words."
    changes = [f"{word} {estimate(sure[word], signed=True)}" for word in first]
    return f"Read as logits, what its MLPs write gives {listed(changes)}, beside the mean token."


def stable(graph: Graph) -> str:
    if not (found := graph.graph["evidence"].get("stable")):
        return "This was not tested. It takes several more searches: ask for it with stability."
    heads = [share for name, share in found["heads"].items() if name in graph]
    others = [name for name, share in found["heads"].items() if name not in graph and share > 0.5]
    text = (
        f"Of {found['searches']} searches on resampled prompts, all keep "
        f"{sum(share == 1 for share in heads)} of the circuit's {len(heads)} heads, and most keep "
        f"{sum(share > 0.5 for share in heads)}."
    )
    if pairs := [x for *_, own in graph.edges(data="stability") for x in (own or {}).values()]:
        text += f" Of its {len(pairs)} pairs, all keep {sum(share == 1 for share in pairs)} and "
        text += f"most keep {sum(share > 0.5 for share in pairs)}."
    return text + (f" Most also keep {listed(others)}, which this circuit lacks." if others else "")


def backed_up(graph: Graph) -> str:
    found: Any = graph.graph["evidence"].get("backed_up")
    if not found:
        return "No box of heads writes the answer to the logits, so there was none to remove."
    group = next(group for group in graph.graph["groups"] if group["id"] == found["group"])
    text = (
        f"Removing {listed(parts_of(group))} from the whole model takes away a direct effect of "
        f"{estimate(found['direct_lost'])}, and the {found['metric']} metric goes from "
        f"{estimate(found['metric_clean'])} to {estimate(found['metric_removed'])}. "
    )
    backups = graph.graph["backups"]
    text += f"The direct effect of {listed(backups)} rises." if backups else "No backup was found."
    if relieved := [each["head"] for each in found["rose"] if each["suppresses"]]:
        text += f" That of {listed(relieved)} rises for another reason: with the answer weaker, "
        text += "there is less of it to suppress."
    return text


def limits(about: Record) -> list[str]:
    replaced = {
        "resample": "between each prompt and its corrupt pair. A head that does the same in both",
        "mean": "between each node's output and its mean. A head whose output never varies",
        "zero": "between each node's output and zero. A head that writes little",
    }
    return [
        f"The circuit explains the difference {replaced[about['ablation']]} is not found, however "
        "much the model needs it.",
        *[_EDITED] * ("edits" in about),
        f"The figures are on {about['n_held_out']:,} prompts, and hold for prompts like them. Each "
        "interval is a 95% bootstrap over those prompts; it does not cover the choice of circuit.",
        "A role describes attention and direct effects in the whole model. It is built by rule, "
        "and says nothing of what an MLP computes.",
        "Members are ordered by attributions, which are estimates. Removals are exact runs.",
    ]
