"""Which arrows a mechanism's figure draws."""

from collections import Counter

from circuits.charts.mechanism_layout import Arrow, Box, _strongest
from circuits.core.parts import Node


def box(name, weights):
    weights = Counter({Node.parse(head): weight for head, weight in weights.items()})
    return Box(name, "END", name, list(weights), "heads", weights=weights)


def test_a_groups_slight_late_members_do_not_hide_its_arrow_into_an_earlier_box():
    strong = box("strong", {"L4H11": 1.0, "L10H1": 0.01, "L11H2": 0.01})
    weak, reader = box("weak", {"L2H2": 0.01}), box("reader", {"L5H5": 1.0})

    drawn = _strongest([Arrow(weak, reader, "K", 0.01, 1), Arrow(strong, reader, "K", 1.0, 1)])

    assert drawn[0].source is strong
