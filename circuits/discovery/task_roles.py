"""Each head's role at each position of a circuit, put into words by rule, and names for boxes.

The rules see only measurements and the circuit's edges. None names a task, a model or a head.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circuits.core.parts import EMBED, LOGITS, Node
from circuits.discovery.profiles import ANSWER, RELATIONS, SINK, Profiles
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import Use, uses
from circuits.graph.figure import Box
from circuits.tasks.positions import OTHER

STRONG = 0.4  # of a head's attention, as for the roles on random tokens
CLEAR = 0.1  # for a place to be named, if it also gets well above its even share
BEYOND_DOUBT = 0.5  # the same, in a model that cannot do the task
MOSTLY = 0.6  # of the attention to a position, for a relation or the answer to describe it too
NAMING = 0.15  # of a box's attribution, for its heads to give it its name

RAISES, LOWERS = "raises it", "lowers it"
FAVOURS, OPPOSES = "favours the answer", "opposes the answer"
SLIGHT_INPUT = 0.05  # of its MLPs' attribution: with less, a box is not named for its embedding
UNCLEAR = "unclear"

Heads = Mapping[Node, float]
"""Each with its weight in their mean."""

_INPUTS = {"Q": "queries", "K": "keys", "V": "values"}
_KNOWN_AS = dict(
    zip(RELATIONS, ("Same token", "Previous token", "Duplicate token", "Induction"), strict=True)
)


class Role(NamedTuple):
    """What heads must share to be in one group. Empty text means that it does not apply."""

    at: str
    target: str  # the position that it attends to
    relation: str  # how that token stands to its own
    writes: str  # RAISES, LOWERS or OPPOSES, if the logits are its main reader
    weakly: bool

    @property
    def place(self) -> str:
        """Empty if it attends to none clearly."""
        vague = self.target in ("", OTHER, self.at)
        return self.relation if self.relation and vague else self.target


class Roles:
    """Of the nodes of one circuit by position. `able` says that the model can do the task."""

    def __init__(self, graph: Graph, profiles: Profiles, able: bool = True) -> None:
        self._graph, self._profiles, self._least = graph, profiles, CLEAR if able else BEYOND_DOUBT
        self.outputs: dict[tuple[Node, str], list[Use]] = defaultdict(list)
        self._moved: dict[Node, set[str]] = defaultdict(set)
        for use in uses(graph):
            self.outputs[use.edge.writer, use.at].append(use)
            if use.edge.kind in ("K", "V"):
                self._moved[use.edge.reader].add(use.at)

    def weight(self, node: Node, at: str) -> float:
        return sum(use.weight for use in self.outputs.get((node, at), ()))

    def give_to_heads(self) -> dict[Role, list[Node]]:
        """Sets each head's `roles` in the graph, and returns the heads that have each."""
        for name, data in self._graph.nodes(data=True):
            if Node.parse(name).is_head:
                data["roles"] = []
        members: dict[Role, list[Node]] = defaultdict(list)
        for (head, at), own in sorted(self.outputs.items()):
            if head.is_head:
                members[role := self._role({head: 1.0}, at, own)].append(head)
                self._graph.nodes[str(head)]["roles"].append(self._describe({head: 1.0}, role, own))
        return members

    def of_heads(self, heads: Heads, role: Role, own: Sequence[Use]) -> Record:
        writes = _writes(self._profiles, [*heads], role, own)
        about = {"name": _short_name(role, writes), "writes": writes}
        return self._describe(heads, role, own) | about

    def of_box(self, box: Box) -> Record:
        """It is named for its heads, unless they matter little or only attend to themselves."""
        weights = {node: self.weight(node, box.at) + 1e-9 for node in box.members}
        members, total = sorted(weights, key=lambda node: -weights[node]), sum(weights.values())
        record = box.record() | {"members": [*map(str, members)], "weight": total}
        heads = {node: weight for node, weight in weights.items() if node.is_head}
        if sum(heads.values()) >= NAMING * total:
            own = [use for head in heads for use in self.outputs.get((head, box.at), ())]
            own = [use for use in own if use.edge.reader not in weights] or own
            role = self._role(heads, box.at, own)
            local = role.relation == RELATIONS[0] and len(heads) < len(members)
            if sum(heads.values()) >= total / 2 or (role.place and not local):
                record |= self.of_heads(heads, role, own)
                unnamed = () if role.place else ("attends", "attention")
                return {key: value for key, value in record.items() if key not in unnamed}
        place = "the other tokens" if box.at == OTHER else box.at
        mlps = sum(weight for node, weight in weights.items() if node.is_mlp)
        if weights.get(EMBED, 0) < SLIGHT_INPUT * mlps:
            words = f"{'mainly ' * (not all(x.is_mlp for x in members))}the MLPs at {place}"
            named = {"name": f"MLPs at {place.removeprefix('the ')}", "role": words}
            return record | named | ({"input": False} if EMBED in weights else {})
        workers = sorted({"MLPs" if node.is_mlp else "heads" for node in members if node != EMBED})
        words = f"the embedding at {place}" + f", with {' and '.join(workers)} there" * bool(
            workers
        )
        name = "Other tokens" if box.at == OTHER else f"{box.at} token"
        return record | {"name": name, "role": words}

    def _looks(self, heads: Heads, at: str) -> dict[str, float]:
        each, total = {head: self._profiles.looks(head, at) for head in heads}, sum(heads.values())
        return {
            place: sum(each[head][place] * weight for head, weight in heads.items()) / total
            for place in self._profiles.targets
        }

    def _role(self, heads: Heads, at: str, own: Sequence[Use]) -> Role:
        profiles, looks = self._profiles, self._looks(heads, at)
        clear = _clear(looks, profiles.looks(None, at), self._least)
        moved = {name for head in heads for name in self._moved[head]}
        target, writes = _target([x for x in profiles.positions if x in clear], looks, moved), ""
        if _main_use(own) == "logits":
            cells = torch.tensor([profiles.cell(head, at) for head in heads]).unbind(1)
            copies = _sign(torch.tensor([*heads.values()]) @ profiles.attended_logit[cells])
            direct = _sign(profiles.direct[cells].sum(0))
            to_answer = ANSWER in clear and looks[ANSWER] >= MOSTLY * looks.get(target, 0)
            # A head that raises the answer may raise its rivals more, and then it opposes it.
            if to_answer and copies and copies != -direct:
                target, writes = _answers_place(profiles, looks), RAISES if copies > 0 else LOWERS
            elif direct < 0:
                writes = OPPOSES
        weakly = writes == RAISES and looks[target] < STRONG
        relation = max((x for x in RELATIONS if x in clear), key=looks.__getitem__, default="")
        if relation and looks[relation] < MOSTLY * looks.get(target, 0):
            relation = ""
        if relation and target in profiles.positions and not _lies(profiles, at, relation, target):
            # They are different tokens, and only the one that gets more is named.
            by_place = writes in (RAISES, LOWERS) or looks[target] > looks[relation]
            target, relation = (target, "") if by_place and target != OTHER else ("", relation)
        return Role(at, target, relation, writes, weakly)

    def _describe(self, heads: Heads, role: Role, own: Sequence[Use]) -> Record:
        """The role in words, with the mean attention of these heads."""
        looks = self._looks(heads, role.at)
        place = role.place or max(self._profiles.positions, key=looks.__getitem__)
        words = f"attends {'weakly ' * role.weakly}to {place} ({looks[place]:.2g})"
        words = words if role.place else "attends to no place clearly"
        words += f", {role.relation}," if role.relation not in ("", place) else ""
        words += f" and {_writes(self._profiles, [*heads], role, own) or _feeds(own)}"
        about = {"attends": place, "attention": looks[place]}
        return {"at": role.at, "role": f"at {role.at}, {words}"} | about


