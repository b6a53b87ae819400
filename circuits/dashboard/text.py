"""Users' text, made safe for the places where Streamlit renders Markdown."""

import re

_PLAIN_WORD = re.compile(r"""[("“'+-]?[^\W_]+(?:['’,-][^\W_]+|\.\d+)*[%)"”'.,;:?…]*|[±…→]""")


def literal(text: object) -> str:
    """A code span, the one thing in which no link, image, formula or emoji is rendered."""
    line = " ".join(str(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def sentence(text: object) -> str:
    """A message that may quote the user: plain words stay prose, and the rest become code."""
    words = str(text).split()
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else literal(word) for word in words)


def duration(seconds: float) -> str:
    """An expected time, no more exact than it is known."""
    if seconds < 5:
        return "a few seconds"
    if seconds < 55:
        return f"about {5 * round(seconds / 5)} s"
    return f"about {round(seconds / 60)} min" if seconds < 5400 else f"about {seconds / 3600:.0f} h"
