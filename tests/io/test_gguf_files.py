"""GGUF files that are split, damaged or beyond what the decoder computes."""

import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

from experiments.tools.write_gguf import convert, save
from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.io.gguf.file import GGUFFile
from tests.io.gguf_helpers import written
from tests.io.test_checkpoint import assert_refused
from tests.models.helpers import DATA, assert_same_model

ONES = np.ones(16, np.float32)
HUGE = 2**60


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def array(kind, count):
    return header(keys=1) + string("k") + struct.pack("<IIQ", 9, kind, count)


def tensor(name, *shape, kind=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)


def test_the_header_is_read_as_the_package_reads_it(tmp_path):
    path = written(tmp_path, "gemma4-edge", quant="Q8_0")
    ours, theirs = GGUFFile(path), gguf.GGUFReader(path)
    for key, value in ours.metadata.items():
        assert value == pytest.approx(theirs.fields[key].contents())
    places = {x.name: (x.data_offset, x.n_bytes) for x in theirs.tensors}
    assert {name: (x.start, x.nbytes) for name, x in ours.tensors.items()} == places


def test_an_upper_case_suffix(tmp_path):
    path = written(tmp_path, "qwen3").rename(tmp_path / "MODEL.GGUF")
    assert load_config(str(path)) == load_config(DATA / "qwen3")


def test_a_split_file_loads_from_any_part_and_names_a_missing_one(tmp_path):
    whole = load_model(written(tmp_path))
    written(tmp_path, split_max_tensors=12)
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    assert_same_model(load_model(first), whole)
    assert_same_model(load_model(third), whole)
    assert_refused(second.rename(tmp_path / "renamed.gguf"), "one of 3 parts")
    assert_refused(first, "model-00002-of-00003.gguf is missing")


@pytest.mark.parametrize("length", [0, 3, 10, 100, 2000, 100_000, -1])
def test_a_truncated_file(tmp_path, length):
    path = written(tmp_path)
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(path, "model.gguf is damaged or truncated")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "does not start as a GGUF file"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "little-endian"),
        (header(tensors=HUGE), f"claims {HUGE} tensors"),
        (header(keys=HUGE), f"claims {HUGE} metadata keys"),
        (header(keys=1) + struct.pack("<Q", HUGE), f"claims {HUGE} bytes"),
        (array(8, HUGE), f"claims {HUGE} values"),
        (array(12, 2**23), f"claims {2**26} bytes"),
        (array(9, 1), "array of arrays"),
        (array(99, 1), "99"),
        (header(1) + tensor("t", *[1] * 5), "claims 5 axes"),
        (header(1) + tensor("t", HUGE, HUGE), "tensor t ends at byte"),
        (header(1) + tensor("t", HUGE, 0), "has the shape"),
        (header(1) + tensor("t", 33, kind=8), "block size"),
        (header(1) + tensor("t", 32, kind=999), "type 999"),
        (header(2) + tensor("t", 8) + tensor("u", 8), "overlaps"),
        (header(), "general.architecture is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_before_any_large_allocation(tmp_path, contents, cause):
    (tmp_path / "x.gguf").write_bytes(contents + bytes(256))
    tracemalloc.start()
    try:
        assert_refused(tmp_path / "x.gguf", cause)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "cause"),
    [
        ("llama", {"general.architecture": "mamba"}, {}, "llama.*not 'mamba'"),
        ("llama", {"llama.block_count": 10**9}, {}, "llama.block_count must .*not 1000000000"),
        ("llama", {"llama.block_count": 2}, {}, "has a tensor blk.2."),
        ("llama", {"llama.feed_forward_length": 2**20}, {}, "has shape"),
        ("llama", {"llama.attention.causal": False}, {}, "bidirectional"),
        ("llama", {"llama.rope.dimension_count": 16}, {}, "rope.dimension_count is 16"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, {}, "scaling.type .*not 'longrope'"),
        ("llama", {"llama.rope.scaling.gain": 2.0}, {}, "scaling.gain is an unknown"),
        ("llama", {"llama.rope.scaling.factor": 2.0}, {}, "no other scaling"),
        ("llama", {"split.count": 10**9}, {}, "split.count"),
        ("llama", {"split.count": "2"}, {}, "split.count must be an integer"),
        ("llama", {}, {"rope_freqs.weight": 0 * ONES}, "divisors"),
        ("llama", {}, {"blk.0.ffn_gate_inp.weight": ONES}, "has a tensor blk.0.ffn_gate_inp"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "no tensor blk.1.ffn_up.weight"),
        ("llama", {}, {"token_embd.weight": None}, "no tensor token_embd.weight"),
        ("qwen2", {}, {"blk.0.attn_q.bias": None}, "no tensor blk.0.attn_q.bias"),
        ("gemma4-moe", {}, {"rope_freqs.weight": None}, "proportional"),
        ("gemma4-moe", {"gemma4.attention.head_count_kv": [2, 1]}, {}, "a list of 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_is_refused_by_name(tmp_path, name, metadata, tensors, cause):
    assert_refused(written(tmp_path, name, metadata, tensors), cause)


def test_a_type_that_cannot_be_dequantised(tmp_path):
    keys, tensors = convert(DATA / "qwen3")
    save(tmp_path / "x.gguf", keys, [(k, np.ones(x.shape, np.uint8)) for k, x in tensors], "I8")
    assert_refused(tmp_path / "x.gguf", "stored as I8")


def test_a_missing_file(tmp_path):
    assert_refused(tmp_path / "absent.gguf", "there is no file")


def test_without_the_package_the_error_says_to_install_it(tmp_path, monkeypatch):
    path = written(tmp_path)
    for name in [x for x in sys.modules if x.startswith("jaxpaged.io.gguf.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CheckpointError, match="pip install gguf"):
        load_model(path)
