"""Does the default recipe form an induction circuit on every seed, and what do early scores say?

python -m benchmarks.training              ten seeds
python -m benchmarks.training --seeds 3 4
python -m benchmarks.training --plot docs/training.svg
"""

import argparse
import tempfile
import time
from typing import Any

import pandas as pd

import circuits
from circuits.charts import style, timelines
from circuits.charts.export import chart_bytes
from circuits.core.files import write_file
from circuits.training.runs import Run

MEASURES = ("frobenius", "tight", "calibrated")
NO_INDUCTION = 0.05  # a head that attends evenly scores 0.03


def circuit(run: Run) -> dict[str, Any]:
    model = circuits.load(run)
    roles = circuits.head_roles(model).frame().set_index("head")
    writer, reader = roles["previous_token"].idxmax(), roles["induction"].idxmax()
    keys = circuits.score(model).frame().query("reader == @reader and kind == 'K'")
    ablated = circuits.verify(model, (writer, reader, "K")).per_prompt
    return {
        "previous_token": roles["previous_token"].max(),
        "induction": roles["induction"].max(),
        "edge_is_top": keys.set_index("writer")["score"].idxmax() == writer,
        "removed": float(
            1 - ablated["induction_ablated"].mean() / ablated["induction_clean"].mean()
        ),
    }


def largest_k(run: Run) -> dict[str, float]:
    """By measure: the largest K score before there is any induction, and at the end."""
    quiet = run.frame().set_index("step")["induction"].cummax() < NO_INDUCTION
    steps = [*(step for step in run.checkpoints if quiet[step]), run.step]
    models = [circuits.load(run.checkpoints[step]) for step in steps]
    row: dict[str, float] = {}
    for measure in MEASURES:
        tables = (circuits.score(model, measure, cache=False).frame() for model in models)
        *early, last = (table.query("kind == 'K'")["score"].max() for table in tables)
        row |= {f"{measure}_early": max(early), f"{measure}_last": last}
    return row


def one_seed(seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = circuits.train(folder, seed=seed, device="cpu")
        seconds = time.perf_counter() - start
        return {"seed": seed, "seconds": seconds} | circuit(run) | largest_k(run)


def plot(path: str) -> None:
    """The toy's timeline, with a panel of scores for each measure."""
    panels = []
    for measure in MEASURES:
        start = time.perf_counter()
        timeline = circuits.timeline("toy", measure)
        print(f"{measure}: {time.perf_counter() - start:.1f} s. {timeline.summary()}")
        print(timeline.frame().round(3).to_string(index=False))
        panels.append(timeline.chart().vconcat)
    *before, _, effect = panels[0]
    chart: style.Chart = timelines.stack([*before, *(each[-2] for each in panels), effect])
    write_file(path, chart_bytes(chart, "svg"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--plot", metavar="SVG")
    args = parser.parse_args()
    if args.plot:
        plot(args.plot)
    else:
        print(pd.DataFrame(map(one_seed, args.seeds)).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
