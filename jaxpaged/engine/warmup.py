"""Runs every program at every shape, on idle rows, so that nothing compiles later."""

from collections.abc import Callable, Iterator

from jax.stages import Lowered

from jaxpaged.engine.compression_schedule import LAST_QUERIES, CompressionSchedule
from jaxpaged.engine.editor import Editor
from jaxpaged.engine.runner.device_cache import FLUSH_SIZES
from jaxpaged.engine.runner.runner import Runner
from jaxpaged.engine.scorer import Scorer
from jaxpaged.engine.sequence import Sequence
from jaxpaged.sampling.sampler import Sampler


def warmup(
    runner: Runner,
    sampler: Sampler,
    scorer: Scorer,
    editor: Editor,
    schedule: CompressionSchedule,
    free_slot: Callable[[], int],
    speculates: bool,
) -> Iterator[Lowered | None]:
    """Yields wherever other work may run, and gives a large program just before it is compiled."""
    shapes, cache = runner.shapes, runner.cache
    noted = [
        x
        for x in (
            schedule.reads,
            schedule.periodic_reads,
            schedule.keeps_queries_past and LAST_QUERIES,
        )
        if x
    ]

    steps = [runner.decode_inputs([], [], size, sharing=False) for size in shapes.decode]
    steps += [runner.decode_inputs([], [], size, sharing=True) for size in shapes.sharing]
    steps += [runner.mixed_inputs([], [], [], size) for size in shapes.tokens]
    for inputs in steps:
        yield runner.lower_if_new(inputs)
        outputs = runner.run(inputs)
        hidden = runner.hidden_at(outputs, 0)
        for reads in dict.fromkeys(noted) if outputs.records else ():
            if reads.needs_hidden and not inputs.kind.observes_hidden:
                continue
            for count in (1, 2):  # A lone query has a program of its own.
                scorer.observe(Sequence([], slot=free_slot()), reads, outputs.records, 0, count)
        if outputs.logits is not None:
            sampler.warmup(outputs.logits)
            runner.run(inputs.with_tokens(sampler.draw(outputs.logits, []).tokens))
        for size in shapes.head:
            yield None
            list(runner.logits_at(outputs, [0] * size))
    for size in shapes.head:
        yield None
        [(_, logits)] = runner.logits_after([hidden] * size)
        sampler.warmup(logits)
        for due in [x for x in shapes.head if x <= size and speculates]:
            list(runner.rows_at(logits, [0] * due))

    yield from editor.warmup(free_slot)

    yield None
    runner.copy_shared_tails([], always=True)
    runner.confirm([], always=True)
    cache.flush()
    for size in FLUSH_SIZES:
        cache.flush(size)
    slot = free_slot()
    cache.fresh_rows(0)
    rows, pages = cache.export(slot)
    for origins in (pages.origins, None):
        cache.load(slot, 0, rows, pages._replace(origins=origins, biases=None))
    cache.unshared_pages(slot)
    if states := cache.read_states(slot):
        cache.load_earlier(slot, slot, 0, states)
    for layer in range(len(runner.spec.layers)):
        if layer not in states:
            cache.read(slot, layer)
