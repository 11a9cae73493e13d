"""What heads of uneven lengths hold and cost, and what the scores that make them cost."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax

import jaxpaged as jp
from experiments.benchmarks.compression import PAGE, greedy, most_at_once
from experiments.timing import MODEL, compare, report, timed
from jaxpaged.scores import ExpectedAttention, KeyDiff, KVzip

ALL_COMPETE = {"head_share": 0, "layer_share": 0}
EXPECTED = jp.TopTokens(0.1, ExpectedAttention(), **ALL_COMPETE)


def llm_for(length: int, **settings: object) -> jp.LLM:
    sizes = {"num_pages": 4 * length // PAGE + 256, "max_seqs": 8}
    return jp.LLM(MODEL, **sizes, **settings)


def cost_of_scores(llm: jp.LLM, document: list[int], rounds: int) -> jp.Context:
    """Returns the last round's context. ``llm`` must have no prefix cache."""
    latest: list[jp.Context] = []

    def prefill() -> None:
        latest[:] = [llm.context(document)]

    def expected() -> None:
        with llm.context(document, observe=EXPECTED.score) as context:
            context.compress(EXPECTED)
            jax.block_until_ready(jax.live_arrays())  # The call returns before the copies end.

    def kvzip() -> None:
        with latest[0].fork() as small:
            small.compress(jp.TopTokens(0.1, KVzip(), **ALL_COMPETE))
            jax.block_until_ready(jax.live_arrays())

    seconds = compare(rounds, prefill=timed(prefill), expected=timed(expected), kvzip=timed(kvzip))
    print(f"a prefill takes {statistics.median(seconds['prefill']):.1f} s")
    label = "a prefill with ExpectedAttention, over one without (target 1.15)"
    report(label, seconds["expected"], seconds["prefill"])
    report("KVzip, over a prefill (target 2.5)", seconds["kvzip"], seconds["prefill"])
    return latest[0]


def memory_and_decode(llm: jp.LLM, full: jp.Context, name: str, method: jp.TopTokens) -> None:
    with full.fork() as uneven, tempfile.TemporaryDirectory() as folder:
        uneven.compress(method)
        counts, per_token = uneven.kept.sum(axis=2), full.nbytes / full.kept.sum()
        kept = counts.sum() * per_token
        spare = (uneven.nbytes - kept) / per_token / counts.size
        uneven.save(folder)
        saved = sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file())
        print(
            f"{name}: heads keep {counts.min()} to {counts.max()}, and {counts.mean():.0f} on "
            f"average. Beyond those, each holds {spare:.1f} "
            f"tokens (target {2 * PAGE}). Records add {8 / per_token:.1%} (target 7%), and a save "
            f"is {saved / kept:.2f}x the kept bytes",
            flush=True,
        )
        for sequences in (1, 8):  # Each has pages of its own.
            own = {"uneven": method, "even": jp.TopTokens(round(counts.mean()), KeyDiff())}
            jobs = {}
            for kind, policy in own.items():
                forks = [full.fork() for _ in range(sequences)]
                for fork in forks:
                    fork.compress(policy)
                jobs[kind] = timed(functools.partial(llm.generate, forks, greedy(17)))
            seconds = compare(rounds=9, **jobs)
            label = f"{name}: a decode step of {sequences}, over one with even heads (target 1.2)"
            report(label, seconds["uneven"], seconds["even"])


def new_programs(llm: jp.LLM, full: jp.Context, scores: jax.Array) -> None:
    def run(share: float, minimum: float) -> None:
        for method in (
            jp.TopTokens(share, scores, head_share=share, layer_share=share),
            jp.Threshold(minimum, scores),
        ):
            with full.fork() as small:
                small.compress(method)
        with full.fork() as small:
            small.keep(scores > minimum)

    run(0.5, 0.1)
    before = llm.stats().compiles
    run(0.05, 0.3)
    print(f"programs for a new share, threshold and mask: {llm.stats().compiles - before}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    llm = llm_for(args.tokens, prefix_cache=False)
    document = llm.encode(" ".join(topics["specialnames"].split()))[: args.tokens]
    print(f"jax {jax.__version__}, {llm.backend}: {len(document)} tokens to a tenth", flush=True)
    full = cost_of_scores(llm, document, args.rounds)
    scores = {"ExpectedAttention": full.scores(ExpectedAttention()), "KVzip": full.scores(KVzip())}
    for name, own in scores.items():
        memory_and_decode(llm, full, name, jp.TopTokens(0.1, own, **ALL_COMPETE))
    new_programs(llm, full, scores["KVzip"])
    whole, small = (most_at_once(args.tokens, x) for x in (None, EXPECTED))
    print(f"requests at once in one pool (target 9): {whole} whole, {small} compressed")


if __name__ == "__main__":
    main()
