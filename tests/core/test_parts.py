import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circuits.core.errors import InputError
from circuits.core.parts import Edge, Part, parse_head, parse_parts
from tests.support.mutations import json_values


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


NODES = st.sampled_from(["L0H1", "l1h10", "2.3", "a4.h0", "MLP1", "m3", "embed", "input", "logits"])
JUNK = st.sampled_from([*":@ .+#-\n\0İſ²١", "Q", "k", "in", "END", "9" * 7]) | st.text(max_size=3)
NAMES = st.builds(
    "{}{}{}{}".format,
    NODES | JUNK,
    st.just("") | NODES.map(":{}".format),
    st.sampled_from(["", "", ":Q", ":v", ":in"]) | JUNK,
    st.just("") | JUNK.map("@{}".format),
)
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@SEEDED
@given(NAMES)
def test_any_name_is_refused_or_reads_back_from_its_own_spelling(name):
    try:
        part = Part.parse(name)
    except InputError as error:
        assert str(error).endswith(".")
    else:
        assert Part.parse(str(part)) == part
        assert part.at == (name.partition("@")[2].strip() or None)
        assert not isinstance(part.what, Edge) or part.what.writer < part.what.reader


@SEEDED
@given(json_values | st.lists(NAMES | json_values | st.tuples(NODES, NODES, JUNK), max_size=3))
def test_any_value_gives_parts_or_an_input_error(value):
    with contextlib.suppress(InputError):
        parts = parse_parts(value)
        assert parse_parts(map(str, parts)) == parts
