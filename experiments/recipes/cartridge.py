"""Cartridges (Eyuboglu et al., 2025): train a small cache to stand in for a document's.

The paper starts from the document's first tokens. Starting from its last takes far fewer steps.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import jaxpaged as jp
from experiments.recipes import self_study as study


def distil(
    model: Any,
    full: jp.Past,
    small: jp.Past,
    rows: study.Rows,
    steps: int,
    learning_rate: float = 0.02,
    batch: int = 4,
) -> Iterator[tuple[jp.Past, float]]:
    """Trains the keys and values of ``small``. Yields it and the batch's KL after each step."""
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

    @jax.jit  # The weights are an argument, since a jit would copy what it closes over.
    def update(model: Any, full: jp.Past, trained: Any, state: Any, rows: study.Rows) -> Any:
        def loss(trained: Any) -> jax.Array:
            got = study.logits_after(model, small.replace(**trained), rows)
            return study.divergence(study.logits_after(model, full, rows), got)

        value, gradients = jax.value_and_grad(loss)(trained)
        # As in the paper, the first token stays as it is, since it is the attention sink.
        changes, state = optimizer.update(jax.tree.map(lambda x: x.at[0].set(0), gradients), state)
        return optax.apply_updates(trained, changes), state, value

    trained = {"keys": small.keys, "values": small.values}
    state = optimizer.init(trained)
    for step in range(steps):
        chosen = rows[np.arange(step * batch, (step + 1) * batch) % len(rows)]
        trained, state, loss = update(model, full, trained, state, chosen)
        yield small.replace(**trained), float(loss)


def main() -> None:
    parser = study.parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--learning-rate", type=float, default=0.02)
    args = parser.parse_args()

    llm = jp.LLM(args.model, chunk_size=64)
    document, unseen = study.read_topic(llm, args.topic, args.length)
    context = llm.context(document)
    full, start = (
        context.past(),
        study.evicted(context, jp.TopTokens(args.keep, jp.scores.Streaming())),
    )
    rows, cartridge = study.self_study(llm, context, 2 * args.steps), start
    for step, trained in enumerate(
        distil(llm.model, full, start, rows, args.steps, args.learning_rate)
    ):
        cartridge, loss = trained
        print(f"step {step:3}: KL {loss:.3f}", flush=True)

    study.report(llm, full, unseen, untrained=start, trained=cartridge)
    with llm.context(unseen[:8], past=cartridge) as small:
        print(f"{small.nbytes:,} bytes in place of {context.nbytes:,}, and it goes on:")
        print(small.generate(jp.SamplingParams(temperature=0, max_tokens=40)).text)


if __name__ == "__main__":
    main()
