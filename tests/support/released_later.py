"""The verbs that came after 0.1.0, and the shape of the public interface, by public names alone.

`tests/fixtures/release-08b3010` holds what these gave in that release. Every task here is so small
that no sample is drawn, and no search is run, whose result would hang on near-ties.
"""

import inspect

import numpy as np

import circuits
from tests.support.released_outputs import CIRCUIT, PAIRS, PLAIN, TEXT

FAMILIES = ("gpt2", "llama", "gemma2")
NAMED = [
    {"clean": "ab: cat, c", "corrupt": "ab: dog, c", "answer": "at", "wrong": "og", "@word": "cat"},
    {"clean": "so red, r", "corrupt": "so blue, r", "answer": "ed", "wrong": "l", "@word": "red"},
    {"clean": "it is up, u", "corrupt": "it is on, u", "answer": "p", "wrong": "n", "@word": "up"},
    {"clean": "a ten, t", "corrupt": "a six, t", "answer": "e", "wrong": "i", "@word": "ten"},
]
TEMPLATES = {
    "templates": ["my {pet} is a", "that {pet} was a"],
    "values": [{"pet": "cat", "answer": "t"}, {"pet": "dog", "answer": "g"}],
}
BY_POSITION = [
    *("embed:L0H1:V@word", "embed:L0H1:K@word", "embed:MLP0@word", "embed:MLP0@END"),
    *("embed:L1H2:Q@END", "L0H1:L1H2:K@word", "MLP0:L1H2:V@word", "L1H2:MLP2@END"),
    *("MLP2:logits@END", "L1H2:logits@END", "MLP0:logits@END"),
]


def verbs(model):
    """By name: a function that gives a table, an array or a list of numbers."""
    task = circuits.make_task(model, NAMED, verbatim=True)
    pairs = circuits.make_task(model, PAIRS, verbatim=True)
    plain = circuits.make_task(model, PLAIN)
    several = ["L0H1", "MLP1", "L1H0:L2H3:V", "L2H2:logits"]

    def ablated(remove=(), on=task, **options):
        return lambda: circuits.ablate(model, remove, on, **options).frame()

    def generated(prompt, **options):
        def letters():
            texts = circuits.generate(model, prompt, tokens=3, **options)
            return [ord(letter) for letter in "".join(texts)]

        return letters

    def captured(name, **options):
        return lambda: np.concatenate(
            [np.ravel(row) for row in circuits.activations(model, task, [name], **options)[name]]
        )

    def evaluated(circuit, **options):
        return lambda: circuits.evaluate_circuit(model, circuit, task, **options).summary()

    def patched(**options):
        return lambda: circuits.patch_activations(model, task, **options).frame()

    def checked(given, **options):
        made = circuits.make_task(model, given, verbatim=True, **options)
        return lambda: circuits.check_task(model, made).frame()

    return {
        "check templates": checked(TEMPLATES),
        "check first token": checked(NAMED, answer="first"),
        "ablate": ablated(several),
        "ablate zero": ablated(several, ablation="zero"),
        "ablate mean": ablated(several, ablation="mean", reference=task),
        "ablate mean of others": ablated(["L1H1"], plain, ablation="mean", reference=pairs),
        "ablate positions": ablated(["L0H1@word", "L1H2@END", "MLP0:L1H0:K@word"]),
        "ablate keep": ablated(keep=CIRCUIT),
        "ablate keep positions": ablated(keep=BY_POSITION),
        "ablate keep and remove": ablated(["L1H2"], keep=CIRCUIT),
        "generate": generated(TEXT),
        "generate without": generated(pairs, remove=["L0H1", "MLP2"], ablation="zero"),
        "activations head": captured("L1H2"),
        "activations mlp": captured("MLP1", corrupt=True),
        "activations without": captured("L2H0", remove=["L0H1@word"]),
        "verify position": lambda: circuits.verify(model, "L0H1:L2H2:K@word", task).frame(),
        "sweep position": lambda: circuits.sweep(model, task, position="word", exact=0).frame(),
        "attention task": lambda: circuits.attention(model, task, query="END").frame(),
        "decompose task": lambda: circuits.decompose(model, "L2H1", task).part_lifts().sort_index(),
        "attribute task": lambda: (
            circuits.attribute_logits(model, task).frame().sort_values("part")
        ),
        "ablate_heads task": lambda: (
            circuits.ablate_heads(model, task=task, position="END").frame().sort_values("head")
        ),
        "head_writes": lambda: circuits.head_writes(model, "L2H1", task).by_position(),
        "patch positions": patched(by="residual", positions=True),
        "patch heads": patched(by="head", positions="END"),
        "patch keys": patched(by="K", positions="word", direction="corrupt"),
        "patch pattern": patched(by="pattern"),
        "patch paths": patched(into=["L2H0:Q", "logits"], positions="END"),
        "evaluate positions": evaluated(BY_POSITION),
        "evaluate edited": evaluated(CIRCUIT, add=["embed:L0H3:V"], remove=["embed:logits"]),
        "evaluate zero": evaluated(BY_POSITION, ablation="zero"),
    }


def arguments(function):
    """Those that may be given in order, and those that must be named."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return [
        [p.name for p in parameters if p.kind is kind]
        for kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    ]


def members(kind):
    """A class's attributes, as None, and its methods, with their arguments."""
    fields = list(getattr(kind, "__dataclass_fields__", ()))
    found = {name: getattr(kind, name, None) for name in [*fields, *dir(kind)]}
    return {
        name: arguments(value) if inspect.isfunction(value) and name not in fields else None
        for name, value in found.items()
        if not name.startswith("_")
    }
