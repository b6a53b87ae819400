"""What can be patched. Importing this does not import torch."""

SITES = {
    "residual": "The residual stream entering each layer, at each position",
    "attention": "Each layer's attention output, at each position",
    "mlp": "Each MLP's output, at each position",
    "head": "Each head's output",
    "Q": "Each head's queries",
    "K": "Each head's keys",
    "V": "Each head's values",
    "pattern": "Each head's attention pattern",
}
HEAD_SITES = ("head", "Q", "K", "V", "pattern")

DIRECTIONS = {
    "restore": "Put the clean value into the corrupt run",
    "corrupt": "Put the corrupt value into the clean run",
}
