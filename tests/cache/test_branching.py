"""Fork and truncate on the pure cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxpaged as jp
from jaxpaged import Status
from jaxpaged.scores import KeyDiff
from tests.kernels.backends import slow
from tests.methods import oracle
from tests.methods.scenarios import halve
from tests.support import Driver, assert_logits, assert_same_tree, fresh, golden, ids, paged, tiny

WHOLE = {"sliding": 12, "global": 24}
TOKENS, LOGITS = golden()["tokens"].tolist(), golden()["logits"]


def test_two_writers_in_a_shared_last_page():
    run = paged()
    run.feed(0, TOKENS[:20])
    pools = run.kv.pools
    run.kv, status = run.kv.fork(0, 1)
    assert status == Status.OK
    assert run.kv.pools is pools
    assert run.free == {"sliding": 10, "global": 22}
    rows, _ = run.step({0: [5], 1: [6]})
    assert run.free == {"sliding": 9, "global": 21}
    for slot, token in enumerate((5, 6)):
        got = np.concatenate([rows[slot], run.feed(slot, [7, 8])])
        assert_logits(got, fresh([*TOKENS[:20], token, 7, 8])[20:])


def test_the_last_holder_of_a_page_needs_no_copy():
    run = paged()
    run.feed(0, TOKENS[:20])
    run.feed(2, ids(0, 256))
    run.feed(3, ids(1, 80))
    run.kv, _ = run.kv.fork(0, 1)
    assert run.free["global"] == 1
    assert run.step({0: [5], 1: [6]})[1] == [Status.OK] * 2


def test_a_longer_rewind_keeps_just_the_pages_for_it():
    run = paged(retention=jp.KeepWindow(rewind=40))
    run.feed(0, TOKENS)
    assert run.pages(0) == {"sliding": 5, "global": 7}  # Position 60 sees from 37, in page 2.
    assert run.kv.truncate(0, 54)[1] == Status.NOT_RESIDENT
    run.kv, status = run.kv.truncate(0, 60)
    assert status == Status.OK
    assert_logits(run.feed(0, TOKENS[60:]), LOGITS[60:])


def test_truncating_into_released_pages_changes_nothing():
    run = paged()
    run.feed(0, TOKENS)
    refused, status = run.kv.truncate(0, 86)
    assert status == Status.NOT_RESIDENT
    assert_same_tree(refused, run.kv)
    run.kv, status = run.kv.truncate(0, 87)
    assert status == Status.OK
    assert_logits(run.feed(0, TOKENS[87:]), LOGITS[87:])
    run.kv, _ = run.kv.truncate(0, 0)
    assert run.free == WHOLE
    assert_logits(run.feed(0, TOKENS[:9]), LOGITS[:9])


def test_keep_all_can_be_truncated_anywhere():
    run = paged(retention=jp.KeepAll())
    run.feed(0, TOKENS)
    run.kv, status = run.kv.truncate(0, 3)
    assert status == Status.OK
    assert_logits(run.feed(0, TOKENS[3:]), LOGITS[3:])


def test_one_fork_reorders_a_beam_and_bad_rows_are_refused():
    run, prompts = paged(), [ids(0, 5), ids(1, 40), ids(2, 17)]
    for slot, prompt in enumerate(prompts):
        run.feed(slot, prompt)
    run.kv, status = run.kv.fork([1, 0, 0, 9, 2, 2], [0, 1, 2, 3, -1, 0])
    assert status.tolist() == [Status.OK] * 3 + [Status.BAD_BATCH] * 3
    rows, _ = run.step({0: [9], 1: [10], 2: [11]})
    for logits, source, token in zip(rows, (1, 0, 0), (9, 10, 11), strict=True):
        assert_logits(logits[0], fresh([*prompts[source], token])[-1])
    _, status = run.kv.truncate([0, 1, 2, 6, 2, 3], [42, -1, 2, 0, 1, 0])
    assert [code == Status.BAD_BATCH for code in status] == [True, True, False, True, True, False]


@pytest.mark.slow
def test_a_users_jit_forks_decodes_and_frees():
    model, run = tiny(), paged()
    length = int(golden()["greedy_prompt_len"])
    run.feed(0, TOKENS[: length - 1])

    @jax.jit
    def branch(kv, first):
        slots = jnp.array([1, 2])

        def decode(carry, _):
            logits, kv, status = jp.step(model, carry[0], jp.Batch.decode(slots, carry[1]))
            return (kv, logits.argmax(axis=1)), (logits.argmax(axis=1), status)

        (kv, _), outputs = jax.lax.scan(decode, (kv.fork(0, slots)[0], first), length=24)
        return kv.free(slots), *outputs

    free = run.free
    run.kv, tokens, status = branch(run.kv, np.array([TOKENS[length - 1], 7], np.int32))
    run.kv.check()
    assert run.free == free
    assert not status.any()
    assert tokens[:, 0].tolist() == golden()["greedy"].tolist()
    other = [*TOKENS[: length - 1], 7, *tokens[:, 1].tolist()]
    assert fresh(other)[length - 1 : -1].argmax(axis=1).tolist() == other[length:]


class AgainstDense(RuleBasedStateMachine):
    slot = st.integers(0, 3)

    name, whole = "gemma4-dense", WHOLE

    def __init__(self):
        super().__init__()
        self.model = tiny(self.name)
        self.paged = paged(self.model, num_pages=self.whole)
        self.paged.feed(5, ids(0, 160))  # Leaves few pages for the others.
        dense = jp.DenseKV.create(self.model.kv_spec, max_seqs=4, max_len=256)
        self.dense = Driver(self.model, dense)
        self.released = [0] * 4  # Each slot's first resident sliding position.
        self.tokens, self.edits = [[]] * 4, [[]] * 4  # Edits are (length, change).

    @rule(
        counts=st.dictionaries(slot, st.sampled_from([1, 3, 15, 16]), min_size=1),
        at=st.integers(0, 99),
    )
    def append_to_many(self, counts, at):
        appends = {slot: ids(at + slot, count) for slot, count in counts.items()}
        rows, status = self.paged.step(appends)
        assert set(status) <= {Status.OK, Status.NO_PAGES}
        done = {
            s: x if code == Status.OK else []
            for (s, x), code in zip(appends.items(), status, strict=True)
        }
        for slot, got, want in zip(done, rows, self.dense.step(done)[0], strict=True):
            if done[slot]:
                self.tokens[slot] = self.tokens[slot] + done[slot]
                if self.edits[slot]:
                    want = oracle.logits(self.tokens[slot], self.edits[slot], self.model)[
                        -len(got) :
                    ]
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
                first_seen = int(self.dense.kv.lengths[slot]) - 23
                self.released[slot] = max(self.released[slot], first_seen // 16 * 16)

    @rule(slot=slot, count=st.integers(17, 64), at=st.integers(0, 99))
    def append(self, slot, count, at):
        self.append_to_many({slot: count}, at)

    @rule(source=slot, destination=slot)
    def fork(self, source, destination):
        for run in (self.paged, self.dense):
            run.kv, status = run.kv.fork(source, destination)
            assert status == Status.OK
        for by_slot in (self.released, self.tokens, self.edits):
            by_slot[destination] = by_slot[source]

    @rule(slot=slot, back=st.integers(0, 30))
    def truncate(self, slot, back):
        length = max(int(self.dense.kv.lengths[slot]) - back, 0)
        is_past_edits = all(length >= at for at, _ in self.edits[slot])
        resident = length == 0 or (self.can_go_back(slot, length) and is_past_edits)
        self.paged.kv, status = self.paged.kv.truncate(slot, length)
        assert status == (Status.OK if resident else Status.NOT_RESIDENT)
        if resident:
            self.dense.kv, _ = self.dense.kv.truncate(slot, length)
            self.released[slot] *= length > 0
            self.tokens[slot] = self.tokens[slot][:length]
            self.edits[slot] = self.edits[slot] if length else []

    def can_go_back(self, slot, length):
        return max(length - 23, 0) >= self.released[slot]

    @rule(slot=slot)
    def free(self, slot):
        self.paged.kv, self.dense.kv = self.paged.kv.free(slot), self.dense.kv.free(slot)
        self.released[slot], self.tokens[slot], self.edits[slot] = 0, [], []

    @invariant()
    def agree(self):
        self.paged.kv.check()
        assert self.paged.kv.lengths.tolist()[:4] == self.dense.kv.lengths.tolist()

    def teardown(self):
        for slot in range(6):
            self.paged.kv = self.paged.kv.free(slot)
        assert self.paged.free == self.whole


class WithEdits(AgainstDense):
    transform_slot = staticmethod(jax.jit(lambda kv, slot: kv.transform(slot, halve)))

    @rule(slot=AgainstDense.slot, budget=st.sampled_from([1, 9, 16, 30]), rerotate=st.booleans())
    def compress(self, slot, budget, rerotate):
        [layer, *_] = self.model.kv_spec.owners("global")
        held = (self.paged.kv.read(slot, layer, by_head=True).positions[:, 0] >= 0).sum()
        policy = jp.TopTokens(budget, KeyDiff(), rerotate=rerotate)
        if self.take(*self.paged.kv.compress(slot, policy)) and held > budget:
            self.edits[slot] = [*self.edits[slot], (len(self.tokens[slot]), policy)]
            assert 16 * self.paged.pages(slot)["global"] < budget + 32

    @rule(slot=AgainstDense.slot)
    def transform(self, slot):
        if self.take(*self.transform_slot(self.paged.kv, slot)) and self.tokens[slot]:
            self.edits[slot] = [*self.edits[slot], (len(self.tokens[slot]), halve)]

    def take(self, kv, status):
        if status != Status.OK:
            assert status == Status.NO_PAGES
            assert_same_tree(kv, self.paged.kv)
        self.paged.kv = kv
        return status == Status.OK


class OnAHybrid(WithEdits):
    name, whole = "qwen3.5", {"global": 24, "recurrent": 6}

    def can_go_back(self, slot, length):
        return length == len(self.tokens[slot])


@pytest.mark.parametrize("machine", [WithEdits, slow(OnAHybrid)])
def test_random_operations_agree_with_the_dense_cache(machine):
    options = settings(max_examples=12, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(0)(machine), settings=options)
