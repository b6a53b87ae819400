"""How long prompts take to read, and how real models do on the built-in tasks.

python -m benchmarks.tasks reading     10,000 rows, in each format
python -m benchmarks.tasks built-in    the metric on clean and corrupt prompts
python -m benchmarks.tasks one-token   verbs on a task whose answers are single tokens
"""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import circuits
from benchmarks.measuring import extra_memory, seconds

ROWS = 10_000
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "After {days} days in {country}, we finally reached its capital,"


def values(count: int) -> pd.DataFrame:
    """Invented words of several tokens, so that no row repeats and nothing comes from a cache."""
    rng = random.Random(0)

    def word() -> str:
        return "".join(rng.choice("bdklmnrst") + rng.choice("aeiou") for _ in range(4)).title()

    return pd.DataFrame({"days": n, "country": word(), "capital": word()} for n in range(count))


def prompts() -> pd.DataFrame:
    own = values(ROWS)
    other = own.assign(country=own["country"].values[::-1], capital=own["capital"].values[::-1])
    clean, corrupt = ([TEMPLATE.format(**r) for r in t.to_dict("records")] for t in (own, other))
    columns = {"answer": own["capital"], "wrong": other["capital"], "@country": own["country"]}
    return pd.DataFrame({"clean": clean, "corrupt": corrupt} | columns)


def reading() -> None:
    gpt2, table = circuits.load("gpt2"), prompts()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.to_csv(folder / "t.csv", index=False)
        table.to_csv(folder / "t.csv.gz", index=False)
        table.to_json(folder / "t.jsonl", orient="records", lines=True)
        table.to_excel(folder / "t.xlsx", index=False)
        table.to_parquet(folder / "t.parquet")
        values(ROWS).to_csv(folder / "values.csv", index=False)
        filled = {"templates": TEMPLATE, "columns": {"answer": "capital"}}
        cases: list[tuple[Any, str, dict[str, Any]]] = [
            *((gpt2, f"t.{kind}", {}) for kind in ("csv", "csv.gz", "jsonl", "xlsx", "parquet")),
            (gpt2, "values.csv", filled),
            (circuits.load(CHAT_MODEL), "t.csv", {"chat": True}),
        ]
        for model, file, options in cases:
            make = partial(circuits.make_task, model, folder / file, **options)
            memory = extra_memory(make)
            print(f"{file} {[*options]}: {seconds(make, 3, 0):.1f} s, {memory / 1e6:.0f} MB")


def built_in() -> None:
    for name in ("gpt2", "EleutherAI/pythia-160m", CHAT_MODEL):
        model = circuits.load(name)
        for task in ("ioi", "greater-than", "ioi-abc", "capitals", "agreement"):
            try:
                frame = circuits.check_task(model, task).frame()
            except circuits.InputError:
                print(f"{name}, {task}: refused")
                continue
            clean, corrupt = frame["metric"], frame["metric_corrupt"]
            print(f"{name}, {task}: {clean.mean():.2f}, {corrupt.mean():.2f} ({(clean > 0).sum()})")


def one_token() -> None:
    """Uses only what version 0.1 had, so that the two can be compared."""
    model, rng = circuits.load("gpt2"), random.Random(0)
    words = [piece for piece in model.vocabulary.pieces([*range(9000)]) if piece[1:].isalpha()]
    words = [word for word in words if word[0] == " " and word[1:].isascii()]
    rows = [
        {
            "clean": f"We saw the{a} and{c}",
            "corrupt": f"We saw the{b} and{c}",
            "answer": a,
            "wrong": b,
        }
        for a, b, c in (rng.sample(words, 3) for _ in range(ROWS))
    ]
    task = circuits.make_task(model, "ioi")
    work = {
        "make_task, 10,000 rows": partial(circuits.make_task, model, rows),
        "check_task": partial(circuits.check_task, model, task),
        "verify": partial(circuits.verify, model, "L8H6:L9H9:Q", task),
    }
    for name, run in work.items():
        print(f"{name}: {seconds(run):.2f} s")


if __name__ == "__main__":
    parts = {"reading": reading, "built-in": built_in, "one-token": one_token}
    for part in sys.argv[1:] or parts:
        parts[part]()
