"""`generate` beside transformers on 200 tokens: `python -m benchmarks.generation [MODEL]`."""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import circuits
from benchmarks.measuring import seconds

PROMPT, TOKENS = "The history of the city begins with", 200


def main(name: str) -> None:
    model = circuits.load(name, device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(model.name, dtype="float32")
    model.vocabulary.end_tokens = frozenset()  # so that both sides write every token
    ids = torch.tensor([model.vocabulary.encode(PROMPT)])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    ours = partial(circuits.generate, model, PROMPT, tokens=TOKENS)
    steer = circuits.Edit("resid6", add=torch.ones(model.arch.d_model))
    jobs = {
        "transformers": partial(theirs.generate, ids, attention_mask=ids * 0 + 1, **options),
        "circuits": ours,
        "circuits, steered": partial(ours, edits=steer),
    }
    same = model.vocabulary.decode(jobs["transformers"]()[0].tolist()).endswith(ours())
    print(f"{model.name}: the two texts are {'the same' if same else 'different'}")
    for label, job in jobs.items():
        print(f"{label:20}{seconds(job, repeats=3, warm_ups=0):6.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "gpt2")
