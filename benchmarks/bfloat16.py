"""What rounding a model's weights to bfloat16 changes: `python -m benchmarks.bfloat16 [MODEL]`."""

import sys

import circuits

if __name__ == "__main__":
    tables = []
    for dtype in ("float32", "bfloat16"):
        model = circuits.load(sys.argv[1] if len(sys.argv) > 1 else "gpt2", dtype=dtype)
        effects = circuits.sweep(model, exact=0).frame()[["output_change", "effect"]]
        tables.append(effects.assign(score=circuits.score(model).frame()["score"]))
    print((tables[0] - tables[1]).abs().agg(["median", "max"]).to_string(float_format="%.1e"))
