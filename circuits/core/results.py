"""What every verb's result has in common."""

import html
from typing import Any

Chart = Any
"""Any of Altair's chart classes, which share no public base."""

_ROWS_SHOWN = 20


class Result:
    """Results are frozen dataclasses with a `frame()` and, for most, a `chart()`."""

    def frame(self) -> Any:
        raise NotImplementedError

    def _shown(self) -> Any:
        """The table that a notebook shows."""
        return self.frame()

    def _repr_html_(self) -> str:
        lines = [repr(self).removeprefix("<").removesuffix(">"), *getattr(self, "notes", ())]
        table = self._shown().to_html(max_rows=_ROWS_SHOWN, float_format="{:.4g}".format)
        # The classes stop a notebook from reading the dollar signs in a prompt as mathematics.
        text = "".join(
            f'<p style="white-space: pre-wrap">{html.escape(line)}</p>' for line in lines
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{text}{table}</div>'