def add_roles(graph: Graph, profiles: Profiles) -> None:
    """Gives each head its `roles`, and the graph its `groups` of like heads, the deepest first."""
    roles, groups = Roles(graph, profiles), list[Record]()
    members = roles.give_to_heads()
    for role, heads in members.items():
        own = [use for head in heads for use in roles.outputs[head, role.at]]
        groups.append(roles.of_heads(dict.fromkeys(heads, 1.0), role, own) | {"members": heads})
    groups += _mlp_groups([key for key in sorted(roles.outputs) if key[0].is_mlp], members)
    for group in groups:
        weights = {str(x): roles.weight(Node.parse(x), group["at"]) for x in group["members"]}
        group["members"] = sorted(weights, key=weights.__getitem__, reverse=True)
        group["weight"] = sum(weights.values())
    groups.sort(key=lambda group: (-depth_of(group), -group["weight"]))
    graph.graph["groups"] = [{"id": f"G{n}"} | group for n, group in enumerate(groups, 1)]


def name_apart(groups: Sequence[Record]) -> None:
    """Groups of one name get their position in it, or else their layers, or else their id.

    The weightiest keeps the name as it is.
    """

    def layers(group: Record) -> str:
        own = [max(0, Node.parse(name).layer) for name in group["members"]]
        return f", layers {min(own)}–{max(own)}" if min(own) < max(own) else f", layer {own[0]}"

    for more in (lambda group: f" at {group['at']}", layers, lambda group: f" ({group['id']})"):
        alike = defaultdict(list)
        for group in groups:
            alike[group["name"]].append(group)
        for same in alike.values():
            first = max(same, key=lambda group: group["weight"])
            for group in same:
                group["name"] += more(group) * (more(group) != more(first))


