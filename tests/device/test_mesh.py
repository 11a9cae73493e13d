import socket
import subprocess
import sys

import jax
import pytest

import jaxpaged as jp
from tests.support import DATA, assert_logits, engine, golden


def run(*commands):
    """Runs each command in a process of its own, all at once, and returns what they print."""
    program = [sys.executable, "-m", "tests.device.on_devices"]
    options = {"cwd": DATA.parents[1], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*program, *map(str, x)], **options) for x in commands]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(commands)
    return outputs


def run_on_two_hosts(case, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return run(*([case, address, host, folder] for host in range(2)))


def long(case):
    return pytest.param(case, marks=pytest.mark.long)


def assert_restores_on_one_device(folder):
    llm = engine()
    logits = llm.restore(folder).extend(golden()["tokens"][60:], all_logits=True)
    assert_logits(logits, golden()["logits"][60:])
    assert llm.stats().prefill_tokens == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-moe", "qwen3", *map(long, ["gemma4-dense", "qwen3-moe"])])
def test_two_and_four_devices_match_the_goldens(name):
    run(["step", name])


@pytest.mark.slow
def test_the_engine_on_a_mesh_and_contexts_between_meshes(tmp_path):
    run(["engine", tmp_path])
    assert_restores_on_one_device(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [long(2), 4])
def test_compression_transforms_and_quest_on_a_mesh(tmp_path, devices):
    run(["edits", devices, tmp_path])


@pytest.mark.long
def test_few_bit_pools_on_a_mesh(tmp_path):
    run(["few-bits", tmp_path])


@pytest.mark.long
def test_other_kinds_of_layer_on_a_mesh(tmp_path):
    run(["layers", tmp_path])


@pytest.mark.long
def test_pasts_on_a_mesh(tmp_path):
    run(["pasts", tmp_path])


@pytest.mark.long
def test_quantised_weights_and_a_lora_on_a_mesh():
    run(["blocks"])


@pytest.mark.long
def test_sizes_that_do_not_divide_are_replicated_and_train():
    run(["odd"])


@pytest.mark.slow
def test_the_sharded_pallas_step_lowers_for_a_gpu():
    run(["lowering"])


@pytest.mark.long
def test_a_draft_on_a_mesh_and_on_two_hosts(tmp_path):
    run(["guesses"])
    run_on_two_hosts("guessing-hosts", tmp_path)


@pytest.mark.slow
def test_two_hosts_match_the_goldens_and_take_the_same_decisions(tmp_path):
    outputs = run_on_two_hosts("hosts", tmp_path)
    first, second = (output[output.index("drawn") :].splitlines()[0] for output in outputs)
    assert first == second
    assert_restores_on_one_device(tmp_path)


@pytest.mark.parametrize(("size", "axis"), [(3, "model"), (2, "data")])
def test_a_mesh_that_cannot_work_is_refused_with_the_sizes_that_would(size, axis):
    with pytest.raises(ValueError, match=r"'model' axis that divides the 4 query heads.* 1, 2, 4"):
        jp.LLM(DATA / "gemma4-dense", mesh=jax.sharding.AbstractMesh((size,), (axis,)))
