"""Lossy policies, against a NumPy model that keeps every token and masks out the evicted ones."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import Status
from jaxpaged.api.saving.digests import describe_lossy_methods
from jaxpaged.cache.config import CacheConfig
from tests.kernels.backends import BACKEND, KERNELS
from tests.support import Driver, assert_logits, assert_no_page_lost, engine, greedy, ids
from tests.toy import WINDOW, Toy, masked_run

TOY, TOKENS = Toy(), ids(0, 150)


def top(budget, score):
    """The oracle's form of a policy: the pages to keep, from those that are resident."""

    def keep(view):
        ranked = sorted(
            view.pages, key=lambda p: (p == view.pages[-1], view.sees(p), score(view, p), p)
        )
        return ranked[-budget:]

    return keep


def sinks_and_recent(sinks, recent):
    def keep(view):
        tokens = [*range(sinks), *range(view.length - recent, view.length)]
        return {token // 16 for token in tokens}

    return keep


@dataclasses.dataclass(frozen=True)
class Alternate(jp.Retention):
    """A user's policy with a state: every other time, it drops the second oldest page."""

    interval: int = 32

    def init(self):
        return {"updates": jnp.int32(0)}

    def update(self, state, pages):
        drop = (state["updates"] % 2 == 1) & (jnp.arange(len(pages.starts)) == 1)
        return ~drop, {"updates": state["updates"] + 1}


def alternate(view):
    return [p for i, p in enumerate(view.pages) if i != 1 or view.length // 32 % 2]


def large_values(pages):
    return sum(jnp.abs(values).sum(axis=(1, 2, 3)) for values in pages.values.values())


CASES = {
    "attention": (jp.TopPages(3, "attention", 32), top(3, lambda view, p: view.mass(p))),
    "sinks": (jp.SinkWindow(4, 20, interval=24), sinks_and_recent(4, 20)),
    "key_norm": (jp.TopPages(2, "key_norm", 24), top(2, lambda view, p: -view.key_norm(p))),
    "function": (jp.TopPages(3, large_values, 32), top(3, lambda view, p: view.value_size(p))),
    "stateful": (Alternate(), alternate),
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("sinks", "key_norm", "function")]


def lossy(retention, model=TOY, backend=BACKEND, dtype="float32"):
    options = {"num_pages": 24, "max_seqs": 4, "max_len": 256, "backend": backend, "dtype": dtype}
    return Driver(model, jp.PagedKV.create(model.kv_spec, retention=retention, **options), 40)


def expected(name, tokens, groups=("sliding", "global")):
    policy, keep = CASES[name]
    return masked_run(TOY, tokens, dict.fromkeys(groups, keep), policy.interval)


@pytest.mark.parametrize("name", ["attention", "stateful", *SLOW])
def test_a_policy_equals_the_masked_dense_run_whatever_the_chunks_and_neighbours(name):
    policy, (want, kept) = CASES[name][0], expected(name, TOKENS)
    assert np.abs(want - masked_run(TOY, TOKENS)[0]).max() > 0.1
    assert_logits(lossy(policy).feed(0, TOKENS, chunk=policy.interval), want)
    run, rows = lossy(policy), []
    for start in range(0, len(TOKENS), 8):
        logits, status = run.step({2: ids(start, 4), 1: TOKENS[start : start + 8]})
        assert status == [Status.OK] * 2
        rows.append(logits[1])
    assert_logits(np.concatenate(rows), want)
    for layer, group in enumerate(("sliding", "global")):
        positions = run.kv.read(1, layer).positions
        assert sorted({p // 16 for p in positions.tolist() if p >= 0}) == kept[group]
        assert run.pages(1)[group] <= (policy.max_pages(WINDOW, 16) or 10)


@pytest.mark.long
def test_each_group_has_its_own_policy_on_the_kernels_too():
    want, _ = expected("sinks", TOKENS[:80], groups=["sliding"])
    run = lossy({"sliding": CASES["sinks"][0]}, backend=KERNELS, dtype="float16")
    assert_logits(run.feed(0, TOKENS[:80], chunk=24), want, atol=2e-2)
    assert run.pages(0) == {"sliding": 3, "global": 5}


def test_boundaries_truncations_and_forks():
    run, (want, _) = lossy(CASES["stateful"][0]), expected("stateful", TOKENS)
    run.feed(0, TOKENS[:40], chunk=32)
    assert run.step({0: TOKENS[40:65]})[1] == [Status.BAD_BATCH]
    assert (
        run.kv.truncate(0, 31)[1] == Status.NOT_RESIDENT
    )  # Nothing has gone, but the state moved.
    run.kv, status = run.kv.fork(0, 1)[0].truncate(1, 32)
    assert status == Status.OK
    assert_logits(run.feed(1, TOKENS[32:], chunk=32), want[32:])
    assert run.pages(0)["global"] == 3


@pytest.mark.slow
def test_a_nan_score_cannot_corrupt_the_table():
    run = lossy(jp.TopPages(2, lambda pages: jnp.where(pages.starts > 0, jnp.nan, -jnp.inf), 32))
    assert np.isfinite(run.feed(0, TOKENS[:128], chunk=32)).all()
    assert run.kv.read(0, 1).positions[:32].tolist() == [*range(16), *range(112, 128)]


@pytest.mark.slow
def test_a_policy_that_reads_the_pools_does_not_copy_them():
    options = {"num_pages": 4099, "max_seqs": 2, "max_len": 256, "retention": CASES["attention"][0]}
    kv = jp.PagedKV.create(TOY.kv_spec, **options)
    step = (
        jax.jit(jp.step, donate_argnums=1).lower(TOY, kv, jp.Batch.decode([0, 1], [5, 6])).compile()
    )
    assert step.memory_analysis().temp_size_in_bytes < kv.pools[1].keys.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("attention", marks=pytest.mark.long), "stateful"])
def test_the_engine_forks_rewinds_saves_and_reuses(name, tmp_path):
    llm = engine(TOY, retention=CASES[name][0], num_pages=24)
    want, kept = expected(name, TOKENS)
    with llm.context(TOKENS[:110]) as ctx:
        ctx.save(tmp_path)
        for length, recomputed in ((100, 0), (96, 0), (95, 95)):
            with ctx.fork() as fork:
                before = llm.stats().prefill_tokens
                fork.rewind(length)
                assert llm.stats().prefill_tokens == before + recomputed
                assert_logits(fork.extend(TOKENS[length:], all_logits=True), want[length:])
        llm.clear_cache()  # Recomputing has cached a branch point.
        results = llm.generate([TOKENS[:120], TOKENS[:90]], greedy(40))
    assert [result.num_cached_tokens for result in results] == [110, 0]
    for result in results:
        prompt, reply = result.prompt_token_ids, result.outputs[0].token_ids
        assert expected(name, prompt + reply)[0][len(prompt) - 1 : -1].argmax(1).tolist() == reply
    llm.clear_cache()
    before = llm.stats().prefill_tokens
    with llm.restore(tmp_path) as ctx:
        assert_logits(ctx.logits, want[109])
        assert_logits(ctx.extend(TOKENS[110:], all_logits=True), want[110:])
        assert sorted(set(ctx.read(1).positions // 16)) == kept["global"]
    assert llm.stats().prefill_tokens == before + 40
    for other in (jp.KeepAll(), dataclasses.replace(CASES[name][0], interval=16)):
        with pytest.raises(jp.CheckpointError, match="same policy"):
            engine(TOY, retention=other).restore(tmp_path)
    assert_no_page_lost(llm)


def test_policies_are_told_apart_by_what_they_do():
    def describe(policy):
        options = {"page_size": 16, "kv_dtype": "float32", "retention": policy, "sparse": None}
        return describe_lossy_methods(CacheConfig.checked(TOY.kv_spec, **options))["global"]()

    def by_age(sign):
        return jp.TopPages(3, jax.jit(lambda pages: sign * pages.starts))

    assert describe(by_age(1)) == describe(by_age(1)) != describe(by_age(-1))
    assert describe(jp.SinkWindow(np.int64(4), 8)) == describe(jp.SinkWindow(4, 8))


def test_a_policy_that_is_changed_later_is_another_policy():
    class Recent(jp.Retention):
        def __init__(self, tokens):
            self.tokens = tokens

        def update(self, state, pages):
            return pages.ends > pages.length - self.tokens, state

    first = jax.tree.structure(lossy(policy := Recent(16)).kv)
    policy.tokens = 64
    assert jax.tree.structure(lossy(Recent(16)).kv) == first != jax.tree.structure(lossy(policy).kv)


class Counts(jp.Retention):
    def update(self, state, pages):
        return pages.starts, state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jp.TopPages(0, "attention"), "budget"),
        (lambda: jp.TopPages(4, "entropy"), "score is 'entropy'"),
        (lambda: jp.SinkWindow(4, 0), "recent"),
        (lambda: jp.SinkWindow(4, 8, interval=0), "interval"),
        (lambda: lossy(jp.TopPages(4, lambda pages: pages.positions)), "one number a page"),
        (lambda: lossy(Counts()), "Counts.update must return a mask"),
        (lambda: engine(TOY, retention=jp.TopPages(9, "key_norm")), "needs up to 13 sliding pages"),
    ],
)
def test_a_policy_that_cannot_work_is_refused_up_front(build, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build()
