"""Containers and accelerators that are only made up."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import jaxpaged as jp
from jaxpaged.api import doctor
from jaxpaged.cache import backend
from jaxpaged.cache.pools import resolve_format
from jaxpaged.cli import main
from jaxpaged.device import cgroups, machine
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.memory import free_memory
from tests.kernels.backends import ON_GPU
from tests.support import DATA, tiny

MIB = 2**20
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Writes what Linux shows a process in ``group``, when the tree is mounted from ``root``."""

    def write(version, files, group="/pod/box", root="/"):
        top = str(tmp_path / "the tree").replace(" ", r"\040")
        if version == 2:
            groups, mounts = f"0::{group}", [f"{top} rw shared:4 - cgroup2 cgroup2 rw"]
        else:
            groups = f"5:cpuset:/\n4:memory:{group}\n3:cpu,cpuacct:{group}\n0::/"
            mounts = [f"{top}/memory rw - cgroup cgroup rw,memory"]
            mounts += [f"{top}/cpu rw - cgroup cgroup rw,cpu,cpuacct"]
        (tmp_path / "cgroup").write_text(groups + "\n")
        lines = ["1 0 8:1 / / rw - ext4 /dev/sda rw", *(f"2 1 0:9 {root} {x}" for x in mounts)]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        for name, value in files.items():
            (path := tmp_path / "the tree" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        monkeypatch.setattr(cgroups, "PROCESS", tmp_path)

    return write


def v2(folder, limit, used, stat="anon 5"):
    return {
        f"{folder}/memory.{x}": y for x, y in [("max", limit), ("current", used), ("stat", stat)]
    }


def v1(folder, limit, used, stat="rss 5"):
    files = [("limit_in_bytes", limit), ("usage_in_bytes", used), ("stat", stat)]
    return {f"memory/{folder}/memory.{x}": y for x, y in files}


CACHED = "file 900\nshmem 600\ninactive_file 100\nactive_file 200"
CACHED_V1 = "inactive_file 1\nactive_file 2\ntotal_inactive_file 100\ntotal_active_file 200"


@pytest.mark.parametrize(
    ("version", "files", "place", "want"),
    [
        (2, v2("pod/box", 1000, 300), {}, (700, 1000)),
        (2, v2("pod/box", "max", 300), {}, None),
        (2, v2("pod/box", 1000, 950, CACHED), {}, (350, 1000)),
        (2, v2("pod/box", 1000, 300) | {"pod/box/memory.high": 200}, {}, (0, 200)),
        (2, v2("pod/box", "max", 300) | v2("pod", 1000, 400), {}, (600, 1000)),
        (2, v2("pod/box", 1000, 300) | v2("pod", 2000, 1900), {}, (100, 2000)),
        (2, v2("pod/box", 1000, 300) | v2("pod/other", 10, 0), {}, (700, 1000)),
        (2, v2(".", 1000, 300), {"group": "/"}, (700, 1000)),
        (1, v1("pod/box", 1000, 950, CACHED_V1), {}, (350, 1000)),
        (1, v1("pod/box", V1_NO_LIMIT, 300), {}, None),
        (1, v1("pod/box", V1_NO_LIMIT, 300) | v1("pod", 1000, 400), {}, (600, 1000)),
        (1, v1("box", 1000, 300), {"root": "/pod"}, (700, 1000)),
        (1, v1(".", 1000, 300), {"root": "/another/name"}, (700, 1000)),
        (1, v1(".", V1_NO_LIMIT, 3, "hierarchical_memory_limit 10"), {"root": "/pod/box"}, (7, 10)),
    ],
)
def test_the_tightest_memory_limit_counts(contain, version, files, place, want):
    contain(version, files, **place)
    assert cgroups.memory() == want


def quota_v1(quota):
    return {"cpu/pod/box/cpu.cfs_quota_us": quota, "cpu/pod/box/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("version", "files", "environment", "want"),
    [
        (2, {"pod/box/cpu.max": "150000 100000"}, {}, "2"),
        (2, {"pod/box/cpu.max": "10000 100000"}, {}, "1"),
        (2, {"pod/box/cpu.max": "max 100000"}, {}, None),
        (2, {"pod/box/cpu.max": "600000 100000", "pod/cpu.max": "300000 100000"}, {}, "3"),
        (2, {"pod/box/cpu.max": "1600000 100000"}, {}, None),  # More than it may run on.
        (1, quota_v1(200_000), {}, "4"),
        (1, quota_v1(-1), {}, None),
        (1, quota_v1(200_000), {"PJRT_NPROC": "7"}, "7"),
        (1, quota_v1(200_000), {"NPROC": "7"}, None),
    ],
)
def test_threads_follow_the_quota(contain, monkeypatch, version, files, environment, want):
    contain(version, files)
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    cgroups.limit_threads()
    assert os.environ.get("PJRT_NPROC") == want


def test_a_system_with_no_control_groups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path / "absent")
    assert (cgroups.memory(), cgroups.cores()) == (None, None)


