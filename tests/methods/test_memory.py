"""What the compiler says that edits take beside the pools."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache.compression import compaction, observation, scoring, transform
from jaxpaged.cache.past import writing
from jaxpaged.scores import H2O, ExpectedAttention, SnapKV
from tests.kernels.backends import long
from tests.methods.lookup import TOKENS, Lookup, layer
from tests.methods.scenarios import QUEST, halve
from tests.support import engine, paged, runner_of

pytestmark = pytest.mark.slow
MODEL = Lookup(layer(2), layer(2), max_positions=4096)


def temporary_bytes(program, *arguments, **options):
    return program.lower(*arguments, **options).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("score", [H2O(8), long(SnapKV()), ExpectedAttention()], ids=repr)
def test_a_score_takes_memory_in_proportion_to_the_tokens(score):
    policy = jp.TopTokens(64, score)

    def prefill_and_compress(model, kv, tokens):
        batch = jp.Batch(jnp.zeros(1, jnp.int32), tokens, jnp.array([len(tokens)]))
        return jp.step(model, kv, batch)[1].compress(0, policy)

    def at(length):
        sizes = {"max_len": length, "chunk_size": length, "num_pages": length // 16, "max_seqs": 1}
        kv, program = (
            paged(MODEL, retention=policy, dtype="float32", **sizes).kv,
            jax.jit(prefill_and_compress, donate_argnums=1),
        )
        return temporary_bytes(program, MODEL, kv, np.zeros(length, np.int32))

    short, long = at(1024), at(4096)
    assert long < 4.5 * short
    assert long < 4 * 4096**2  # One head's weights.


@pytest.mark.parametrize(
    "kv_dtype", [long("float32"), "bfloat16", long("float8_e4m3fn"), long("int4")]
)
def test_no_program_of_an_engines_edit_copies_a_pool(monkeypatch, kv_dtype):
    programs = {
        observation: ["_observe", "_record"],
        scoring: ["_score_layer"],
        compaction: ["_repage", "_plan_moves", "_read", "_write"],
        transform: ["_repage", "_clear", "_write", "_copy_pages", "_with_new_summaries"],
    }
    taken = {}

    def measured(name, program, *arguments, **options):
        taken[name] = max(taken.get(name, 0), temporary_bytes(program, *arguments, **options))
        return program(*arguments, **options)

    for module, names in programs.items():
        for name in names:
            spy = functools.partial(measured, (module.__name__, name), getattr(module, name))
            monkeypatch.setattr(module, name, spy)
    # Rounding one block to int4 takes a few MB, whatever the pool, which must stand out beside it.
    sizes = {
        "num_pages": 2**15 if kv_dtype == "int4" else 4096,
        "max_len": 64,
        "kv_dtype": kv_dtype,
    }
    llm = engine(MODEL, **sizes)
    context = llm.context(TOKENS[:50])
    context.compress(jp.TopTokens(20, H2O(4), rerotate=True))
    context.transform(halve)
    context.scores(ExpectedAttention())
    engine(MODEL, sparse=QUEST, **sizes).context(TOKENS[:50]).transform(halve)
    assert len(taken) == 12
    assert max(taken.values()) < runner_of(llm).cache.kv.pools[0].keys.nbytes / 16, taken


def test_neither_writing_a_past_nor_a_biased_step_copies_a_pool(monkeypatch):
    llm, taken = engine(MODEL, num_pages=2**15, max_len=64), []
    past, write = llm.context(TOKENS[:50]).past(), writing._write_block

    def measured(*arguments):
        taken.append(temporary_bytes(write, *arguments))
        return write(*arguments)

    monkeypatch.setattr(writing, "_write_block", measured)
    llm.context(TOKENS[:1], past=past.replace(bias=jax.tree.map(lambda x: x + 1, past.bias)))
    runner = runner_of(llm)
    step = runner.lower_if_new(runner.decode_inputs([], [], 4, sharing=False))
    taken.append(step.compile().memory_analysis().temp_size_in_bytes)
    assert len(taken) >= 3 and max(taken) < runner.cache.kv.biases[0].nbytes / 4, taken


def test_pure_edits_of_a_donated_cache_copy_no_pool():
    policy = jp.TopTokens(20, H2O(4), 16, rerotate=True)
    kv = paged(MODEL, retention=policy, dtype="float32", num_pages=4096).kv

    def program(model, kv):
        kv = jp.step(model, kv, jp.Batch.decode(jnp.arange(2), jnp.arange(2)))[1]
        return kv.compress(0, policy)[0].transform(1, halve)

    taken = temporary_bytes(jax.jit(program, donate_argnums=1), MODEL, kv)
    assert taken < kv.pools[0].keys.nbytes / 16
