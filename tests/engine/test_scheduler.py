"""The scheduler and the cache manager, on a table that only counts. No model runs."""

import itertools

import pytest

import jaxpaged as jp
from jaxpaged.device import machine
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.job import Job
from jaxpaged.engine.request import Request
from jaxpaged.engine.runner.shapes import Shapes
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.sampling.state import Sample

PAGE = 16
SPEC = jp.KVSpec((jp.LayerSpec(q_heads=1, kv_heads=1, head_dim=32),), 256, 1024)


class FakeTable:
    """One group that keeps everything. Like the real one, it counts edits only once applied."""

    page_size = PAGE

    def __init__(self, num_pages, num_slots):
        self.num_pages, self.num_slots = num_pages, num_slots
        self.rows = [[] for _ in range(num_slots)]
        self._names, self._free, self._is_stale = itertools.count(), num_pages, False

    def share(self, source, slot, length):
        self.rows[slot], self._is_stale = self.rows[source][: -(-length // PAGE)], True

    def flush(self):
        was_stale, self._is_stale = self._is_stale, False
        self._free = self.num_pages - len(set().union(*self.rows))
        return was_stale

    def free_pages(self, group):
        return self._free

    def may_copy_tail(self, group, slot, length):
        return length % PAGE != 0 and self._holders(self.rows[slot][-1]) > 1

    def floor(self, slot):
        return 0

    def unshared_pages(self, slot):
        return {"global": sum(self._holders(page) == 1 for page in self.rows[slot])}

    def write(self, slot, start, end):
        row = self.rows[slot]
        if self.may_copy_tail("global", slot, start):
            row.pop()
        row += [next(self._names) for _ in range(-(-end // PAGE) - len(row))]
        self.flush()
        assert self._free >= 0, "the scheduler promised a page that the table lacks"

    def _holders(self, page):
        return sum(page in row for row in self.rows)


class Bench:
    """Plays the engine's part. Each job has a name, and draws zeros."""

    def __init__(self, pages, max_seqs=4, chunk_size=32, backend=None):
        config = jp.EngineConfig(
            num_pages=pages, max_seqs=max_seqs, max_contexts=8, chunk_size=chunk_size
        )
        sizes = Sizes.requested(SPEC, config).with_pools(weight_bytes=0)
        self.table = FakeTable(pages, sizes.slots)
        self.cache = SnapshotManager(self.table, sizes)
        shapes = Shapes([chunk_size], [], [], [], max_seqs)
        shapes = Shapes.choose(sizes, backend) if backend else shapes
        self.scheduler = Scheduler(self.cache, sizes, shapes, CompressionSchedule(sizes, None))
        self.names = {}

    def add(self, name, tokens, draws=0, source=None, **asked):
        sample = Sample(
            jp.SamplingParams(),
            prompt_ids=tokens,
            seed=0,
            index=0,
            max_tokens=draws,
            end_tokens=frozenset(),
        )
        request = Request(token_ids=tokens, samples=[sample] if draws else [], **asked)
        job = Job(
            request=request,
            sequence=Sequence(list(tokens)),
            source=source,
            group=(request,),
            arrival=len(self.names),
            index=0 if draws else None,
            began=len(self.names),
        )
        self.names[job] = name
        self.scheduler.add([job])
        return job

    def step(self, rows=None):
        """Returns each row's name and how many tokens it computed, in order."""
        rows = self.scheduler.schedule() if rows is None else rows
        for job, start, end, _ in rows:
            self.table.write(job.sequence.slot, start, end)
            job.sequence.num_computed = end
            if job.is_sampling and not job.sequence.num_pending:
                job.sample.append(0)
                job.sequence.token_ids.append(0)
            if job.is_complete:
                self.scheduler.finish(job)
                self.cache.cache_prefix(job.sequence)
        return [(self.names[row.job], row.size) for row in rows]

    def run(self):
        return list(iter(self.step, []))

    def cached(self, tokens):
        job = self.add("cached", tokens)
        self.run()
        return job.sequence

    def context(self, tokens):
        del self.cache.cached[sequence := self.cached(tokens)]
        self.cache.open(sequence)
        return sequence


def test_prompts_are_chunked_in_the_order_in_which_they_came():
    bench = Bench(pages=20)
    for token, (name, length) in enumerate({"a": 70, "b": 5, "c": 30}.items()):
        bench.add(name, [token] * length)
    assert bench.run() == [[("a", 32)], [("a", 32)], [("a", 6), ("b", 5), ("c", 21)], [("c", 9)]]


def test_a_reply_gains_a_token_in_each_step_of_a_later_prompt():
    bench = Bench(pages=20)
    bench.add("a", [1] * 4, draws=4)
    bench.step()
    bench.add("b", [2] * 70)
    assert bench.run() == [[("a", 1), ("b", 31)], [("a", 1), ("b", 31)], [("a", 1), ("b", 8)]]


def test_a_row_goes_to_the_oldest_waiting_job_once_it_is_free():
    bench = Bench(pages=20, max_seqs=2)
    for token, (name, draws) in enumerate({"a": 1, "b": 3, "c": 1, "d": 1}.items()):
        bench.add(name, [token + 1] * 3, draws)
    assert bench.run() == [[("a", 3), ("b", 3)], [("b", 1), ("c", 3)], [("b", 1), ("d", 3)]]


def test_a_small_job_does_not_overtake_one_that_waits_for_pages():
    bench = Bench(pages=3, chunk_size=64)
    bench.add("a", [1] * 20, draws=2)
    bench.add("b", [2] * 30)
    bench.add("c", [3] * 2)
    assert [[name for name, _ in step] for step in bench.run()[:3]] == [["a"], ["a"], ["b", "c"]]


def test_the_youngest_is_preempted_and_recomputes_its_reply_too():
    bench = Bench(pages=3, chunk_size=64)
    bench.add("a", [1] * 15, draws=4)
    bench.add("b", [2] * 5, draws=4)
    bench.add("c", [3] * 5, draws=4)
    assert bench.run() == [
        [("a", 15), ("b", 5), ("c", 5)],
        [("a", 1), ("b", 1), ("c", 1)],
        [("a", 1), ("b", 1)],
        [("a", 1), ("b", 1)],
        [("c", 7)],
        [("c", 1)],
    ]
    assert bench.scheduler.preemptions == 1


def test_cached_prefixes_go_before_any_job_and_the_least_recently_used_first():
    bench = Bench(pages=5)
    first, second, third = (bench.cached([token] * PAGE) for token in (1, 2, 3))
    bench.cache.find(Sequence([1] * 20), 19, None)
    bench.add("a", [4] * PAGE, draws=40)
    bench.add("b", [5] * 8, draws=40)
    left = [list(bench.cache.cached) for _ in range(20) if bench.step()]
    assert [x for x, _ in itertools.groupby(left)] == [
        [second, third, first],
        [third, first],
        [first],
        [],
    ]
    assert bench.scheduler.preemptions == 0


def test_pages_that_a_queued_free_gives_back_spare_the_cache():
    bench = Bench(pages=3)
    cached, context = bench.cached([1] * PAGE), bench.context([2] * 2 * PAGE)
    bench.cache.close(context)
    bench.add("a", [3] * 2 * PAGE)
    assert bench.run() == [[("a", 32)]]
    assert cached in bench.cache.cached


def test_a_cached_prefix_is_not_computed_again():
    bench = Bench(pages=8)
    bench.cached([1] * 40)
    job = bench.add("a", [1] * 35 + [2] * 10)
    assert bench.run() == [[("a", 13)]]
    assert job.request.num_cached_tokens == 32


def test_a_fork_pays_for_the_copy_of_a_shared_last_page():
    bench = Bench(pages=3)
    context = bench.context([1] * 20)
    for name in "ab":
        bench.add(name, [1] * 20 + [ord(name)], draws=2, source=context)
    assert bench.run() == [[("a", 1)], [("a", 1)], [("b", 1)], [("b", 1)]]


def test_contexts_never_give_way_so_the_oldest_job_is_told():
    bench = Bench(pages=3)
    context = bench.context([1] * 2 * PAGE)
    job = bench.add("a", [2] * PAGE, draws=4)
    assert bench.run() == [[("a", 16)]]
    request, error = bench.scheduler.stuck()
    assert request is job.request and context.num_computed == 2 * PAGE
    with pytest.raises(jp.OutOfPages, match=r"17 tokens .* 1 contexts open only 0 of 3 global"):
        raise error


def test_a_step_repeats_only_while_its_pages_are_sure_and_nobody_waits():
    def repeats(pages, newcomer=False):
        bench = Bench(pages)
        bench.add("a", [1] * 12, draws=30)
        bench.step()
        rows = bench.scheduler.schedule()
        if newcomer:
            bench.add("b", [2])
        for count in itertools.count():
            [(job, _, job.sequence.num_computed, _)] = rows  # Launched, and not yet recorded.
            following = bench.scheduler.repeat(rows)
            bench.step(rows)
            if not (rows := following):
                return count

    assert [repeats(1), repeats(2), repeats(3), repeats(3, newcomer=True)] == [3, 19, 28, 0]


def with_replies(count, here=machine.CPU, backend="native", **asked):
    """A bench with a machine's default shapes, on which that many replies are running."""
    with machine.assume(here):
        bench = Bench(2000, here.max_seqs, here.chunk_size, backend)
    for index in range(count):
        bench.add("reply", [index], draws=200, **asked)
    bench.step()
    return bench


def add_prompts(bench, count=4, length=512, **asked):
    return [bench.add("prompt", [300 + index] * length, **asked) for index in range(count)]


def tokens_in(step, name):
    return sum(size for each, size in step if each == name)


@pytest.mark.parametrize(
    ("asked", "prompts_caller", "tokens"),
    [
        ({"is_streamed": True}, None, 32),
        ({"caller": "one"}, "another", 32),
        ({"caller": "one"}, "one", 512),
    ],
)
def test_prompts_take_short_steps_beside_replies_that_are_not_of_their_batch(
    asked, prompts_caller, tokens
):
    bench = with_replies(8, **asked)
    prompts = add_prompts(bench, caller=prompts_caller)
    steps = []
    while not prompts[-1].is_complete:
        steps.append(bench.step())
    assert {tokens_in(step, "reply") for step in steps} == {8}
    assert sum(tokens_in(step, "prompt") for step in steps) == 4 * 512
    assert max(tokens_in(step, "prompt") for step in steps) == tokens - 8


def test_prompts_fill_their_steps_once_the_streams_have_ended():
    bench = with_replies(0)
    bench.add("reply", [1], draws=2, is_streamed=True)
    add_prompts(bench, count=1, length=700, is_streamed=True)
    assert [tokens_in(step, "prompt") for step in bench.run()] == [31, 31, 512, 126]


def test_a_reply_that_is_wanted_whole_gives_way_to_prompts_from_before_it_began():
    bench = with_replies(0)
    reply = bench.add("reply", [1], draws=9, caller="one")
    [prompt] = add_prompts(bench, count=1, caller="another")
    reply.began = prompt.arrival + 1
    assert bench.step() == [("reply", 1), ("prompt", 511)]


@pytest.mark.parametrize(
    ("here", "backend", "replies", "tokens"),
    [
        (machine.CPU, "native", 1, 32),
        (machine.CPU, "native", 62, 240),
        # Where padding costs as much as tokens, a step fills a shape.
        (machine.CPU, "xla", 8, 32),
        (machine.CPU, "xla", 25, 128),
        (machine.GPU, "pallas", 1, 512),
        (machine.GPU, "pallas", 254, 512),
    ],
)
def test_a_prompt_gets_half_of_a_step_or_more_however_many_replies_run(
    here, backend, replies, tokens
):
    bench = with_replies(replies, here, backend, is_streamed=True)
    add_prompts(bench, count=2, length=1000)
    assert bench.step() == [("reply", 1)] * replies + [("prompt", tokens - replies)]


def test_an_older_prompt_leaves_a_token_for_a_younger_reply():
    bench = Bench(pages=20)
    prompt = bench.add("a", [1] * 100)
    bench.step()
    prompt.cache_at = 48  # Its chunk ends there, which lets the next job in.
    bench.add("b", [2] * 4, draws=3)
    assert bench.run() == [[("a", 16), ("b", 4)], [("a", 31), ("b", 1)], [("a", 21), ("b", 1)]]


def test_a_prompt_takes_one_shape_where_padding_is_skipped():
    """So that a first reply compiles no second one."""
    for backend, sizes in (("native", [140]), ("xla", [128, 12])):
        bench = with_replies(0, backend=backend)
        add_prompts(bench, count=1, length=140)
        assert [tokens_in(step, "prompt") for step in bench.run()] == sizes


def crowded(pages):
    """One tenant's long replies fill every row, and more of them wait."""
    bench = Bench(pages)
    for number in range(12):
        bench.add(number, [number + 1] * 4, draws=12, tenant="many")
    for _ in range(3):
        bench.step()
    return bench


def test_a_newcomer_takes_a_row_at_once_from_a_tenant_that_has_them_all():
    bench = crowded(pages=20)
    bench.add("one", [99] * 2, draws=1, tenant="one")
    assert bench.step() == [(0, 1), ("one", 2), (1, 1), (2, 1)]
    assert bench.step() == [(0, 1), (1, 1), (2, 1), (3, 1)]  # Which computes nothing again.


def test_tenants_come_to_equal_shares_and_then_leave_each_other_alone():
    bench = crowded(pages=20)
    for name in "abcd":
        bench.add(name, [ord(name)], draws=12, tenant="other")
    assert [{name for name, _ in bench.step()} for _ in range(6)][1:] == [{0, 1, "a", "b"}] * 5
    assert bench.scheduler.preemptions == 2


@pytest.mark.parametrize(("pages", "step"), [(2, [0, "one", 1]), (4, [0, 1, 2, 3])])
def test_a_newcomer_takes_pages_too_but_only_if_it_then_fits(pages, step):
    bench = crowded(pages=4)
    bench.add("one", [99] * (pages * PAGE - 8), draws=1, tenant="one")
    assert [name for name, _ in bench.step()] == step


def test_a_very_long_prompt_lets_another_tenant_s_short_one_in():
    bench = Bench(pages=40)
    bench.add("long", [1] * 400, tenant="long")
    bench.step()
    bench.add("short", [2] * 20, tenant="short")
    steps = [bench.step() for _ in range(3)]
    assert steps[0] == [("long", 16), ("short", 16)] and steps[2] == [("long", 32)]


def test_a_prefix_is_found_only_under_its_own_salt():
    bench = Bench(pages=20)
    (job := bench.add("a", [1] * 40)).sequence.salt = "a"
    bench.run()
    found = {x: bench.cache.find(Sequence([1] * 41, salt=x), 40, None) for x in ("a", "", None)}
    assert found == {"a": (job.sequence, 40, 32), "": (None, 0, 0), None: (None, 0, 0)}


def test_computed_prompts_that_wait_for_their_samples_hold_only_the_slots_meant_for_them():
    bench = Bench(pages=20)
    for token in range(7):
        bench.cache.allocate(parent := Sequence([token] * 2))
        bench.table.write(parent.slot, 0, 2)
        parent.num_computed = 2
        job = bench.add(token, [token] * 3, draws=1, source=parent, tenant=token)
        bench.scheduler.waiting.take(job)
        bench.scheduler.add([job], parent)
    assert len(bench.cache.by_slot) - len(bench.cache.cached) == 4
    assert [name for step in bench.run() for name, _ in step] == list(range(7))


@pytest.mark.parametrize("tight", [{"pages": 20, "max_seqs": 1}, {"pages": 1}], ids=str)
def test_a_tenant_with_one_row_lets_one_small_tenant_by_after_each_sequence(tight):
    bench = Bench(**tight)
    for number in range(6):
        bench.add(number, [number + 1], draws=2, tenant="many")
    bench.step()
    for name in "ab":
        bench.add(name, [ord(name)], draws=2, tenant=name)
    order = [name for name, _ in itertools.groupby(name for [(name, _)] in bench.run())]
    assert order == [0, "a", 1, "b", 2, 3, 4, 5]
