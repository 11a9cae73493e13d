"""What each worker takes of a cluster."""

import pytest

from jaxpaged.workers.cluster import layout

CARDS = [{"CPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 3}]
CORES = [{}, {"CPU": 8}, {"CPU": 4}]


@pytest.mark.parametrize(("asked", "devices", "workers"), [(None, 1, 7), (None, 2, 3), (2, 1, 2)])
def test_each_worker_has_gpus_of_one_node(asked, devices, workers):
    assert layout(CARDS, asked, devices) == (workers, {"num_gpus": devices, "num_cpus": 0})


@pytest.mark.parametrize(("asked", "workers", "each"), [(None, 2, 4), (1, 1, 8), (5, 5, 2)])
def test_with_no_gpu_the_workers_share_the_cores(asked, workers, each):
    count, options = layout(CORES, asked, 1)
    assert (count, options["num_cpus"]) == (workers, each)
    assert options["runtime_env"]["env_vars"] == {"PJRT_NPROC": str(each)}


@pytest.mark.parametrize(
    ("nodes", "asked", "devices", "message"),
    [
        (CARDS, 8, 1, "GPUs for 7 workers"),
        (CARDS, None, 8, "GPUs for 0 workers with 8 each"),
        (CORES, 13, 1, "12 cores, too few for 13"),
        ([{}], None, 1, "no node with a GPU or a core"),
    ],
)
def test_workers_that_would_wait_for_ever_are_refused(nodes, asked, devices, message):
    with pytest.raises(ValueError, match=message):
        layout(nodes, asked, devices)
