"""Head Circuits: find which attention heads talk to each other, and verify it by ablation.

The public API is `__all__`, the commands and the file formats. Everything else may change.
Names are imported on first use, since torch takes seconds to import.
"""

import importlib
from typing import Any

from circuits.core.version import __version__

_HOMES = {
    "core.errors": ["InputError"],
    "core.verdicts": ["Cutoffs"],
    "models.loading": ["load"],
    "models.model": ["Model"],
    "tasks.make_task": ["make_task", "check_task"],
    "tasks.task": ["Task"],
    "tasks.check": ["TaskCheck"],
    "scores.scoring": ["score"],
    "scores.result": ["Scores"],
    "scores.neurons": ["NeuronScores"],
    "graph.verbs": ["build_graph", "save_graph", "load_graph"],
    "ablation.removal": ["ablate", "intervene", "Ablated"],
    "ablation.edits": ["Edit"],
    "ablation.generation": ["generate"],
    "ablation.verification": ["verify", "Verification"],
    "ablation.sweeping": ["sweep", "Sweep"],
    "ablation.graphs": ["verify_graph"],
    "ablation.trust": ["trust", "Trust"],
    "explain.capturing": ["activations", "Activations"],
    "explain.interchange": ["interchange", "Interchange"],
    "explain.steering": ["Steering"],
    "explain.patching": ["patch_activations", "Patching"],
    "explain.roles": ["head_roles", "Roles"],
    "explain.attention": ["attention", "Patterns", "TaskAttention"],
    "explain.decomposition": ["decompose", "Decomposition", "TaskDecomposition"],
    "explain.attribution": ["attribute_logits", "Attribution", "TaskAttribution"],
    "explain.lens": ["lens", "Lens"],
    "explain.neuron_card": ["NeuronCard"],
    "explain.writes": ["head_writes", "Writes"],
    "explain.head_ablation": ["ablate_heads", "HeadAblation", "Damage", "TaskDamage"],
    "explain.token_circuits": ["weight_circuit", "TokenCircuit"],
    "explain.positions": ["PositionCircuit"],
    "explain.channels": ["edge_channels", "Channels"],
    "explain.paths": ["rank_paths", "Paths"],
    "explain.erasers": ["find_erasers", "Erasers"],
    "discovery.verbs": ["discover", "evaluate_circuit"],
    "discovery.results": ["Discovery", "Evaluation"],
    "reporting.exchange": ["export_graph", "compare_graphs", "Comparison"],
    "reporting.reports": ["Report"],
    "reporting.verbs": ["report"],
    "training.verbs": ["train", "timeline"],
    "training.runs": ["Run"],
    "training.timeline": ["Timeline"],
    "charts.figures": ["chart"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}

__all__ = ["__version__", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'circuits' has no attribute {name!r}")
    return getattr(importlib.import_module(f"circuits.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
