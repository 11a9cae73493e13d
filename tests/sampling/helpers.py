"""Samples and a sampler with no model, and a tokenizer that grammars can use."""

import functools

import jax.numpy as jnp
import numpy as np

from jaxpaged.sampling.grammar import GrammarCompiler
from jaxpaged.sampling.sampler import Sampler
from jaxpaged.sampling.state import Sample
from jaxpaged.text.tokenizer import Tokenizer
from tests.text.test_text import EOS, definition

VOCAB, ROWS, MAX_LEN = 256, 8, 512
WORDS = ["true", "null", "yes", '":', '",', '{"', '"}', "ab", "12", "▁▁▁▁", "name"]
# A token for each ASCII byte and those of "é😀", then a few longer ones. Other ids are padding.
TOKENIZER = definition(
    [*(f"<0x{byte:02X}>" for byte in (*range(128), *"é😀".encode())), *WORDS],
    decoder={
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ],
    },
)
TOKENIZER_SIZE = 2 + 128 + 6 + len(WORDS)
GRAMMARS = GrammarCompiler(TOKENIZER, VOCAB, [EOS])
decode = functools.cache(lambda: Tokenizer(TOKENIZER).decode)


def text_of(sample):
    return decode()([x for x in sample.token_ids if x not in sample.end_tokens])


def ids_of(text):
    return [2 + byte for byte in text.encode("ascii")]


def new_sample(params, *, prompt=(4, 5, 6), index=0, end_tokens=(EOS,), grammars=GRAMMARS):
    return Sample(
        Sampler(VOCAB, MAX_LEN, None).check(params) if params.logits_processor else params,
        prompt_ids=prompt,
        seed=params.seed or 0,
        index=index,
        max_tokens=params.max_tokens,
        end_tokens=frozenset(end_tokens),
        grammar=grammars.compile(params),
    )


def random_logits(seed, vocab=VOCAB):
    return np.random.default_rng(seed).normal(size=(ROWS, vocab)).astype(np.float32) * 2


def draw(logits, samples):
    return Sampler(logits.shape[1], MAX_LEN, None).draw(jnp.asarray(logits), samples).results()


def generate(samples, logits_at=random_logits):
    """Draws until every sample has ended."""
    step = 0
    while any(running := [None if x.finish_reason else x for x in samples]):
        for sample, result in zip(running, draw(logits_at(step), running), strict=True):
            if isinstance(result, Exception):
                raise result
            if sample:
                sample.append(result.id)
        step += 1
    return samples
