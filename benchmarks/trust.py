"""How well each measure foretells ablations: `python -m benchmarks.trust [MODEL ...]`."""

import sys

import pandas as pd

import circuits

MODELS = ("gpt2", "distilgpt2", "pythia-160m", "SmolLM2-135M-Instruct")

if __name__ == "__main__":
    columns = {}
    for name in sys.argv[1:] or MODELS:
        model = circuits.load(name)
        for task in ("text", "induction"):
            table = circuits.trust(model, task).frame()
            columns[name, task] = table.groupby("measure", sort=False).mean(numeric_only=True)
    for figure in ("spearman", "precision_at_100"):
        print(f"{figure}, averaged over Q, K and V")
        print(
            pd.DataFrame({key: means[figure] for key, means in columns.items()})
            .round(2)
            .to_string()
        )
