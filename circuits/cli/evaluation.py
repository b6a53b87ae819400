"""`circuits evaluate`: run a circuit from a file, ours or another tool's."""

import argparse
import sys
from typing import Any

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import switch
from circuits.cli.task_flags import ablation_options, task_flags, task_from_args
from circuits.core.errors import InputError

_FIGURES = {
    "kl_recovered": "KL recovered",
    "kl": "KL, in nats",
    "agreement": "Agreement with the model's top token",
    "faithfulness": "Faithfulness",
    "accuracy": "Accuracy",
    "accuracy_full": "Accuracy of the whole model",
    "cpr": "MIB's CPR (higher is better)",
    "cmd": "MIB's CMD (lower is better)",
}
_OF_THE_FILE = (
    "format",
    "version",
    "measure",
    "baseline",
    "source",
    "order",
    "n_edges",
    "eap_scores",
)


@command(
    "JSON of the circuit's figures",
    flags.MODEL,
    flags.GRAPH,
    switch("--mib", "also compute MIB's CPR and CMD"),
    flags.ABLATION,
    task_flags(None, "required"),
)
def evaluate(args: argparse.Namespace) -> None:
    """Run a circuit with every other edge ablated, and measure how well it does a task."""
    if args.task is None:
        raise InputError("evaluate needs the task to run the circuit on. Add one: --task ioi")
    from circuits.graph.build import unit_of
    from circuits.graph.circuit_graphs import circuit_parts, describe_size

    graph = circuits.load_graph(args.graph)
    with common.progress_bar():
        model = common.load_model(args)
        task, options = task_from_args(args, model), ablation_options(args, model)
        result = circuits.evaluate_circuit(model, graph, task, mib=args.mib, **options)
    record = {name: value for name, value in result.graph.graph.items() if name not in _OF_THE_FILE}
    if unit_of(result.graph) == "edge":
        record["edges"] = result.graph.number_of_edges()
    else:
        record["nodes"] = len(circuit_parts(result.graph))
    common.write_json(args, record, _summary(describe_size(result.graph), record))
    for note in result.notes:
        print(note, file=sys.stdout if args.output is None else sys.stderr)


def _summary(size: str, record: dict[str, Any]) -> str:
    heading = "on {n_prompts:,} prompts of {task}, with {ablation} ablation."
    lines = [f"A circuit of {size}, {heading.format_map(record)}"]
    for name, label in _FIGURES.items():
        if record.get(name) is not None:
            interval = record.get("intervals", {}).get(name)
            spread = " (95% interval {:.3f} to {:.3f})".format(*interval) if interval else ""
            lines.append(f"{label}: {record[name]:.3f}{spread}")
    return "\n".join(lines)
