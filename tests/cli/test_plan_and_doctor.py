import json
import re
import shutil

import jax
import pytest

import jaxpaged as jp
from jaxpaged.cache import backend
from jaxpaged.cli import main
from jaxpaged.device.memory import format_bytes
from pallas_kernels.checks import selfcheck
from tests.engine.test_sizing import on_card, sizes_of
from tests.io.gguf_helpers import written
from tests.kernels.backends import ON_GPU
from tests.models.helpers import copy_of, in_16_bits
from tests.support import DATA, GEMMA4_CONFIGS


def plan(capsys, model, *flags):
    assert main(["plan", str(model), *flags]) == 0
    return {line[:14].strip(): line[14:].split() for line in capsys.readouterr().out.splitlines()}


def test_plan_needs_only_the_config(tmp_path, capsys):
    shutil.copy(GEMMA4_CONFIGS["12b"], tmp_path / "config.json")
    flags = ["--max-len", "32768", "--max-seqs", "8", "--dtype", "bfloat16", "--chunk-size", "512"]
    rows = plan(capsys, tmp_path, *flags)
    assert rows["weights"][4].startswith("11,90")  # The published 11.91 B.
    # 40 layers of 8 heads of 256 are 5 MiB a page, and 8 windows and a chunk are 552 pages.
    assert rows["sliding pool"][:5] == ["2.7", "GiB", "80.0", "GiB", "552"]
    assert rows["global pool"][:5] == ["4.0", "GiB", "4.0", "GiB", "16,384"]
    assert rows["total"] == ["28.9", "GiB", "106.2", "GiB"]
    # On 4 devices the 8 sliding KV heads are split, and the one global head is on each.
    rows = plan(capsys, tmp_path, *flags, "--devices", "4")
    assert [rows[name][0] for name in ("weights", "sliding pool", "global pool")] == [
        "5.5",
        "690.0",
        "4.0",
    ]


def chosen(rows):
    names = "sliding pages", "global pages"
    return [int(x.replace(",", "")) for x in (*(rows[n][2] for n in names), rows["longest"][0])]


@pytest.mark.parametrize(("name", "share"), [("12b", 0.75), ("31b", 0.75), ("31b", 0.95)])
def test_plan_shows_the_default_pools_of_a_card(name, share, tmp_path, capsys):
    shutil.copy(GEMMA4_CONFIGS[name], tmp_path / "config.json")
    rows = plan(capsys, tmp_path, "--gpu-memory", "80GiB", "--memory-share", str(share))
    with on_card(name, share):
        sizes = sizes_of(name)
    assert chosen(rows) == [*sizes.num_pages.values(), sizes.longest]


def test_plan_shows_the_pools_that_an_llm_takes_here(capsys):
    rows = plan(capsys, DATA / "gemma4-dense", "--kv-memory", "9MiB", "--max-seqs", "2")
    pages = jp.LLM(DATA / "gemma4-dense", kv_memory="9MiB", max_seqs=2).stats().total_pages
    assert chosen(rows)[:2] == [pages["sliding"], pages["global"]]


@pytest.mark.parametrize("kv_dtype", ["int8/int4", '{"keys": "int8", "values": "int4"}'])
def test_plan_counts_the_codes_and_scales_of_few_bit_pools(capsys, kv_dtype):
    flags = "--kv-dtype", kv_dtype, "--max-len", "4096", "--max-seqs", "8"
    row = plan(capsys, DATA / "llama", *flags)["global pool"]
    tokens, vectors, pair = 8 * 4096, 3 * 2, 32 + 4 + 16 + 4
    assert row[:2] == [f"{tokens * vectors * pair / 2**20:.1f}", "MiB"]
    assert "int8/int4," in row


def test_plan_says_what_would_help(tmp_path, capsys):
    shutil.copy(GEMMA4_CONFIGS["31b"], tmp_path / "config.json")
    for flags, advice in [
        ("--gpu-memory 64GiB", "weights do not fit.*more devices.*'int8' takes.*MEM_FRACTION=0.95"),
        ("--gpu-memory 80GiB --max-len 32768", "For 32,768 tokens.*MEM_FRACTION=0.95"),
        ("--gpu-memory 80GiB --kv-memory 9GiB", "short by.*lower kv_memory"),
        ("--gpu-memory 80GiB --kv-memory 1KiB", "refused.*raise kv_memory"),
    ]:
        assert main(["plan", str(tmp_path), *flags.split()]) == 0
        assert re.search(advice, capsys.readouterr().out)
    for flags, cause in [
        ("--gpu-memory lots", "gpu_memory is 'lots'"),
        ("--gpu-memory 80GiB --memory-share 95", "memory_share must be from 0 to 1"),
        ("--memory-share 0.9", "gpu_memory: give that too"),
    ]:
        assert main(["plan", str(tmp_path), *flags.split()]) == 1
        assert cause in capsys.readouterr().err


def in_bfloat16(folder):
    config = in_16_bits("llama", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    return folder


def in_blocks(folder):
    return written(folder, quant="Q5_1")


def saved_in_blocks(folder):
    jp.save_model(jp.load_model(in_blocks(folder), weights="stored"), folder / "saved")
    return folder / "saved"


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (in_bfloat16, {}),
        (in_bfloat16, {"weights": "float"}),
        (in_bfloat16, {"weights": "int4"}),
        (in_blocks, {}),
        (in_blocks, {"adapter": DATA / "adapters/head"}),
        (saved_in_blocks, {}),
    ],
)
def test_plan_gives_the_bytes_of_each_form_and_reads_no_weights(
    make, options, tmp_path, capsys, monkeypatch
):
    path, options = make(tmp_path), {"dtype": "float32"} | options
    model = jp.load_model(path, **{"weights": "stored"} | options)
    for reader in ("saved.archive.Archive.arrays", "hf.source.SafetensorsSource.read"):
        monkeypatch.setattr(f"jaxpaged.io.{reader}", None)
    rows = plan(capsys, path, *(f"--{name}={value}" for name, value in options.items()))
    assert (
        rows["weights"][:2] == format_bytes(sum(x.nbytes for x in jax.tree.leaves(model))).split()
    )


def test_plan_refuses_what_an_llm_refuses(tmp_path, capsys):
    copy_of("llama", tmp_path, quantization_config={"quant_method": "fp8"})
    for arguments, cause in [
        ([tmp_path], "quantised as 'fp8'"),
        ([DATA / "llama", "--weights", "int3"], "weights must be one of"),
        ([DATA / "llama", "--revision", "main"], "is a local path"),
    ]:
        assert main(["plan", *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err


def test_layers_that_share_kv_take_no_pool(capsys):
    rows = plan(capsys, DATA / "gemma4-edge", "--max-len", "64")
    assert (rows["sliding pool"][-2], rows["global pool"][-2]) == ("3", "2")


@pytest.fixture
def unchecked():
    backend.prove_kernels.cache_clear()
    yield
    backend.prove_kernels.cache_clear()


@pytest.mark.slow
def test_doctor_checks_the_kernels(unchecked, capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert out.count(": ok\n") >= 2
    assert ("backend: pallas" if ON_GPU else "backend: native, with the") in out


def test_doctor_fails_with_the_reason(unchecked, capsys, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("prefill is off by 3")

    monkeypatch.setattr(selfcheck, "check_kernels", fail)
    assert main(["doctor"]) == 1
    assert "FAILED: RuntimeError: prefill is off by 3" in capsys.readouterr().out
