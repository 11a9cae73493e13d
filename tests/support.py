"""What many tests share. Compiling takes seconds, so they keep to a few shapes."""

import functools
import gc
import json
from pathlib import Path

import jax
import numpy as np

import jaxpaged as jp
from jaxpaged.engine.runner import programs
from tests.kernels.backends import BACKEND
from tests.text.test_text import SPECIAL, definition

DATA = Path(__file__).parent / "data"
GEMMA4_CONFIGS = {
    "12b": DATA.parents[1] / "experiments/gemma4-12b.config.json",
    "31b": DATA / "gemma4-31b.config.json",
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TOKENS = 4, 64
LETTERS = [chr(0x100 + index) for index in range(254)]  # Token i + 2 is letter i.


@functools.cache
def tiny(name="gemma4-dense", dtype="float32", **overrides):
    return jp.load_model(DATA / name, dtype=dtype, overrides=overrides)


@functools.cache
def noisy(name="gemma4-dense", scale=0.02):
    """A tiny model with noise in its weights, which as its draft is right about half the time."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: x * random.normal(1, scale, x.shape).astype(x.dtype), tiny(name))


@functools.cache
def golden(name="gemma4-dense"):
    return dict(np.load(DATA / name / "golden.npz"))


def with_letters(folder, tokenizer=None, model="gemma4-dense"):
    """A tiny model with a tokenizer, by default of one letter a token, and a chat template."""
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((DATA / model / name).read_bytes())
    tokenizer = tokenizer or definition(LETTERS, decoder={"type": "Fuse"})
    (folder / "tokenizer.json").write_text(tokenizer)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}" + LETTERS[9]
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL | {"chat_template": template}))
    return folder


def cases(name):
    return json.loads((DATA / f"{name}.json").read_text())["cases"]


def ids(seed, count):
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def padded_batch(appends, tokens=TOKENS, rows=ROWS):
    """``Batch.pack`` at a fixed shape. ``appends`` is a dict, or a list of (slot, ids)."""
    pairs = list(appends.items()) if isinstance(appends, dict) else appends
    fields = [[s for s, _ in pairs], [t for _, x in pairs for t in x], [len(x) for _, x in pairs]]
    sizes = zip(fields, (rows, tokens, rows), strict=True)
    return jp.Batch(*(np.pad(np.array(x, np.int32), (0, size - len(x))) for x, size in sizes))


class Driver:
    """Steps a cache, and checks its invariants after each step."""

    def __init__(self, model, kv, tokens=TOKENS):
        self.model, self.kv, self.tokens = model, kv, tokens

    def step(self, appends):
        """Returns each row's logits for all of its tokens, and the statuses."""
        batch = padded_batch(appends, self.tokens)
        logits, self.kv, status = jp.step(self.model, self.kv, batch, all_logits=True)
        if isinstance(self.kv, jp.PagedKV):
            self.kv.check()
        rows = np.split(np.asarray(logits), np.cumsum(batch.counts))
        return rows[: len(appends)], status.tolist()[: len(appends)]

    def feed(self, slot, tokens, chunk=None):
        parts, chunk = [], chunk or self.tokens
        for start in range(0, len(tokens), chunk):
            [logits], status = self.step({slot: tokens[start : start + chunk]})
            assert status == [jp.Status.OK]
            parts.append(logits)
        return np.concatenate(parts)

    def pages(self, slot):
        return {group: int(counts[slot]) for group, counts in self.kv.pages.items()}

    @property
    def free(self):
        return {group: int(count) for group, count in self.kv.free_pages.items()}


def paged(model=None, **options):
    """By default gemma4-dense, whose window is 24, releasing each page at the earliest step."""
    model = model or tiny()
    defaults = {
        "num_pages": {"sliding": 12, "global": 24},
        "max_seqs": 6,
        "max_len": 256,
        "chunk_size": TOKENS,
        "retention": jp.KeepWindow(rewind=0),
        "dtype": options.get("dtype") or options.get("kv_dtype") or model.dtype,
        "backend": BACKEND,
    }
    return Driver(model, jp.PagedKV.create(model.kv_spec, **defaults | options))


def fresh(tokens, model=None):
    """The logits at every position, from the dense oracle with nothing else in it."""
    model = model or tiny()
    kv = jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=384, dtype="float32")
    return Driver(model, kv).feed(0, list(tokens))


def assert_logits(got, want, atol=1e-3):
    np.testing.assert_allclose(got, want, rtol=0, atol=atol)
    np.testing.assert_array_equal(np.argmax(got, -1), np.argmax(want, -1))


def assert_rounded_logits(got, want):
    """For the native backend on quantised matrices: within one integer product's relative error."""
    assert np.linalg.norm(got - want) < 5e-4 * np.linalg.norm(want)
    np.testing.assert_array_equal(np.argmax(got, -1), np.argmax(want, -1))


def assert_same_tree(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


def assert_follows_oracle(prompt, output, model=None, greedy=False, atol=1e-3):
    """A completion's logprobs are those of a fresh dense run over the same tokens."""
    logits = fresh([*prompt, *output.token_ids], model)[len(prompt) - 1 : -1]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), output.token_ids]
    np.testing.assert_allclose(output.logprobs, logprobs, rtol=0, atol=atol)
    if greedy:
        assert output.token_ids == logits.argmax(axis=1).tolist()


def engine(model=None, **options):
    """An ``LLM`` with two step shapes and pools that a few requests fill."""
    defaults = {
        "num_pages": {"sliding": 12, "global": 24},
        "max_seqs": 4,
        "max_contexts": 16,
        "chunk_size": 32,
        "dtype": "float32",
        "backend": BACKEND,
    }
    return jp.LLM(model or tiny(), **defaults | options)


def greedy(max_tokens, **options):
    return jp.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def assert_no_page_lost(llm):
    def free_pages():
        llm.clear_cache()
        return llm.stats().free_pages

    total = llm.stats().total_pages
    if free_pages() != total:
        gc.collect()  # Tracebacks hold on to contexts. It is slow, so only if need be.
    assert free_pages() == total
    runner_of(llm).cache.kv.check()


def runner_of(llm):
    return llm._engine._runner


class Spy:
    """Stands in for one of the engine's programs, and acts just after each launch.

    At that moment the donated pools are gone, and not yet replaced.
    """

    def __init__(self, name, act):
        self.program, self.act, self.calls = getattr(programs, name), act, 0
        self.lower = self.program.lower

    def __call__(self, *arguments):
        result = self.program(*arguments)
        self.calls += 1
        self.act(self.calls, *arguments)
        return result


def spy_on(monkeypatch, name, act=lambda *_: None):
    monkeypatch.setattr(programs, name, spy := Spy(name, act))
    return spy


def after_calls(monkeypatch, name, count, act):
    spy_on(monkeypatch, name, lambda calls, *_: calls == count and act())
