"""Trains a LoRA so that the model reads a compressed cache as it used to read the whole one."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpaged as jp
from experiments.recipes import self_study as study
from experiments.recipes.lora import add_lora


def adapt(
    model: Any,
    full: jp.Past,
    small: jp.Past,
    rows: study.Rows,
    steps: int,
    learning_rate: float = 1e-3,
    batch: int = 4,
) -> Iterator[float]:
    """Trains a model's new LoRA in place, and yields the batch's KL after each step."""
    graph, lora, base = nnx.split(model, nnx.LoRAParam, ...)
    untrained = jax.tree.map(jnp.zeros_like, lora)
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

    @jax.jit
    def update(lora: Any, state: Any, base: Any, full: jp.Past, rows: study.Rows) -> Any:
        want = study.logits_after(nnx.merge(graph, untrained, base), full, rows)

        def loss(lora: Any) -> jax.Array:
            got = study.logits_after(nnx.merge(graph, lora, base, copy=True), small, rows)
            return study.divergence(want, got)

        value, gradients = jax.value_and_grad(loss)(lora)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(lora, changes), state, value

    state = optimizer.init(lora)
    for step in range(steps):
        chosen = rows[np.arange(step * batch, (step + 1) * batch) % len(rows)]
        lora, state, loss = update(lora, state, base, full, chosen)
        nnx.update(model, lora)
        yield float(loss)


def main() -> None:
    parser = study.parser_for(__doc__)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()

    model = jp.load_model(args.model)
    add_lora(model, args.rank)
    llm = jp.LLM(model, chunk_size=64)
    document, unseen = study.read_topic(llm, args.topic, args.length)
    with llm.context(document) as context:
        full, rows = context.past(), study.self_study(llm, context, 4 * args.steps)
        small = study.evicted(context, jp.TopTokens(args.keep, jp.scores.SnapKV()))
    want, before = (study.served(llm, past, unseen) for past in (full, small))
    for step, loss in enumerate(adapt(model, full, small, rows, args.steps, args.learning_rate)):
        print(f"step {step:3}: KL {loss:.3f}", flush=True)
    llm.update_weights(nnx.state(model, nnx.LoRAParam))
    for name, got in {"before": before, "after": study.served(llm, small, unseen)}.items():
        print(f"{name}: KL {study.divergence(want, got):.3f} on unseen text")


if __name__ == "__main__":
    main()
