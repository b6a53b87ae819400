"""Circuits' figures and attributions from their definitions, one prompt at a time."""

import torch

from tests.support.patched import PatchedRun


def ablated_outputs(hf, task, whole=None):
    """For each prompt, what each node's edges carry when they are left out."""
    if task.corrupt is not None:
        return [PatchedRun(hf, prompt).outputs for prompt in task.corrupt]
    runs = [PatchedRun(hf, prompt).outputs for prompt in task.clean]
    averaged = runs if whole is None else [PatchedRun(hf, x).outputs for x in whole.clean]
    means = {node: torch.cat([run[node][1:] for run in averaged]).mean(0) for node in runs[0]}
    return [
        {node: torch.cat([x[:1], means[node].expand_as(x[1:])]) for node, x in run.items()}
        for run in runs
    ]


def metric(task, row, logits):
    if task.metric == "next-token":
        targets = torch.tensor(task.clean[row][1:])[:, None]
        return logits[:-1].log_softmax(-1).gather(1, targets)[task.first_scored :].mean()
    return logits[-1, task.answers[row][0]] - logits[-1, task.wrong[row][0]]


def kl(task, full, logits):
    rows = (full.softmax(-1) * (full.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
    return rows[task.first_scored : -1].mean() if task.metric == "next-token" else rows[-1]


def figures(hf, task, circuit, whole=None):
    """(faithfulness, KL recovered) of a set of (source, target, key) edges.

    A mean is over the prompts of `whole`, if the task is a part of that.
    """
    totals = torch.zeros(2, 3, dtype=torch.float64)
    for row, ablated in enumerate(ablated_outputs(hf, task, whole)):
        full = hf(torch.tensor([task.clean[row]])).logits[0]
        runs = [run_circuit(hf, task.clean[row], edges, ablated) for edges in (circuit, set())]
        totals[0] += torch.stack([metric(task, row, logits) for logits in (*runs, full)])
        totals[1, :2] += torch.stack([kl(task, full, logits) for logits in runs])
    (kept, empty, whole), (kl_kept, kl_empty, _) = totals.tolist()
    return (kept - empty) / (whole - empty), 1 - kl_kept / kl_empty


def run_circuit(hf, prompt, edges, ablated):
    return PatchedRun(hf, prompt, lambda edge, x: x if edge in edges else ablated[edge[0]]).logits


def attribution(hf, task, edges, points):
    """Each edge's (clean − ablated output) · gradient, averaged over points and prompts."""
    index = {edge: number for number, edge in enumerate(edges)}
    probes = torch.zeros(len(edges), dtype=torch.float64, requires_grad=True)
    for row, ablated in enumerate(ablated_outputs(hf, task)):
        clean = PatchedRun(hf, task.clean[row]).outputs
        change = {node: clean[node] - ablated[node] for node in clean}
        for share in points:
            start = {"embed": ablated["embed"] + share * change["embed"]}
            with torch.enable_grad():
                run = PatchedRun(
                    hf,
                    task.clean[row],
                    carry=lambda edge, x, change=change: x + probes[index[edge]] * change[edge[0]],
                    write=start.get,
                )
                metric(task, row, run.logits).backward(inputs=[probes])
    return probes.grad / len(points) / len(task)
