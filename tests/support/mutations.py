"""Damage for the readers' fuzz runs, and arbitrary JSON for their property tests."""

from hypothesis import strategies as st

_FRAGMENTS = (
    *(bytes([byte]) for byte in b"\0\n\r\t \"',;|[]{}:\\-.0\xff"),
    *(b"null", b"true", b"NaN", b"-1", b"1e999", b"9" * 30, b"[]", b"{}", b"\\ud800", b"```"),
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def mutate(data, rng):
    """One to three short stretches are deleted, doubled or replaced."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 1, 1, 2, 4, 12])
        patch = rng.choice([b"", 2 * data[start:stop], *rng.sample(_FRAGMENTS, 3)])
        data = data[:start] + patch + data[stop:]
    return data
