"""The Prometheus metrics that ``/metrics`` reports."""

import functools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxpaged import LLM

_SECONDS = [x * 10.0**power for power in range(-3, 3) for x in (1, 2, 5)]


class Metrics(Collector):
    """The engine's state, and the counts of one key's requests."""

    def __init__(self, llm: LLM, under_way: Callable[[], int]) -> None:
        self._llm, self._under_way = llm, under_way
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        counter = functools.partial(Counter, namespace="jaxpaged", registry=registry)
        seconds = functools.partial(
            Histogram, namespace="jaxpaged", unit="seconds", buckets=_SECONDS, registry=registry
        )
        self.requests = counter("requests", "Completion requests that have ended.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.prefix_hits = counter("prefix_hit_tokens", "Tokens of prompts that were cached.")
        self.generated = counter("generated_tokens", "Tokens of replies.")
        self.first_token = seconds("time_to_first_token", "From arrival to a prompt's first token.")
        self.between_tokens = seconds("time_between_tokens", "Between a prompt's later tokens.")

    def render(self) -> bytes:
        """Returns the metrics as text, once the engine's current step has ended."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for name, about, value in (
            ("requests_under_way", "What --max-queue bounds.", self._under_way()),
            ("sequences_running", "Sequences in the batch.", stats.running),
            ("sequences_waiting", "Sequences that wait for a place in it.", stats.waiting),
        ):
            yield GaugeMetricFamily(f"jaxpaged_{name}", about, value)
        for name, about, by_group in (
            ("free_pages", "Pages that no sequence or cached prefix holds.", stats.free_pages),
            ("pool_pages", "All pages.", stats.total_pages),
        ):
            pages = GaugeMetricFamily(f"jaxpaged_{name}", about, labels=["group"])
            for group, count in by_group.items():
                pages.add_metric([group], count)
            yield pages
        yield CounterMetricFamily("jaxpaged_preemptions", "Sequences preempted.", stats.preemptions)
        yield CounterMetricFamily("jaxpaged_compiles", "Programs compiled.", stats.compiles)
