import pytest

from circuits.core.errors import InputError
from circuits.core.parts import Edge, parse_head


@pytest.mark.parametrize("name", ["L1H10", "l1h10", "1.10", "a1.h10", " A1.H10 "])
def test_every_spelling_of_a_head(name):
    assert str(parse_head(name)) == "L1H10"


@pytest.mark.parametrize("name", [1.10, "L1", "L-1H0", "1,10", "", "L١H١"])
def test_what_is_not_a_head(name):
    with pytest.raises(InputError, match="is not a head"):
        parse_head(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("L5H1:L4H11:K", "earlier layers"),
        ("L4H0:L4H1:Q", "earlier layers"),
        ("L4H11:L5H1", "not an edge"),
    ],
)
def test_what_is_not_an_edge(name, message):
    with pytest.raises(InputError, match=message):
        Edge.parse(name)
