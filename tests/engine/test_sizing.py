"""The default pools, on this CPU and on cards that are only described."""

import dataclasses
import json
import re

import jax.numpy as jnp
import pytest

import jaxpaged as jp
from jaxpaged import validate
from jaxpaged.device import machine
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine import Sizes
from jaxpaged.engine.runner.shapes import Shapes
from jaxpaged.models.families import parse_config
from tests.support import DATA, GEMMA4_CONFIGS, tiny

GIB = 2**30
WEIGHT_BYTES = {"12b": 2 * 11_907_350_320, "31b": 2 * 30_697_345_340}
# From the published layers, KV heads and head dims: K and V of 16 tokens, in 2 bytes.
PAGE_BYTES = {
    "12b": {"sliding": 40 * 8 * 256 * 64, "global": 8 * 1 * 512 * 64},
    "31b": {"sliding": 50 * 16 * 256 * 64, "global": 10 * 4 * 512 * 64},
}
SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"


def sizes_of(name, **options):
    spec = parse_config(json.loads(GEMMA4_CONFIGS[name].read_text())).kv_spec
    return Sizes.requested(spec, jp.EngineConfig(**options)).with_pools(WEIGHT_BYTES[name])


def on_card(name, share):
    return machine.assume(machine.card(80 * GIB, share, in_use=WEIGHT_BYTES[name]))


def pool_bytes(name, sizes):
    return sum(PAGE_BYTES[name][group] * pages for group, pages in sizes.num_pages.items())


@pytest.mark.parametrize(
    ("name", "share", "length", "short"), [("12b", 0.75, 131_072, 256), ("31b", 0.95, 32_768, 64)]
)
def test_a_card_takes_one_long_sequence_and_batches_short_ones(name, share, length, short):
    with on_card(name, share):
        sizes = sizes_of(name)
    sizes.check_fits("the prompt", length)
    assert sizes.num_pages["global"] * 16 >= length
    assert sizes.num_pages["sliding"] * 16 > 1024 + 2048  # A window, and a whole chunk.
    assert sizes.max_seqs >= short
    assert min(sizes.num_pages.values()) * 16 >= short * 80
    assert pool_bytes(name, sizes) <= (80 * GIB * share - WEIGHT_BYTES[name]) / 2


def test_a_max_len_that_was_asked_for_may_take_more_but_never_a_steps_room():
    with on_card("31b", 0.95):
        assert sizes_of("31b").longest < 131_072 == sizes_of("31b", max_len=131_072).longest
        sizes = sizes_of("31b", max_len=262_144)
    assert 131_072 < sizes.longest < 262_144
    logits, mlp = 256 * 262_144 * 4, 2048 * 2 * 21_504 * 4
    tables = 2560 * 16_384 * 8 + 262_144 * (128 + 64) * 8
    assert 76 * GIB - WEIGHT_BYTES["31b"] - pool_bytes("31b", sizes) > 4 * logits + mlp + tables


def test_a_refusal_names_settings_that_then_work():
    with (
        on_card("31b", 0.75),
        pytest.raises(jp.OutOfPages, match=f"{SHARE_VARIABLE}=0.95") as error,
    ):
        sizes_of("31b").check_fits("the prompt", 100_000)
    length, memory = re.search(r"max_len=(\d+) with kv_memory='(\w+)'", str(error.value)).groups()
    with on_card("31b", 0.95):
        sizes = sizes_of(
            "31b", max_len=int(length), kv_memory=validate.byte_size("kv_memory", memory)
        )
    sizes.check_fits("the prompt", 100_000)


@pytest.mark.parametrize(
    ("attempt", "setting"),
    [
        (lambda: sizes_of("31b", kv_memory=1000), "raise kv_memory"),
        (lambda: sizes_of("31b", num_pages={"sliding": 9, "global": 99}), "lower max_len"),
        (lambda: sizes_of("31b", num_pages=99).check_fits("it", 2000), "raise kv_memory"),
        (
            lambda: jp.PagedKV.create(tiny().kv_spec, num_pages=2**16, max_seqs=1, max_len=9),
            "lower num_pages",
        ),
    ],
)
def test_a_refusal_for_memory_names_the_share_only_on_a_gpu(attempt, setting):
    for record in (machine.GPU, machine.CPU):
        with (
            machine.assume(dataclasses.replace(record, free_bytes=GIB)),
            pytest.raises((ValueError, jp.OutOfPages), match=setting) as error,
        ):
            attempt()
        assert (SHARE_VARIABLE in str(error.value)) == (record is machine.GPU)


def test_a_sequence_past_the_models_positions_is_told_of_overrides():
    with on_card("12b", 0.75), pytest.raises(ValueError, match="max_position_embeddings"):
        sizes_of("12b").check_fits("the prompt", 262_145)


def test_the_default_pools_are_never_smaller_than_the_first_releases():
    for case in json.loads((DATA / "first-release-pools.json").read_text()):
        record = machine.for_platform(case["platform"])
        with machine.assume(dataclasses.replace(record, free_bytes=case["free_gib"] * GIB)):
            sizes = sizes_of(case["model"], **case["options"])
        assert all(sizes.num_pages[group] >= n for group, n in case["num_pages"].items()), case
        assert sizes.longest >= case["longest"]
        assert sizes.max_seqs >= case["max_seqs"]
        if record is machine.CPU:
            assert pool_bytes(case["model"], sizes) * 2 <= case["free_gib"] * GIB / 4


def test_one_record_sets_the_dtype_the_chunk_and_the_shapes():
    with on_card("12b", 0.75):
        sizes = sizes_of("12b")
        assert (sizes.memory.pool_format.dtype, sizes.chunk_size) == (jnp.bfloat16, 2048)
        assert Shapes.choose(sizes, "pallas").tokens == [128, 512, 2048]
        assert Shapes.choose(sizes_of("12b", deterministic=True), "pallas") == Shapes(
            [256], [], [], [64], 256
        )
    with machine.assume(machine.CPU):
        sizes = sizes_of("12b", num_pages=999)
        assert (sizes.memory.pool_format.dtype, sizes.chunk_size, sizes.max_seqs) == (
            jnp.float32,
            512,
            64,
        )
        assert Shapes.choose(sizes, "xla").tokens == [32, 128, 512]
        assert Shapes.choose(sizes, "native").tokens == [16, 64, 128, 512]
        assert Shapes.choose(sizes_of("12b", num_pages=999, deterministic=True), "xla").rows == 32


@pytest.mark.parametrize("variable", [SHARE_VARIABLE, "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_gpus_memory_share_comes_from_the_environment(monkeypatch, variable):
    for name in (SHARE_VARIABLE, "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, ".9")
    with machine.assume(record := machine.for_platform.__wrapped__("gpu")):
        advice = memory_advice()
    assert record.memory_share == 0.9
    assert f"{SHARE_VARIABLE}=0.95" in advice
    assert (f"in place of {variable}" in advice) == (variable != SHARE_VARIABLE)
