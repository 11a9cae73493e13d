"""Edited contexts on disk."""

import json
import shutil

import pytest

import jaxpaged as jp
from jaxpaged.api.saving.digests import describe_lossy_methods
from jaxpaged.cache.config import CacheConfig
from jaxpaged.io.saved import archive
from jaxpaged.scores import H2O, ExpectedAttention, KeyDiff, SnapKV
from tests.methods import oracle
from tests.methods.scenarios import assert_keeps, uneven_mask
from tests.support import DATA, assert_logits, assert_no_page_lost, engine, greedy, ids, tiny

TOKENS = ids(1, 128)
MOVED, UNEVEN = (
    jp.TopTokens(40, KeyDiff(), rerotate=True),
    jp.TopTokens(20, SnapKV(8, 3), head_share=0.5),
)
EDITS = [(60, MOVED), (70, UNEVEN)]
SAVED = DATA / "context-v2"  # The first 75 tokens on llama, with those edits.
# `context-v3` has the first 115, with these. Its heads are packed.
EDITS_3 = [
    (100, uneven_mask(tiny("llama").kv_spec, 100)),
    (110, jp.TopTokens(0.25, ExpectedAttention(16), head_share=0.2, layer_share=0)),
]


def version(folder):
    return json.loads((folder / "jaxpaged.json").read_text())["version"]


def own_score(tokens):
    return KeyDiff()(tokens)


def test_a_file_of_version_2_opens_with_no_recomputing():
    llm, want = engine(tiny("llama"), num_pages=40), oracle.logits(TOKENS, EDITS, tiny("llama"))
    context = llm.restore(SAVED)
    assert context.token_ids == TOKENS[:75]
    assert_logits(context.extend(TOKENS[75:], all_logits=True), want[75:])
    context.rewind(70)
    assert_logits(context.logits, want[69])
    assert llm.stats().prefill_tokens == 53


@pytest.mark.parametrize(
    "damage",
    [
        lambda contents, _: contents.pop("edits"),
        lambda contents, _: contents.update(edits=[]),
        lambda contents, _: contents["edits"]["list"].reverse(),
        lambda contents, _: contents["edits"]["list"][1].update(length=76),
        lambda contents, _: contents["groups"]["global"]["pages"].reverse(),
        lambda contents, _: contents["edits"].update(last=0),
        lambda _, arrays: arrays.pop("packing_length"),
        lambda _, arrays: arrays.pop("places_rotations"),
        lambda _, arrays: arrays.update(packing_vacant=arrays["packing_vacant"] + 99),
        lambda _, arrays: arrays.update(packing_vacant=arrays["packing_vacant"][1:]),
        lambda _, arrays: arrays.update(packing_rope_offset=-arrays["packing_rope_offset"]),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(tmp_path, damage):
    saved, llm = archive.open_archive(SAVED, "context"), engine(tiny("llama"), num_pages=40)
    damage(saved.contents, arrays := saved.arrays(2**20))
    archive.write_archive(tmp_path, "context", saved.contents, arrays, None)
    with pytest.raises(jp.CheckpointError, match="is damaged"):
        llm.restore(tmp_path)
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_totals_of_version_2_stay_with_their_tokens():
    """That file numbered them by offset, with the vacant ones. The next compression reads them."""
    policy = jp.TopTokens(30, H2O(4), 24, head_share=0.2)
    llm, want = (
        engine(tiny("llama"), retention=policy),
        oracle.run(TOKENS, [], tiny("llama"), policy),
    )
    context = llm.restore(DATA / "context-v2-totals")
    assert_logits(context.extend(TOKENS[80:], all_logits=True), want[0][80:])
    assert_keeps(context, want[1])
    assert llm.stats().prefill_tokens == 48


def test_a_file_of_version_3_opens_with_no_recomputing_and_replays_its_mask(tmp_path):
    llm, want = engine(tiny("llama"), num_pages=40), oracle.run(TOKENS, EDITS_3, tiny("llama"))
    context = llm.restore(DATA / "context-v3")
    assert context.pages == {"global": 3}
    assert_logits(context.extend(TOKENS[115:], all_logits=True), want[0][115:])
    assert_keeps(context, want[1])
    assert llm.stats().prefill_tokens == 13

    context.save(tmp_path)
    arrays = archive.open_archive(tmp_path, "context").arrays(2**20)
    assert sum(len(arrays[f"keys_{i}"]) for i in range(3)) == context.kept.sum()
    llm.sleep()
    assert_logits(llm.restore(tmp_path).logits, want[0][-1])
    assert_keeps(context, want[1])
    assert llm.stats().prefill_tokens == 13 + 128


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays: arrays.update(packing_kept=arrays["packing_kept"] + 1),
        lambda arrays: arrays.update(packing_kept=-arrays["packing_kept"]),
        lambda arrays: arrays.update(packing_length=arrays["packing_length"] - 1),
        lambda arrays: arrays.update(keys_1=arrays["keys_1"][1:]),
        lambda arrays: arrays.update(kept_0=arrays["kept_0"][1:]),
        lambda arrays: arrays.pop("values_2"),
    ],
)
def test_lists_of_tokens_that_disagree_with_their_counts_are_refused(tmp_path, damage):
    saved = archive.open_archive(DATA / "context-v3", "context")
    damage(arrays := saved.arrays(2**20))
    archive.write_archive(tmp_path, "context", saved.contents, arrays, None)
    with pytest.raises(jp.CheckpointError, match="is damaged"):
        engine(tiny("llama"), num_pages=40).restore(tmp_path)


