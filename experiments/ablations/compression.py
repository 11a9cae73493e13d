"""Quality against resident bytes, for any scores and budgets, from one prefill of each document."""

import functools
import sys

import numpy as np
from jax.nn import log_softmax

import jaxpaged as jp
from experiments.ablations import tradeoff
from experiments.ablations.cli import main
from experiments.ablations.grid import Settings
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.subject import CHUNK, Subject
from experiments.ablations.tasks import LOSS, TASKS, example
from experiments.methods import METHODS, policy_named
from experiments.timing import MODEL
from jaxpaged.cache.compression.frozen_score import freeze_score


class Document:
    """One example, held open so that every run forks it."""

    def __init__(self, llm: jp.LLM, subject: Subject, task: str, index: int, length: int) -> None:
        self.task, self.example = task, example(subject, task, index, length)
        self.unseen = llm.context(self.example.document)
        self.seen = self.unseen.fork()
        # The last token follows the compression, or the full cache would give the answer's first.
        self.seen.extend(self.example.question[:-1])
        with self.seen.fork() as whole:
            self.full = self.quality(whole)

    def quality(self, context: jp.Context) -> float:
        """The loss of the answer, or for a puzzle 1 if greedy decoding gives all of it."""
        document, question, answer, given = self.example
        rest = (document + question + answer)[len(context) : -1]
        logits = context.extend(rest, all_logits=True)[-len(answer) :]
        if self.task == LOSS:
            return -float(np.asarray(log_softmax(logits))[np.arange(len(answer)), answer].mean())
        return float(set(np.flatnonzero(logits.argmax(axis=1) != answer)) <= given)


@functools.lru_cache(maxsize=1)
def llm_for(subject: Subject, length: int) -> jp.LLM:
    """Has room for a document, the one before it, and the copies that edits make."""
    return subject.llm(length, num_pages=4 * (length + 2 * CHUNK) // 16)


@functools.lru_cache(maxsize=1)  # The grid has a document's runs one after another.
def open_document(subject: Subject, task: str, index: int, length: int) -> Document:
    return Document(llm_for(subject, length), subject, task, index, length)


def measure(
    subject: Subject, length: int, task: str, document: int, score: str, budget: int
) -> Results:
    policy = policy_named(score, budget, len(subject.model.kv_spec.layers))
    opened = open_document(subject, task, document, length)
    results = {"full": opened.full}
    for question, whole in {"unseen": opened.unseen, "seen": opened.seen}.items():
        with whole.fork() as small:
            small.compress(policy)
            results[f"{question}_mib"] = small.nbytes / 2**20
            results[question] = opened.quality(small)
        results[f"{question}_full_mib"] = whole.nbytes / 2**20
    return results


def identify(subject: Subject, settings: Settings) -> str | None:
    """Hashes what a user's own score computes, with the arrays that it reads."""
    if settings["score"] in METHODS:
        return None
    spec = subject.model.kv_spec
    policy = policy_named(str(settings["score"]), int(settings["budget"]), len(spec.layers))
    probe_size = CHUNK * hasattr(policy.score, "probes")
    score = freeze_score(policy.score, spec, 1, [CHUNK], probe_size)
    return score.digest()[:16]


ABLATION = Ablation(
    name="compression",
    measure=measure,
    grid={
        "length": [512],
        "task": TASKS,
        "document": list(range(8)),
        "score": ["SnapKV", "TOVA", "KeyDiff", "Streaming"],
        "budget": [64, 128, 256],
    },
    small={
        "length": [640],
        "task": [LOSS, "keys"],
        "document": [0, 1],
        "score": ["SnapKV", "KeyDiff"],
        "budget": [64, 256],
    },
    draw=tradeoff.draw,
    identify=identify,
    model=MODEL,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
