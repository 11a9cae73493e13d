import concurrent.futures

from tests import soak
from tests.support import assert_follows_oracle, assert_logits, fresh, greedy, ids


def test_a_short_soak(tmp_path, ctrl_c, monkeypatch):
    monkeypatch.setattr(soak, "MIX", soak.MIX | {"save": 3, "restore": 3})
    run = soak.Soak(tmp_path, checked=0.5)
    run.run(150, seed=0)
    assert run.done.keys() >= {*soak.MIX, "replies checked"}
    assert run.llm.stats().preemptions > 0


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