def test_a_file_that_names_an_unknown_score_says_which(tmp_path):
    saved, llm = archive.open_archive(SAVED, "context"), engine(tiny("llama"), num_pages=40)
    saved.contents["edits"]["list"][0]["policy"]["score"].update(name="Other")
    archive.write_archive(tmp_path, "context", saved.contents, saved.arrays(2**20), None)
    with pytest.raises(jp.CheckpointError, match="needs Other, which is not here"):
        llm.restore(tmp_path)
    assert_no_page_lost(llm)


def test_a_file_with_a_flipped_bit_is_refused(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    file = max(filter(lambda x: x.is_file(), tmp_path.rglob("*")), key=lambda x: x.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(jp.CheckpointError, match="is damaged"):
        engine(tiny("llama"), num_pages=40).restore(tmp_path)


@pytest.mark.slow
def test_it_restores_into_a_pool_that_could_not_hold_its_tokens():
    model = tiny("llama")
    llm = engine(model, num_pages=4, max_len=100)
    with llm.restore(SAVED) as context:
        output = context.generate(greedy(99))
        assert len(context) == 96  # Its first two pages are gone.
        oracle.assert_follows(TOKENS[:75], output, EDITS, model)
    with pytest.raises(jp.OutOfPages, match="max_len is 64"):
        engine(model, num_pages=4).restore(SAVED)
    with pytest.raises(jp.OutOfPages, match="global pages"):
        engine(model, num_pages=2, max_len=100).restore(SAVED)


@pytest.mark.slow
def test_built_in_edits_restore_with_no_recomputing_and_can_be_replayed(tmp_path):
    want, llm = oracle.logits(TOKENS, EDITS), engine()
    context = llm.context(TOKENS[:60])
    context.save(tmp_path / "plain")
    context.compress(MOVED)
    context.extend(TOKENS[60:70])
    context.compress(UNEVEN)
    context.extend(TOKENS[70:75])
    context.save(tmp_path / "edited")
    assert (version(tmp_path / "plain"), version(tmp_path / "edited")) == (3, 3)

    other = engine()
    restored = other.restore(tmp_path / "edited")
    assert (restored.read(3).positions == context.read(3).positions).all()
    assert_logits(restored.extend(TOKENS[75:100]), want[99])
    assert other.stats().prefill_tokens == 25
    other.sleep()
    assert_logits(restored.extend(TOKENS[100:]), want[-1])


def test_a_users_own_edit_restores_but_cannot_be_replayed(tmp_path):
    model, llm = tiny("llama"), engine(tiny("llama"), num_pages=40)
    with llm.context(TOKENS[:70]) as context:
        context.compress(jp.TopTokens(20, own_score))
        context.extend([9, 9])
        context.save(tmp_path)
    restored = llm.restore(tmp_path)
    want = oracle.logits(TOKENS, [(70, jp.TopTokens(20, KeyDiff()))], model)
    restored.rewind(70)
    assert_logits(restored.logits, want[69])
    assert_logits(restored.extend(TOKENS[70:]), want[-1])
    llm.sleep()
    with pytest.raises(jp.CheckpointError, match="your own score at 70 tokens"):
        restored.extend([5])
    restored.rewind(69)
    assert_logits(restored.logits, want[68])


@pytest.mark.slow
def test_an_intervals_totals_are_saved_and_another_policy_is_refused(tmp_path):
    model, policy = tiny("llama"), jp.TopTokens(30, H2O(8), 24)
    engine(model, retention=policy, num_pages=9).context(TOKENS[:60]).save(tmp_path)
    llm = engine(model, retention=policy, num_pages=30, chunk_size=64)
    assert_logits(
        llm.restore(tmp_path).extend(TOKENS[60:]), oracle.logits(TOKENS, [], model, policy)[-1]
    )
    assert llm.stats().prefill_tokens == 68
    for other in (None, jp.TopTokens(30, H2O(9), 24), jp.TopTokens(30, own_score, 24)):
        with pytest.raises(jp.CheckpointError, match="use the same policy"):
            engine(model, retention=other, num_pages=9).restore(tmp_path)


@pytest.mark.slow
def test_lossy_methods_are_described_as_earlier_saves_have_them():
    """A save opens only under the same description, so a change here would lock users out."""

    def own(tokens):
        attention = tokens.attention(4).reshape(len(tokens.keys), -1, tokens.keys.shape[1])
        return (tokens.values**2).sum(2) + attention.sum(1)

    rest = "interval=32, head_share=1.0, rerotate=False)"
    for method, stored in {
        jp.SinkWindow(4, 32, 32): "SinkWindow(interval=32, recent=32, sinks=4) #27a23590f33f",
        jp.TopPages(
            3, "key_norm", 32
        ): "TopPages(budget=3, interval=32, score=key_norm) #84f54ed8d351",
        jp.TopTokens(24, own, 32): f"TopTokens(budget=24, score=#c0da9f00f7f6, {rest}",
        jp.TopTokens(24, jp.scores.H2O(4), 32): f"TopTokens(budget=24, score=H2O(recent=4), {rest}",
    }.items():
        options = {"page_size": 16, "kv_dtype": "float32", "retention": method, "sparse": None}
        config = CacheConfig.checked(tiny("llama").kv_spec, **options)
        assert describe_lossy_methods(config)["global"]() == stored
