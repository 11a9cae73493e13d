import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.io.saved import archive
from tests.support import (
    DATA,
    Driver,
    assert_follows_oracle,
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    golden,
    greedy,
    ids,
    tiny,
)

TOKENS, LOGITS = golden()["tokens"].tolist(), golden()["logits"]
SAVED = DATA / "context-v1"  # The first 28 golden tokens, as the first release saved them.


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "saved")


@pytest.mark.xla_too
def test_a_file_of_the_first_release_opens_with_no_recompute(llm):
    ctx = llm.restore(SAVED)
    assert (ctx.token_ids, llm.stats().prefill_tokens) == (TOKENS[:28], 0)
    assert_logits(ctx.extend(TOKENS[28:], all_logits=True), LOGITS[28:])


def test_saving_after_the_window_has_moved(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with llm.context(TOKENS) as ctx:
        ctx.save("deep/story")
    llm.generate([ids(0, 150), ids(1, 170)], greedy(9))  # Overwrites and shuffles the pages.
    computed, ctx = llm.stats().prefill_tokens, llm.restore("deep/story")
    assert (ctx.pages, llm.stats().prefill_tokens) == ({"sliding": 3, "global": 7}, computed)
    assert_follows_oracle(TOKENS, ctx.generate(greedy(30)), greedy=True)
    ctx.rewind(0)
    ctx.save("deep/story")
    assert llm.restore("deep/story").token_ids == []
    assert len(list((tmp_path / "deep/story").glob("arrays-*"))) == 1


LONG, TAIL = ids(0, 300), ids(1, 20)


def wide(retention, num_pages=48):
    return engine(tiny(sliding_window=64), retention=retention, num_pages=num_pages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "restorer", "on_restore", "on_divergence"),
    [
        (jp.KeepAll(), jp.KeepAll(), 0, 20),
        (jp.KeepWindow(), jp.KeepWindow(), 0, 120),
        (jp.KeepAll(), jp.KeepWindow(), 0, 120),
        (jp.KeepWindow(), jp.KeepAll(), 300, 20),
    ],
)
def test_restore_then_diverge_deeper_than_the_window(
    tmp_path, saver, restorer, on_restore, on_divergence
):
    wide(saver).context(LONG).save(tmp_path)
    llm = wide(restorer)
    llm.score([ids(2, 380), ids(3, 380)])
    start, ctx = llm.stats().prefill_tokens, llm.restore(tmp_path)
    assert llm.stats().prefill_tokens == start + on_restore
    with ctx.fork() as fork:
        fork.rewind(100)
        assert_logits(fork.extend(TAIL, all_logits=True), fresh(LONG[:100] + TAIL, llm.model)[100:])
    assert llm.stats().prefill_tokens == start + on_restore + on_divergence
    llm.clear_cache()  # So that any hit comes from the restored context.
    [result] = llm.generate(LONG[:100] + TAIL, greedy(5))
    assert result.num_cached_tokens == (96 if restorer == jp.KeepAll() else 0)
    assert_follows_oracle(LONG[:100] + TAIL, result.outputs[0], llm.model, greedy=True)
    ctx.close()
    assert_no_page_lost(llm)


SECOND_PROCESS = """
import sys, numpy, jaxpaged
from tests.api.test_saving import TAIL, wide
llm = wide(jaxpaged.KeepAll(), num_pages=21)
ctx = llm.restore(sys.argv[1])
ctx.rewind(100)
numpy.save(sys.argv[2], ctx.extend(TAIL))
assert llm.stats().prefill_tokens == 20
"""


