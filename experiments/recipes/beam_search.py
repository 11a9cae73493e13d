"""Beam search as one jitted scan. `fork` reorders the beams, so no KV is copied but a last page."""

import argparse
import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

import jaxpaged as jp


class Beams(NamedTuple):
    """Best first. They all have one length: an end token does not stop a beam."""

    tokens: Annotated[Array, "width steps"]
    scores: Annotated[Array, "width"]  # Sums of log-probabilities.
    ok: Annotated[Array, ""]  # False if the cache refused a row, as when it ran out of pages.


@functools.partial(jax.jit, static_argnames=("width", "steps"))
def beam_search(
    model: nnx.Module, kv: jp.PagedKV, logits: Annotated[Array, "vocab"], width: int, steps: int
) -> tuple[Beams, jp.PagedKV]:
    """Continues slot 0, whose next `logits` are given, in the first `width` slots. Frees them."""
    slots, vocab = jnp.arange(width), len(logits)

    def extend(carry: tuple[Beams, jp.PagedKV, Array], index: Array) -> tuple[tuple, None]:
        beams, kv, logits = carry
        totals = beams.scores[:, None] + jax.nn.log_softmax(logits)
        scores, best = lax.top_k(totals.ravel(), width)
        parents, chosen = jnp.divmod(best, vocab)
        kv, forked = kv.fork(parents, slots)
        logits, kv, stepped = jp.step(model, kv, jp.Batch.decode(slots, chosen))
        ok = beams.ok & jnp.all((forked == jp.Status.OK) & (stepped == jp.Status.OK))
        return (Beams(beams.tokens[parents].at[:, index].set(chosen), scores, ok), kv, logits), None

    # Only beam 0 exists at first, so it is the parent of all.
    scores = jnp.full(width, -jnp.inf, jnp.float32).at[0].set(0)
    beams = Beams(jnp.zeros((width, steps), jnp.int32), scores, jnp.array(True))
    (beams, kv, _), _ = lax.scan(
        extend, (beams, kv, jnp.tile(logits, (width, 1))), jnp.arange(steps)
    )
    return beams, kv.free(slots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()

    model = jp.load_model(args.model)
    tokenizer = model.text.tokenizer
    if tokenizer is None:
        parser.error(f"{args.model} has no tokenizer to read the prompt with")
    prompt = tokenizer.encode(args.prompt)
    length = len(prompt) + args.steps
    pages = args.width * (length // 16 + 2)
    kv = jp.PagedKV.create(model.kv_spec, num_pages=pages, max_seqs=args.width, max_len=length)
    logits, kv, _ = jp.step(model, kv, jp.Batch.pack({0: prompt}))
    beams, kv = beam_search(model, kv, logits[0], args.width, args.steps)
    if not beams.ok:
        raise SystemExit("the cache refused a step: use fewer steps")
    for tokens, score in zip(beams.tokens.tolist(), beams.scores.tolist(), strict=True):
        print(f"{score:8.2f}  {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
