"""Releasing the pages that a window has left, against keeping them all."""

import sys

import numpy as np

import jaxpaged as jp
from experiments.ablations.cli import main
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.measures import grow, step_ms, stops
from experiments.ablations.plots import Panel
from experiments.ablations.subject import RANDOM, Subject


def measure(subject: Subject, length: int, page_size: int) -> Results:
    tokens = subject.tokens(length)
    results: Results = {"tokens": stops(length)}
    contexts, timed = {}, []
    for name, policy in {"release": jp.KeepWindow(), "keep_all": jp.KeepAll()}.items():
        llm = subject.llm(length, page_size=page_size, retention=policy)
        contexts[name] = grow(llm, tokens)
        results[f"{name}_pages"] = [x.pages["sliding"] for x in contexts[name]]
        results[f"{name}_mib"] = [x.nbytes / 2**20 for x in contexts[name]]
        timed += [(llm, x) for x in contexts[name]]
    results["release_ms"], results["keep_all_ms"] = np.reshape(step_ms(timed), (2, -1)).tolist()
    gaps = [float(abs(a.logits - b.logits).max()) for a, b in zip(*contexts.values(), strict=True)]
    return results | {"logit_gap": gaps, "largest_logit_gap": max(gaps)}


ABLATION = Ablation(
    name="release",
    measure=measure,
    grid={"length": [3840], "page_size": [16]},
    small={"length": [640], "page_size": [16]},
    panels=[
        Panel("resident sliding pages", "tokens", ["release_pages", "keep_all_pages"]),
        Panel("resident MiB, all groups", "tokens", ["release_mib", "keep_all_mib"]),
        Panel("ms a decode step", "tokens", ["release_ms", "keep_all_ms"]),
        Panel("largest difference in the logits", "tokens", ["logit_gap"]),
    ],
    model=RANDOM,
    needs_window=True,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
