"""Reports' graphs with no model behind them: one in the IOI paper's shape, and random ones."""

import random

from circuits.graph.build import new_graph

IOI_BOXES = {
    "G1": ("Lowers IO", "END", "L10H7 L11H10", "IO"),
    "G2": ("Raises IO weakly", "END", "L10H10 L10H6 L10H2 L10H1 L11H2 L9H7 L9H0 L11H9 L8H11", "IO"),
    "G3": ("Raises IO", "END", "L9H9 L9H6 L10H0", "IO"),
    "G4": ("Reads S2", "END", "L8H6 L8H10 L7H9 L7H3", "order S"),
    "G5": ("Induction", "S2", "L5H5 L6H9 L5H9 MLP5 MLP6 L5H8", "order"),
    "G6": ("Previous token", "S1+1", "L4H11 L2H2 MLP4", "S"),
    "G7": ("Duplicate token", "S2", "L3H0 L0H1 L0H10 MLP3", "order"),
    "G8": ("Token IO", "IO", "embed MLP0 MLP1 MLP2 MLP3 MLP4", "IO"),
    "G9": ("Token S1", "S1", "embed MLP0", "S"),
    "G10": ("Token S2", "S2", "embed MLP0", "S"),
}
IOI_ARROWS = """G3 logits in 9, G2 logits in 3, G1 logits in 3, G4 logits in 1, G4 G3 Q 5,
    G4 G2 Q 2, G4 G1 Q 1, G3 G1 Q 2, G3 G2 Q 1, G8 G3 KV 9, G8 G2 KV 3, G8 G1 KV 3,
    G5 G4 KV 4, G7 G4 V 1, G10 G4 V 1, G6 G5 K 2, G7 G5 Q 2, G10 G5 Q 1, G9 G6 V 2, G9 G7 K 1,
    G10 G7 Q 1, G9 G3 KV 1"""
IOI_PROMPT = "When/other Tom/IO and/other Brian/S1 got/S1+1 to/other the/other market,/other "
IOI_PROMPT += "Brian/S2 gave/other a/other key/other to/END"


def figure_graph(groups, arrows, tokens, names, **more):
    drawn = {"kl_recovered": 0.91, "agreement": 0.78, "faithfulness": 0.97}
    about = {"model": "gpt2", "task": "ioi-abc", "ablation": "resample", "n_held_out": 64}
    example = {"tokens": tokens, "names": names}
    figure = {"groups": groups, "arrows": arrows, "drawn": drawn, "example": example}
    return new_graph(about | figure | more)


def ioi_figure(variables=True, **more):
    groups = [
        {"id": key, "name": name, "at": at, "members": members.split(), "role": "a role"}
        | {"attends": "IO", "writes": "lowers it" if key == "G1" else ""}
        | {"carries": carries.split() * variables}
        for key, (name, at, members, carries) in IOI_BOXES.items()
    ]
    arrows = [
        {"source": source, "target": target, "kinds": [kinds] if kinds == "in" else [*kinds]}
        | {"weight": float(weight), "carries": IOI_BOXES[source][3].split() * variables}
        for source, target, kinds, weight in map(str.split, IOI_ARROWS.split(","))
    ]
    tokens, names = zip(*(word.split("/") for word in IOI_PROMPT.split()), strict=True)
    return figure_graph(groups, arrows, [f" {token}" for token in tokens], [*names], **more)


def random_figure(seed, boxes=12, count=25, circles=False):
    """Of 30 layers, at one to six positions, with some long names."""
    rng = random.Random(seed)
    names = [*(f"position {n}" for n in range(rng.randint(0, 5))), "END"]
    groups = []
    for n, layer in enumerate(sorted(rng.choices(range(27), k=boxes))):
        members = {f"L{layer + rng.randrange(4)}H{rng.randrange(32)}" for _ in range(n + 1)}
        members = [*sorted(members), *[f"MLP{layer}", f"MLP{layer + 1}"] * rng.randint(0, 1)]
        at = names[min(n, len(names) - 1)] if n < 3 else rng.choice([*names, "END"])
        name = " ".join(
            rng.choices(["Reads", "the", "previous", "Wwwwwwwwwwww"], k=rng.randint(1, 7))
        )
        members = ["embed", "MLP0"] if n < min(3, len(names)) else members
        groups.append({"id": f"G{n + 1}", "name": name, "at": at, "members": members, "role": "r"})
    ends = [*groups, {"id": "logits", "at": "END", "members": []}]
    pairs = [
        (one, other)
        for i, one in enumerate(groups)
        for j, other in enumerate(ends)
        if (i < j or (circles and i > j)) and "embed" not in other["members"]
        if names.index(one["at"]) <= names.index(other["at"])
        if other["id"] != "logits" or one["at"] == "END"
    ]
    arrows = []
    for one, other in rng.sample(pairs, min(count, len(pairs))):
        kinds = ["K", "V"] if one["at"] != other["at"] else ["Q", "K", "V", "in"]
        kinds = [kind for kind in kinds if rng.random() < 0.5] or kinds[:1]
        arrow = {"source": one["id"], "target": other["id"], "weight": rng.random() ** 3}
        carries = rng.sample(["order", "country", "S"], rng.randint(0, 2) * (seed % 2))
        arrows.append(
            arrow | {"kinds": ["in"] if not other["members"] else kinds, "carries": carries}
        )
    return figure_graph(groups, arrows, [f" word{n}" * (n + 1) for n in range(len(names))], names)