def depth_of(group: Record) -> float:
    return sum(Node.parse(name).depth for name in group["members"]) / len(group["members"])


def _clear(looks: dict[str, float], even: dict[str, float], least: float) -> set[str]:
    """The places that get twice their even share, or half of all that is left above it.

    Shares are of the attention that does not rest on the first token.
    """

    def share(paid: dict[str, float], place: str) -> float:
        return paid[place] / max(1 - paid[SINK], 1e-6)

    def bar(place: str) -> float:
        return min(2 * share(even, place), (1 + share(even, place)) / 2 + 0.01)

    return {x for x in looks if x != SINK and looks[x] >= least and share(looks, x) >= bar(x)}


def _target(positions: Sequence[str], looks: dict[str, float], moved: set[str]) -> str:
    """Where it attends most. A position that the circuit lets it read wins, if it comes near."""
    most = max((looks[name] for name in positions if name != OTHER), default=0)
    read = [name for name in positions if name in moved and looks[name] >= most / 2]
    return max(read or positions, key=looks.__getitem__, default="")


def _lies(profiles: Profiles, at: str, relation: str, target: str) -> bool:
    """Whether the token that stands so to one at `at` is nearly always at `target`."""
    own, other = map(profiles.positions.index, (at, target))
    return bool(profiles.lies[own, RELATIONS.index(relation), other].nanmean() >= 0.9)


def _answers_place(profiles: Profiles, looks: dict[str, float]) -> str:
    """The position that is the answer and nothing else, if there is one."""
    same = (x for x in profiles.positions if math.isclose(looks[x], looks[ANSWER], rel_tol=0.01))
    return next(same, ANSWER)


def _sign(by_prompt: Tensor) -> int:
    """The sign of the mean, or 0 if that is within two standard errors of zero."""
    if not len(values := by_prompt[~by_prompt.isnan()]):
        return 0
    error = values.std() / len(values) ** 0.5 if len(values) > 1 else 0
    return int(values.mean().sign()) if values.mean().abs() > 2 * error else 0


def _writes(profiles: Profiles, heads: Sequence[Node], role: Role, own: Sequence[Use]) -> str:
    """What these heads do to the logits together, if those are their main reader."""
    if role.writes or _main_use(own) != "logits":
        return role.writes
    direct = sum(profiles.direct[profiles.cell(head, role.at)] for head in heads)
    return {1: FAVOURS, 0: "", -1: OPPOSES}[_sign(direct)]  # type: ignore[arg-type]


def _main_use(own: Sequence[Use]) -> str:
    """Q, K or V, `logits` or `MLPs`: the sort of input that has most of the outputs' weight."""
    weights: Counter[str] = Counter()
    for edge, _, weight in own:
        sort = edge.kind if edge.reader.is_head else "logits" if edge.reader == LOGITS else "MLPs"
        weights[sort] += weight  # type: ignore[assignment]
    return weights.most_common(1)[0][0] if weights else ""


def _feeds(own: Sequence[Use]) -> str:
    sort, readers = _main_use(own), Counter[Node]()
    for edge, _, weight in own:
        if edge.kind == sort or (sort == "MLPs" and edge.reader.is_mlp):
            readers[edge.reader] += weight  # type: ignore[assignment]
    if not readers:
        return "feeds the logits" if own else "feeds nothing"
    names = [str(reader) for reader, _ in readers.most_common()]
    listed = (
        " and ".join(names)
        if len(names) < 3
        else f"{names[0]}, {names[1]} and {len(names) - 2} more"
    )
    return f"feeds the {_INPUTS[sort]} of {listed}" if sort in _INPUTS else f"feeds {listed}"


def _short_name(role: Role, writes: str) -> str:
    if not role.place:
        return UNCLEAR
    place = "other tokens" if role.target == OTHER else role.target
    known = _KNOWN_AS.get(role.relation)
    if writes == RAISES:
        name = f"{known}, copying" if known else f"Raises {place}"
    elif writes == LOWERS:
        name = f"{known}, suppressing" if known else f"Lowers {place}"
    else:
        name = ", ".join(filter(None, [known or f"Reads {place}", writes]))
    return name + " weakly" * role.weakly


def _mlp_groups(used: list[tuple[Node, str]], heads: dict[Role, list[Node]]) -> list[Record]:
    """At each position: the MLPs that lie between the same two groups of heads."""
    runs: dict[tuple[str, int], list[str]] = defaultdict(list)
    for mlp, at in used:
        depths = (sum(h.layer for h in each) / len(each) for r, each in heads.items() if r.at == at)
        runs[at, sum(depth < mlp.depth for depth in depths)].append(str(mlp))
    return [
        {"at": at, "role": f"the MLPs at {at}", "name": "MLPs", "members": members}
        for (at, _), members in runs.items()
    ]
