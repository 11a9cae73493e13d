import concurrent.futures

import pytest

from tests import soak
from tests.kernels.backends import long, slow
from tests.support import assert_follows_oracle, assert_logits, fresh, greedy, ids


@pytest.mark.parametrize(
    "name",
    [slow(x) if x in ("sliding", "uneven", "hybrid") else long(x) for x in soak.SETUPS],
)
def test_a_short_soak(tmp_path, ctrl_c, name):
    edits = {"compress": 16, "transform": 6, "keep": 10, "scores": 4}
    mix = soak.MIX | edits | {"save": 5, "restore": 5, "sleep": 8, "crowd": 3, "threads": 8}
    run = soak.Soak(tmp_path, name, checked=0.5, mix=mix)
    wanted = {*mix, "replies checked", "futures finished", "futures cancelled"}
    for seed in range(20):  # A rare kind may not come up, or may find no pages.
        run.run(100, seed)
        if run.done.keys() >= wanted:
            break
    assert run.done.keys() >= wanted
    assert (stats := run.llm.stats()).preemptions > 0
    assert (0 < stats.accepted_tokens < stats.drafted_tokens) == name.endswith("-guessing")


@pytest.mark.long
def test_crowds_whose_edits_preempt_one_another(tmp_path):
    run = soak.Soak(tmp_path, "interval", checked=0, mix={"crowd": 1})
    run.run(250, seed=0)
    assert run.llm.stats().preemptions > 100


def test_calls_from_several_threads(llm):
    root = llm.context(ids(0, 20))

    def work(seed):
        with root.fork() as ctx:
            logits = ctx.extend(ids(seed, 9))
            return logits, ctx.generate(greedy(8)), llm.generate(ids(seed, 9), greedy(8))[0]

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = list(threads.map(work, range(12)))
    for seed, (logits, reply, result) in enumerate(results):
        assert_logits(logits, fresh(ids(0, 20) + ids(seed, 9))[-1])
        assert_follows_oracle(ids(0, 20) + ids(seed, 9), reply, greedy=True)
        assert_follows_oracle(ids(seed, 9), result.outputs[0], greedy=True)