@pytest.mark.slow
def test_restore_in_a_second_process_with_another_pool_size(tmp_path):
    wide(jp.KeepAll()).context(LONG).save(tmp_path / "saved")
    command = [sys.executable, "-c", SECOND_PROCESS, tmp_path / "saved", tmp_path / "logits.npy"]
    subprocess.run(command, check=True, cwd=DATA.parents[1])
    want = fresh(LONG[:100] + TAIL, tiny(sliding_window=64))[-1]
    assert_logits(np.load(tmp_path / "logits.npy"), want)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_file_is_refused(llm, saved, damage):
    for path in [path for path in saved.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for at in np.linspace(0, len(whole) - 1, 9, dtype=int):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
            path.write_bytes(flipped if damage == "flip" else whole[:at])
            if damage == "delete":
                path.unlink()
            with pytest.raises(jp.CheckpointError):
                llm.restore(saved)
        path.write_bytes(whole)
    assert len(llm.restore(saved)) == 28


def test_a_deterministic_engine_recomputes_what_was_rounded_another_way(tmp_path):
    llm = engine(deterministic=True, prefix_cache=False, num_pages=16)
    llm.restore(SAVED).save(tmp_path)
    assert llm.stats().prefill_tokens == 28
    assert_logits(llm.restore(tmp_path).logits, LOGITS[27])
    assert llm.stats().prefill_tokens == 28


def test_a_newer_format_is_refused(llm, saved):
    manifest = json.loads((saved / archive.MANIFEST).read_text())
    (saved / archive.MANIFEST).write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(jp.CheckpointError, match=r"version 4.*upgrade"):
        llm.restore(saved)


def nudged():
    model = jax.tree.map(lambda x: x, tiny())
    weight = model.layers[2].mlp.up_proj.weight
    weight[...] = weight[...].at[3, 4].set(np.nextafter(np.float32(weight[3, 4]), np.float32(9)))
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": tiny("llama")}, "another model"),
        (lambda: {"model": nudged()}, "its weights"),
        (lambda: {"model": tiny(sliding_window=25)}, "its window is 24, and this model's is 25"),
        (lambda: {"model": tiny(rms_norm_eps=0.1)}, "its config"),
        (lambda: {"page_size": 32}, "page_size=16"),
        (lambda: {"kv_dtype": "bfloat16"}, "kv_dtype=float32"),
    ],
)
def test_a_mismatch_is_named(options, message):
    with pytest.raises(jp.CheckpointError, match=message):
        engine(**options()).restore(SAVED)


def test_a_context_that_does_not_fit(llm):
    with pytest.raises(jp.OutOfPages, match="max_len is 20"):
        engine(max_len=20).restore(SAVED)
    hog = llm.context(ids(0, 360))
    with pytest.raises(jp.OutOfPages, match="needs 2 global pages, but only 1 are free"):
        llm.restore(SAVED)
    assert_logits(hog.extend([5]), fresh([*ids(0, 360), 5])[-1])


def test_a_save_never_replaces_what_is_not_ours(llm, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    for path in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(jp.CheckpointError, match="not a saved context"):
            llm.context([5]).save(path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["years of work"]


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_earlier_one_whole(llm, saved, monkeypatch, step):
    real, ctx = getattr(os, step), llm.context([5, 6])

    def interrupt(*arguments, **options):
        if sys._getframe(1).f_globals is vars(archive):
            raise KeyboardInterrupt
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, step, interrupt)
        ctx.save(saved)
    assert llm.restore(saved).token_ids == TOKENS[:28]
    ctx.save(saved)
    assert llm.restore(saved).token_ids == [5, 6]
    assert len(list(saved.glob("arrays-*"))) == 1


@pytest.mark.slow
def test_fp8_pools_fork_read_save_and_restore(tmp_path):
    llm = engine(kv_dtype="float8_e4m3fn", max_seqs=1)
    ctx = llm.context(TOKENS[:40])
    ctx.save(tmp_path)
    dense = jp.DenseKV.create(tiny().kv_spec, max_seqs=1, max_len=128, dtype="float8_e4m3fn")
    (run := Driver(tiny(), dense)).feed(0, TOKENS[:40])
    keys = ctx.read(0).keys
    assert keys.dtype == dense.keys[0].dtype
    assert (
        keys == np.asarray(run.kv.keys[0])[0, 16:40]
    ).mean() > 0.999  # But for ties in rounding.
    forked, restored = (
        x.extend(TOKENS[40:60], all_logits=True) for x in (ctx.fork(), llm.restore(tmp_path))
    )
    np.testing.assert_array_equal(forked, restored)
    assert (forked.argmax(axis=1) == LOGITS[40:60].argmax(axis=1)).mean() >= 0.5
