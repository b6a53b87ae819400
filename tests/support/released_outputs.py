"""The numbers that every public verb gives on a small model, through the public API alone.

`tests/fixtures/outputs-0.1.0.json` holds a sample of them, as release 0.1.0 computed them.
"""

import numpy as np
import pandas as pd

import circuits

TEXT = "a tale of two cities"
PAIRS = [
    {"clean": "ab: cat, c", "corrupt": "ab: dog, c", "answer": "a", "wrong": "o"},
    {"clean": "some red r", "corrupt": "some tan r", "answer": "e", "wrong": "a"},
    {"clean": "it is up, u", "corrupt": "it is on, u", "answer": "p", "wrong": "n"},
    {"clean": "we saw ten, t", "corrupt": "we saw six, t", "answer": "e", "wrong": "i"},
]
PLAIN = ["one two three", "a short one", "the longest prompt of all"]
CIRCUIT = [
    *("embed:L0H1:V", "embed:L0H1:K", "embed:MLP0", "embed:L1H2:Q", "L0H1:L1H2:K", "MLP0:L1H2:V"),
    *("L1H2:MLP2", "L0H3:L2H0:V", "L2H0:logits", "MLP2:logits", "L1H2:logits", "embed:logits"),
]


def verbs(model):
    """By name: a function that gives a table, an array or a list of numbers."""
    pairs = circuits.make_task(model, PAIRS, verbatim=True)
    plain = circuits.make_task(model, PLAIN)
    repeats = circuits.make_task(model, "induction", n_prompts=2)
    edge = "L0H1:L2H2:K"

    def verified():
        graph = circuits.build_graph(circuits.score(model), edges=6)
        graph = circuits.verify_graph(model, graph, pairs, exact=0)
        records = [data[-1] for *_, data in sorted(graph.edges(keys=True, data="verifications"))]
        return pd.DataFrame(records)[["effect", "stderr", "pattern_change", "output_change"]]

    def evaluated(task):
        record = circuits.evaluate_circuit(model, CIRCUIT, task).graph.graph
        names = "kl_recovered", "metric_circuit", "metric_full", "metric_empty", "kl_empty"
        return [record[name] for name in names]

    def controls(**options):
        return circuits.verify(model, edge, repeats, controls=True, **options).controls

    return {
        **{
            f"score {measure}": lambda measure=measure: circuits.score(model, measure).frame()
            for measure in ("frobenius", "spectral", "calibrated", "responsive")
        },
        "verify": lambda: circuits.verify(model, edge, repeats).frame(),
        "verify zero": lambda: circuits.verify(
            model, "L0H0:L1H3:V", pairs, ablation="zero"
        ).frame(),
        "verify mean": lambda: circuits.verify(model, "L1H0:L2H3:Q", plain).frame(),
        "verify head": lambda: circuits.verify(model, edge, pairs, scope="head").frame(),
        "controls": controls,
        "controls head": lambda: controls(scope="head", ablation="mean"),
        "sweep": lambda: circuits.sweep(model, pairs, exact=5).frame(),
        "sweep mean": lambda: circuits.sweep(model, plain, exact=3).frame(),
        "verify_graph": verified,
        "trust": lambda: circuits.trust(model, repeats, measures=["tight"]).frame(),
        "check_task": lambda: circuits.check_task(model, pairs).frame(),
        "head_roles": lambda: circuits.head_roles(model).frame(),
        "attention": lambda: circuits.attention(model, TEXT).pattern("L2H1"),
        "decompose": lambda: circuits.decompose(model, "L2H1", TEXT).matrix(),
        "attribute_logits": lambda: circuits.attribute_logits(model, TEXT).frame(),
        "ablate_heads": lambda: circuits.ablate_heads(model).frame(),
        "ablate_heads set": lambda: circuits.ablate_heads(
            model, ["L0H1", "L1H2"], TEXT, ablation="mean"
        ).by_token(),
        "weight_circuit": lambda: circuits.weight_circuit(model, "L1H0", extended=True).top1,
        "edge_channels": lambda: (
            circuits.edge_channels(model, edge, ablate=0, task=pairs).ablations
        ),
        "rank_paths": lambda: circuits.rank_paths(model, "L2H0").frame(),
        "find_erasers": lambda: circuits.find_erasers(model).frame()["cosine"],
        "evaluate_circuit": lambda: evaluated(pairs),
        "evaluate_circuit mean": lambda: evaluated(plain),
        "discover": lambda: circuits.discover(
            model, pairs, edges=20, steps=2, baselines=False
        ).frame()["kl_recovered"],
        **{
            f"patch {by}": lambda by=by: circuits.patch_activations(
                model, pairs, by=by, prompt=0
            ).frame()["effect"]
            for by in ("residual", "attention", "mlp", "head")
        },
        "patch edge": lambda: circuits.patch_activations(
            model, plain, edge="MLP0:L1H1:V", prompt=0
        ).frame()["effect"],
    }


def numbers(result, columns=None):
    """A result's numbers in a flat array, and which columns they are from if it is a table."""
    if isinstance(result, pd.DataFrame):
        columns = columns or list(result.select_dtypes("float").columns)
        result = result[columns]
    return np.asarray(result, dtype=float).ravel(), columns


def sample(values, most=12):
    """A few of them, evenly spread."""
    return values[np.unique(np.linspace(0, len(values) - 1, most).astype(int))]
