"""`ablate` from its definition: Hugging Face with hooks, one prompt and one answer at a time.

The tests state by hand how each pair lines up, and which tokens a position covers.
"""

from functools import cache

import torch

from tests.support.patched import PatchedRun


class Hooked:
    def __init__(self, hf, task, ablation, lined_up=None, names=None, reference=None):
        """`lined_up` and `names` have a list for each prompt, with an entry for each token."""
        self.hf, self.task, self.ablation = hf, task, ablation
        self.lined_up, self.names = lined_up, names
        self.plain = cache(lambda tokens: PatchedRun(hf, tokens))
        self.reference = reference or task.clean

    def rows(self, remove=(), keep=None):
        """Each prompt's (metric_clean, metric_ablated, kl, top_clean, top_ablated)."""
        return [self._row(row, remove, keep) for row in range(len(self.task))]

    def _row(self, row, remove, keep):
        prompt, task = self.task.clean[row], self.task

        def clean(ending):
            return self.plain(prompt + ending).logits.log_softmax(-1)

        @cache
        def ablated(ending):
            return self.logits(row, ending, remove, keep).log_softmax(-1)

        ending = _ids(task.answers[row][0])[:-1] if task.answers else ()
        scored = slice(len(prompt) - 1, None) if task.answers else slice(task.first_scored, -1)
        ours, theirs = clean(ending), ablated(ending)
        kl = (ours.exp() * (ours - theirs)).sum(-1)[scored].mean()
        tops = (int(run[len(prompt) - 1].argmax()) for run in (ours, theirs))
        return self.metric(row, clean), self.metric(row, ablated), float(kl), *tops

    def metric(self, row, run):
        prompt, task = self.task.clean[row], self.task
        if task.answers is None:
            return float(run(())[range(len(prompt) - 1), prompt[1:]][task.first_scored :].mean())

        def value(answers):
            sums = [
                sum(run(ids[:-1])[len(prompt) - 1 + i, token] for i, token in enumerate(ids))
                for ids in map(_ids, answers)
            ]
            return float(torch.stack(sums).logsumexp(0))

        return value(task.answers[row]) - (value(task.wrong[row]) if task.wrong else 0)

    def logits(self, row, ending, remove, keep):
        tokens = self.task.clean[row] + ending
        names = [*(self.names[row] if self.names else ["?"] * len(self.task.clean[row]))]
        names += ["END"] * len(ending)

        def covered(parts, name):
            found = [part.partition("@")[2] for part in parts if part.partition("@")[0] == name]
            return torch.tensor([any(at in ("", own) for at in found) for own in names])

        def mix(node, where, x):
            where = where & (torch.arange(len(tokens)) >= (self.ablation == "mean"))
            if not where.any():
                return x
            return torch.where(where[:, None], replacement(node), x)

        # These must be run before the hooks below are set.
        resampled = self.ablation == "resample"
        for other in [self.task.corrupt[row] + ending] if resampled else self.reference:
            self.plain(other)
        replacement = cache(lambda node: self._replacement(row, ending, node, names))
        named = {part.partition("@")[0] for part in remove}

        def carry(edge, x):
            name = ":".join(edge).removesuffix(":in")
            if keep is None and name not in named:
                return x
            gone = covered(remove, name)
            return mix(edge[0], gone if keep is None else gone | ~covered(keep, name), x)

        return PatchedRun(self.hf, tokens, carry, lambda n, x: mix(n, covered(remove, n), x)).logits

    def _replacement(self, row, ending, node, names):
        if self.ablation == "resample":
            corrupt = self.task.corrupt[row]
            lined = self.lined_up[row] if self.lined_up else range(len(corrupt))
            after = range(len(corrupt), len(corrupt) + len(ending))
            return self.plain(corrupt + ending).outputs[node][[*lined, *after]]
        outputs = torch.cat([self.plain(prompt).outputs[node][1:] for prompt in self.reference])
        if self.ablation == "zero":
            return 0 * outputs[0]
        if self.task.positions is None:
            return outputs.mean(0)
        theirs = [name for each in self.names for name in each[1:]]
        return torch.stack([outputs[[n == name for n in theirs]].mean(0) for name in names])


def _ids(answer):
    return answer if isinstance(answer, tuple) else (answer,)