COUNT_THREADS = """
import os, pathlib, sys

read = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda x: read(pathlib.Path(str(x).replace("/proc/self", sys.argv[1])))
os.sched_getaffinity = lambda _: range(64)
import jaxpaged, jax

jax.devices()
print(sum("XLAEigen" in x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_xla_starts_that_many_threads(contain, tmp_path):
    contain(2, {"pod/cpu.max": "450000 100000"})
    environment = {x: y for x, y in os.environ.items() if x not in cgroups.THREAD_VARIABLES}
    command = [sys.executable, "-c", COUNT_THREADS, str(tmp_path)]
    assert subprocess.check_output(command, env=environment | {"JAX_PLATFORMS": "cpu"}) == b"5\n"


@pytest.mark.skipif(ON_GPU, reason="a GPU has memory of its own")
def test_pools_models_and_reports_keep_within_a_container(contain, capsys, monkeypatch):
    contain(2, v2("pod", 64 * MIB, 24 * MIB) | {"pod/cpu.max": "50000 100000"})
    assert free_memory(None) == 40 * MIB
    monkeypatch.setattr(doctor, "why_not", lambda *_: None)
    monkeypatch.setenv("PJRT_NPROC", "1")
    assert (main(["plan", str(DATA / "gemma4-dense")]), main(["doctor"])) == (0, 0)
    plan, report = capsys.readouterr().out.split("Python")
    assert "40.0 MiB for JAX (this container or job is limited to 64.0 MiB)" in plan
    pools = [x.split()[2:4] for x in plan.splitlines() if x[:14].strip().endswith("pages")]
    assert 5 < sum(float(n) / {"MiB": 1, "KiB": 1024}[unit] for n, unit in pools) <= 10
    assert "40.0 MiB free" in report
    assert "limited to 0.5; threads: 1" in report
    contain(2, v2("pod", 64 * MIB, 64 * MIB))
    with pytest.raises(ValueError, match=r"only 0 bytes is free.*limited to 64\.0 MiB"):
        jp.load_model(DATA / "llama")


@pytest.mark.parametrize(
    ("platform", "version", "kind", "capability", "dtype", "chosen"),
    [
        ("gpu", "PJRT C API\ncuda 13000", "NVIDIA A100", "8.0", "bfloat16", "pallas"),
        ("gpu", "PJRT C API\ncuda 13000", "Tesla T4", "7.5", "float32", "xla"),
        ("gpu", "PJRT C API\ncuda 12090", "Tesla V100", "7.0", "float32", "xla"),
        ("gpu", "PJRT C API\nrocm 70000", "AMD Instinct MI300X", "gfx942", "bfloat16", "xla"),
        ("gpu", "PJRT C API\nrocm 70000", "AMD Radeon RX 6800", "gfx1030", "float32", "xla"),
        ("tpu", "PJRT C API\nTFRT TPU v5 lite", "TPU v5 lite", None, "bfloat16", "xla"),
        ("METAL", "PJRT C API", "Metal", None, "bfloat16", "xla"),
    ],
)
def test_each_accelerator_gets_defaults_and_advice_that_hold_for_it(
    monkeypatch, capsys, recwarn, platform, version, kind, capability, dtype, chosen
):
    spec, client = tiny().kv_spec, SimpleNamespace(platform_version=version)
    device = SimpleNamespace(platform=platform, client=client, device_kind=kind, core_count=40)
    device.compute_capability = capability
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda: [device])
    proved = []
    monkeypatch.setattr(backend, "prove_kernels", lambda name, *_: proved.append(name))
    assert (resolve_dtype(None), machine.current().backend) == (dtype, chosen)
    assert backend.choose_backend("auto", spec, 16, resolve_format(resolve_dtype(None))) == chosen
    assert (main(["doctor"]), set(proved)) == (0, {"xla", chosen})
    said = [capsys.readouterr().out.splitlines()[-1], *(str(x.message) for x in recwarn)]
    if chosen == "xla":
        with pytest.raises(ValueError, match="use backend='xla'") as error:
            backend.choose_backend("pallas", spec, 16, resolve_format(resolve_dtype(None)))
        assert all(kind in x and "install" not in x for x in [*said, str(error.value)])


@pytest.mark.skipif(ON_GPU, reason="it is what a CPU is told")
@pytest.mark.parametrize(
    ("system", "platforms", "advice"),
    [("Darwin", None, "On a Mac"), ("Linux", "cpu", "JAX_PLATFORMS"), ("Linux", None, "ROCm")],
)
def test_doctor_says_why_it_is_the_cpu(monkeypatch, capsys, system, platforms, advice):
    jax.devices()  # It has chosen its platform before the setting changes.
    monkeypatch.setattr(doctor, "why_not", lambda *_: None)
    monkeypatch.setattr(doctor.platform, "system", lambda: system)
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platforms)
    try:
        assert main(["doctor"]) == 0
    finally:
        jax.config.update("jax_platforms", before)
    out = capsys.readouterr().out
    assert advice in out
    assert ("cuda" in out) == (advice == "ROCm")
