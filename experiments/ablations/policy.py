"""Lossy policies and their budgets: loss, needle retrieval, and pages and time against length."""

import random
import sys
from collections.abc import Callable

import jaxpaged as jp
from experiments.ablations.cli import main
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.measures import greedy, grow, step_ms, stops
from experiments.ablations.plots import Panel
from experiments.ablations.subject import CHUNK, Subject
from experiments.timing import MODEL

PAGE = 16
DEPTHS = [0.05, 0.5, 0.95]
# Each takes a budget in tokens. Add your own here, and name it in --grid.
POLICIES: dict[str, Callable[[int], jp.Retention]] = {
    "none": lambda budget: jp.KeepWindow(),
    "recent": lambda budget: jp.SinkWindow(0, budget, CHUNK),
    "sinks": lambda budget: jp.SinkWindow(4, budget - PAGE, CHUNK),
    "attention": lambda budget: jp.TopPages(budget // PAGE, "attention", CHUNK),
    "key_norm": lambda budget: jp.TopPages(budget // PAGE, "key_norm", CHUNK),
}


def governed_group(subject: Subject) -> str:
    """A window bounds its group already, so the policy goes to the global one if there is one."""
    return "sliding" if all(x.window for x in subject.model.kv_spec.layers) else "global"


def llm_with(subject: Subject, policy: str, budget: int, length: int) -> jp.LLM:
    if policy not in POLICIES:
        raise ValueError(f"policy is {policy!r}: use one of {list(POLICIES)}")
    return subject.llm(length, retention={governed_group(subject): POLICIES[policy](budget)})


def finds_needle(subject: Subject, llm: jp.LLM, tokens: list[int], depth: float) -> bool:
    """Hides a number in the text, and asks for it at the end."""
    number = random.Random(f"{subject.seed} {depth}").randrange(10_000, 100_000)
    cue, answer = subject.encode("\nThe secret number is"), subject.encode(f" {number}")
    needle = cue + answer + subject.encode(".\n")
    hay = tokens[: max(len(tokens) - len(needle) - len(cue), 0)]
    at = int(depth * len(hay))
    [result] = llm.generate(hay[:at] + needle + hay[at:] + cue, greedy(len(answer)))
    return result.outputs[0].token_ids == answer


def measure(subject: Subject, policy: str, budget: int, length: int) -> Results:
    tokens, llm = subject.tokens(length), llm_with(subject, policy, budget, length)
    found = [finds_needle(subject, llm, tokens, depth) for depth in DEPTHS]
    loss = -float(llm.score(tokens)[0].mean())
    contexts = grow(llm, tokens)
    return {
        "loss": loss,
        "needles": sum(found) / len(found),
        "depths": DEPTHS,
        "found": found,
        "tokens": stops(length),
        "pages": [x.pages[governed_group(subject)] for x in contexts],
        "step_ms": step_ms([(llm, x) for x in contexts]),
    }


ABLATION = Ablation(
    name="policy",
    measure=measure,
    grid={"policy": list(POLICIES), "budget": [128, 256], "length": [2560]},
    small={"policy": ["none", "sinks", "attention"], "budget": [64], "length": [640]},
    panels=[
        Panel("loss, nats a token", "budget", ["loss"]),
        Panel("share of needles found", "budget", ["needles"]),
        Panel("resident pages", "tokens", ["pages"]),
        Panel("ms a decode step", "tokens", ["step_ms"]),
    ],
    model=MODEL,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
