"""KVzap (Jégou and Jeblick, 2026): learn to predict KVzip's scores from each token's hidden state.

The prediction costs almost nothing, so a threshold on it can drop tokens during decode.
"""

import argparse
import dataclasses
from pydoc_data.topics import topics
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxpaged as jp

Hidden = Annotated[np.ndarray, "layers tokens width"]
LogScores = Annotated[np.ndarray, "layers kv_heads tokens"]


@dataclasses.dataclass(frozen=True, eq=False)
class Zap:
    """A score: one linear map for each layer, whose result is noted as each token passes."""

    weights: Annotated[np.ndarray, "layers kv_heads width"]
    biases: Annotated[np.ndarray, "layers kv_heads 1"]

    def note(self, chunk: jp.Chunk) -> Array:
        own = chunk.layer, slice(len(chunk.keys))
        return self.weights[own] @ chunk.hidden.T + self.biases[own]

    def __call__(self, tokens: jp.Tokens) -> Array:
        return jnp.where(tokens.positions < 4, jnp.inf, tokens.notes)  # The sinks stay.

    def predict(self, hidden: Hidden) -> LogScores:
        return self.weights @ hidden.swapaxes(1, 2) + self.biases


def examples(llm: jp.LLM, passages: list[list[int]]) -> tuple[Hidden, LogScores]:
    """Each token's hidden states, and the logs of its scores under KVzip+, but for the sinks."""
    model, hidden, scores = llm.model, [], []
    for tokens in passages:
        seen = jp.forward(model, tokens, capture=["hidden"]).captured["hidden"]
        hidden.append(np.stack([seen[layer] for layer in sorted(seen)], axis=1)[4:])
        with llm.context(tokens) as context:
            scores.append(context.scores(jp.scores.KVzip(plus=True))[..., 4:])
    # A head that cannot be compressed has NaN, and what it learns is never used.
    logs = np.log(np.nan_to_num(np.concatenate(scores, axis=2), nan=1, posinf=1) + 1e-8)
    return np.concatenate(hidden).swapaxes(0, 1), logs


def train(hidden: Hidden, targets: LogScores, ridge: float = 0.1) -> Zap:
    """Ridge regression, in closed form. ``ridge`` is relative to the inputs' mean variance."""
    mean, wanted = hidden.mean(axis=1, keepdims=True), targets.mean(axis=2, keepdims=True)
    centred = np.float64(hidden - mean)
    gram = centred.swapaxes(1, 2) @ centred
    gram += ridge * np.eye(gram.shape[1]) * gram.diagonal(0, 1, 2).mean(axis=1)[:, None, None]
    weights = np.linalg.solve(gram, ((targets - wanted) @ centred).swapaxes(1, 2)).swapaxes(1, 2)
    return Zap(np.float32(weights), np.float32(wanted - weights @ mean.swapaxes(1, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=8, help="of 400 tokens, to train on")
    parser.add_argument("--keep", type=float, default=0.3, help="about this share of old tokens")
    args = parser.parse_args()

    model = jp.load_model(args.model)
    llm = jp.LLM(model, max_seqs=1, chunk_size=64)
    texts = (llm.encode(" ".join(text.split())) for text in dict.fromkeys(topics.values()))
    unseen, *passages = [tokens[:400] for tokens in texts if len(tokens) > 400][: args.passages + 1]
    zap = train(*examples(llm, passages))
    hidden, targets = examples(llm, [unseen])
    layers = model.kv_spec.layers
    own = [i for i, layer in enumerate(layers) if layer.window is None and layer.donor is None]
    predicted, targets = (x[own, : layers[own[0]].kv_heads] for x in (zap.predict(hidden), targets))
    print(f"R² on another passage: {1 - np.mean((predicted - targets) ** 2) / targets.var():.2f}")

    policy = jp.Threshold(np.quantile(predicted, 1 - args.keep), zap, interval=32, recent=32)
    llm = jp.LLM(model, retention=policy, max_seqs=1, chunk_size=64)
    with llm.context(unseen) as context:
        print(context.generate(jp.SamplingParams(temperature=0, max_tokens=64)).text)
        counts = context.kept[own].sum(axis=2)
        print(f"\nHeads hold up to {counts.max()} of {len(context)} tokens: {context.kept()}")


if __name__ == "__main__":
    main()
