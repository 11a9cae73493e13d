"""Gemma 4 12B's decode through ``jp.LLM``, against the time to read its weights and KV."""

import functools
import gc
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpaged as jp
from experiments.benchmarks.gpu.card import copying
from experiments.benchmarks.gpu.cases import random_matrix
from experiments.benchmarks.gpu.checks import check
from experiments.benchmarks.gpu.contenders import peers
from experiments.benchmarks.gpu.profile import profile
from experiments.benchmarks.gpu.race import AS_IF_16_BITS, OURS, YARDSTICK, Result, scores
from experiments.benchmarks.gpu.sizes import PAGE, Sizes
from experiments.timing import compare, timed
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config
from jaxpaged.models.weights.forms import Shape, WeightForm
from jaxpaged.models.weights.sources import Weights
from pallas_kernels.formats.blocks import BlockType, Matrix

_PROFILED_STEPS = 32
# The types of the embeddings and of the other matrices.
FORMS = {
    "bfloat16": (None, None),
    "int8": (BlockType.Q8_0, BlockType.Q8_0),
    "int4": (BlockType.Q8_0, BlockType.IQ4_NL),
    "Q4_K": (BlockType.Q6_K, BlockType.Q4_K),
}


def random_model(config: ModelConfig, form: str = "bfloat16") -> Decoder:
    def fetch(name: str, shape: Shape) -> Matrix:
        if len(shape) > 1:
            kind = FORMS[form]["embed_tokens" not in name]
            return random_matrix(zlib.crc32(name.encode()) // 2, shape, kind)
        # Gemma leaves its scores unscaled. A softmax that sharp would magnify every rounding.
        return jnp.full(shape, shape[0] ** -0.5 if "q_norm" in name else 1, jnp.bfloat16)

    if form == "bfloat16":
        return Decoder(config, Weights(fetch))
    return Decoder(config, Weights(fetch, form=WeightForm.STORED, dtype="bfloat16"))


def least_bytes(config: ModelConfig, seqs: int, length: int) -> int:
    """What a step must read: every weight, and the KV that each sequence sees."""
    weights = jax.tree.leaves(jax.eval_shape(lambda: random_model(config)))
    spec = config.kv_spec
    owners = (x for x in spec.layers if x.donor is None)
    kv = sum(2 * x.kv_heads * x.head_dim * min(length, x.window or length) for x in owners)
    return 2 * (sum(math.prod(x.shape) for x in weights) + seqs * kv)


def _open(config: ModelConfig, backend: str, form: str, sizes: Sizes) -> jp.LLM:
    seqs, length = max(sizes.model_seqs), sizes.context + sizes.steps + PAGE
    # Room for each context, the reply that forks from it, and one prompt on its way in.
    pages = {
        group: seqs * (min(length, window or length) + sizes.steps + 4 * PAGE) // PAGE
        + sizes.context // PAGE
        for group, window in config.kv_spec.windows.items()
    }
    options: dict[str, Any] = {"num_pages": pages, "max_len": length, "max_seqs": seqs}
    gc.collect()  # Modules have cycles, and an earlier one may still hold its weights.
    model: Any = random_model(config, form)
    options |= {"weights": model.form.value, "copy_weights": False, "prefix_cache": False}
    return jp.LLM(model, dtype="bfloat16", backend=backend, **options)


def _greedy(tokens: int) -> jp.SamplingParams:
    return jp.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def _check(backend: str, form: str, prompts: list[list[int]], sizes: Sizes) -> None:
    """The logits after some decode steps, against XLA's prefill of the same tokens.

    The model is cut after its first global layer, so that two fit the card and compile quickly.
    """
    depth = sizes.config["layer_types"].index("full_attention") + 1
    config = parse_config(sizes.config, {"num_hidden_layers": depth})
    llm, oracle = _open(config, backend, form, sizes), _open(config, "xla", form, sizes)
    for result in llm.generate(prompts[:2], _greedy(4), keep=True):
        ours = result.outputs[0].context
        assert ours is not None
        with oracle.context(ours.token_ids) as theirs:
            check("the model", ours.logits[None], theirs.logits[None], tolerance=5e-2)


def run(sizes: Sizes, name: str = OURS, form: str = "bfloat16") -> Iterator[Result]:
    backend = sizes.model_backend if name == OURS else "xla"
    config, shape = parse_config(sizes.config), (max(sizes.model_seqs), sizes.context)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=shape).tolist()
    _check(backend, form, prompts, sizes)
    llm = _open(config, backend, form, sizes)
    contexts = [llm.context(prompt) for prompt in prompts]

    def decode(seqs: int, steps: int = sizes.steps) -> None:
        # The first token is drawn from a context's own logits, and each other one takes a step.
        results = llm.generate(contexts[:seqs], _greedy(steps + 1))
        if not np.isfinite([x.outputs[0].logprobs for x in results]).all():
            raise FloatingPointError("the model's log-probabilities are not finite")

    for seqs in sizes.model_seqs:
        nbytes = sizes.steps * least_bytes(config, seqs, sizes.context + sizes.steps // 2)
        timers = {YARDSTICK: copying(nbytes, sizes), name: timed(functools.partial(decode, seqs))}
        seconds = compare(min(sizes.rounds, 3), **timers)
        skipped = dict.fromkeys(peers(backend), "LLM runs only on its own paged cache")
        job = f"model, {form}, {sizes.steps} steps, {seqs} x {sizes.context:,} tokens"
        unit, target = ("of copy bandwidth", 0.85) if form == "bfloat16" else (AS_IF_16_BITS, 1)
        few = min(sizes.steps, _PROFILED_STEPS)
        step = profile(functools.partial(decode, seqs, few), few)
        yield Result(job, unit, target, scores(seconds), seconds, skipped, step)


def run_xla(sizes: Sizes) -> Iterator[Result]:
    """A part of its own, since two such models and their pools overfill a card."""
    return run(sizes, "our XLA")
