"""Answers scored by plain transformers, one prompt at a time, sharing no code with the product."""

import torch


@torch.no_grad()
def log_probability(model, prompt, answer):
    """The sum of the answer's tokens' log-probabilities, each after the ones before."""
    logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(answer)), list(answer)].sum())


@torch.no_grad()
def greedy(model, prompt, length):
    """The model's own first choices after the prompt."""
    ids = list(prompt)
    for _ in range(length):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]
