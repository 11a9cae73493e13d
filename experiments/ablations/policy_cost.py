"""What a lossy policy adds to a decode step, beside no policy with as many tokens resident."""

import statistics
import sys

from experiments.ablations.cli import main
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.measures import step_rounds
from experiments.ablations.plots import Panel
from experiments.ablations.policy import PAGE, governed_group, llm_with
from experiments.ablations.subject import CHUNK, Subject
from experiments.timing import MODEL


def measure(subject: Subject, policy: str, budget: int, rounds: int) -> Results:
    length = (budget // CHUNK + 2) * CHUNK  # Past the budget, and just after an eviction.
    lossy = llm_with(subject, policy, budget, length)
    evicted = lossy.context(subject.tokens(length))
    resident = evicted.pages[governed_group(subject)] * PAGE
    plain = subject.llm(resident)
    whole = plain.context(subject.tokens(resident))
    # A round is one whole interval, so both grow alike and the policy acts once.
    taken, base = step_rounds([(lossy, evicted), (plain, whole)], steps=CHUNK, rounds=rounds)
    ratios = [a / b for a, b in zip(taken, base, strict=True)]
    return {
        "resident_tokens": resident,
        "step_ms": statistics.median(taken),
        "plain_step_ms": statistics.median(base),
        "ratio": statistics.median(ratios),
        "least_ratio": min(ratios),
        "most_ratio": max(ratios),
    }


ABLATION = Ablation(
    name="policy_cost",
    measure=measure,
    grid={"policy": ["sinks", "attention", "key_norm"], "budget": [256], "rounds": [7]},
    small={"policy": ["attention"], "budget": [64], "rounds": [7]},
    panels=[Panel("a step's time over that with no policy", None, ["ratio"])],
    model=MODEL,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
