"""A report's tables, from its graph's record. `low` and `high` end a 95% interval."""

from collections.abc import Callable

import pandas as pd

from circuits.graph.build import Record
from circuits.graph.outline import arrow_id


def groups(about: Record) -> pd.DataFrame:
    rows = [
        {"group": group["id"], "members": " ".join(group["members"])}
        | {name: group[name] for name in ("name", "at", "role")}
        | _change(group)
        for group in about["groups"]
    ]
    return _table(about, rows, "group", "name", "at", "members", "role")


def arrows(about: Record) -> pd.DataFrame:
    rows = [
        arrow | {"arrow": arrow_id(arrow), "kinds": " ".join(arrow["kinds"])} | _change(arrow)
        for arrow in about.get("arrows", ())
    ]
    return _table(about, rows, "arrow", "source", "target", "kinds")


def variables(about: Record) -> pd.DataFrame:
    rows = [
        {"group": group["id"], "name": group["name"], "variable": name}
        | _estimate("kl", group["variables"][name]["kl"])
        | {"kl_donor": own["kl_donor"]["mean"], "n": own["n"], "carries": name in group["carries"]}
        for group in about["groups"]
        for name, own in about.get("variables", {}).items()
    ]
    columns = ["group", "name", "variable", "kl", "low", "high", "kl_donor", "n", "carries"]
    return pd.DataFrame(rows, columns=columns)


def also(about: Record) -> pd.DataFrame:
    rows = [
        {"problem": ""} | row | _interval(row.get("intervals", {}).get("kl_recovered"))
        for row in about.get("also", ())
    ]
    metrics = "kl_recovered", "low", "high", "agreement", "faithfulness", "accuracy_full"
    return pd.DataFrame(rows, columns=["task", "template", "n", *metrics, "problem"])


TABLES: dict[str, Callable[[Record], pd.DataFrame]] = {
    table.__name__: table for table in (groups, arrows, variables, also)
}


def _change(record: Record) -> Record:
    """What the circuit loses without a box or an arrow, and what that carries."""
    change = _estimate("kl_recovered_change", record["removed"]["kl_recovered"])
    return change | {"carries": ", ".join(record.get("carries", ()))}


def _table(about: Record, rows: list[Record], *first: str) -> pd.DataFrame:
    last = ["kl_recovered_change", "low", "high", *["carries"] * ("variables" in about)]
    return pd.DataFrame(rows, columns=[*first, *last])


def _estimate(name: str, record: Record) -> Record:
    return {name: record["mean"]} | _interval(record["interval"])


def _interval(ends: list[float] | None) -> Record:
    return dict(zip(("low", "high"), ends or (), strict=False))
