"""Attention Matching (Zweiger et al., 2026): fit a small cache head by head, with no gradient.

A few keys stay. A bias gives them the attention that all the keys had, and new values its output.
"""

from typing import Annotated, Any

import jax
import numpy as np
from scipy.optimize import lsq_linear
from scipy.special import softmax

import jaxpaged as jp
from experiments.recipes import self_study as study

Vectors = Annotated[np.ndarray, "tokens dim"]
_BIAS_RANGE = -3, 7


def match_head(
    queries: Vectors, keys: Vectors, values: Vectors, keep: int, ridge: float = 1e-3
) -> tuple[Annotated[np.ndarray, "keep"], Annotated[np.ndarray, "keep"], Vectors]:
    """Returns the slots that stay, their bias and their values. The queries are scaled."""
    weights = softmax(np.float64(queries @ keys.T), axis=1)
    slots = np.sort(np.argsort(-(weights**2).sum(axis=0))[:keep])
    # Each query's weights add up to 1, and so should those of the keys that stay.
    factors = lsq_linear(weights[:, slots], np.ones(len(queries)), np.exp(_BIAS_RANGE), "bvls").x
    biased = weights[:, slots] * factors
    biased /= biased.sum(axis=1, keepdims=True)
    # The ridge holds a value that few queries read near to what it was.
    error = weights @ values - biased @ values[slots]
    gram = biased.T @ biased + ridge * len(queries) / keep * np.eye(keep)
    return slots, np.log(factors), values[slots] + np.linalg.solve(gram, biased.T @ error)


@jax.jit
def scaled_queries(model: Any, past: jp.Past, tokens: Any) -> dict[int, jax.Array]:
    result = jp.forward(model, tokens, past, capture=["queries"])
    return {i: x * result.scales[i] for i, x in result.captured["queries"].items()}


def match(model: Any, full: jp.Past, rows: study.Rows, keep: int) -> jp.Past:
    """Fits each global layer of an uncompressed past to the queries of these rows."""
    seen, spec = [scaled_queries(model, full, row) for row in rows], model.kv_spec
    small = jax.tree.map(lambda x: x, full)  # With dicts of its own.
    for layer in spec.owners("global"):
        keys, values = np.asarray(full.keys[layer]), np.asarray(full.values[layer])
        readers = [i for i in range(len(spec.layers)) if spec.owner(i) == layer]
        queries, (_, heads, dim) = np.concatenate([x[i] for x in seen for i in readers]), keys.shape
        by_head = (
            queries.reshape(len(queries), heads, -1, dim).swapaxes(0, 1).reshape(heads, -1, dim)
        )
        fits = [match_head(by_head[h], keys[:, h], values[:, h], keep) for h in range(heads)]
        slots, small.bias[layer], small.values[layer] = (
            np.stack(x, 1) for x in zip(*fits, strict=True)
        )
        small.keys[layer] = keys[slots, np.arange(heads)]
        small.positions[layer] = np.asarray(full.positions[layer])[slots]
    return small


def main() -> None:
    parser = study.parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=32, help="of sampled text, for its queries")
    args = parser.parse_args()

    llm = jp.LLM(args.model, chunk_size=64)
    document, unseen = study.read_topic(llm, args.topic, args.length)
    context = llm.context(document)
    full, rows = context.past(), study.self_study(llm, context, args.rows)
    evicted = study.evicted(context, jp.TopTokens(args.keep, jp.scores.SnapKV()))
    study.report(llm, full, unseen, SnapKV=evicted, matched=match(llm.model, full, rows, args.keep))


if __name__ == "__main__":
    main()
