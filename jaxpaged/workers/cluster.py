"""Starts or joins a Ray cluster, and says what each worker takes of it."""

import contextlib
import logging
import os
import socket
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from jaxpaged.errors import needs_extra

LOCAL = "local"

_CONNECT_SECONDS = 5
# Ray reads these as it is imported. By default it tries for ten minutes to reach a cluster.
_QUICK_REFUSAL = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_gcs_rpc_server_connect_timeout_s": "5"}
# Whoever reaches a Ray runs code on it. So ours listens on loopback alone, and asks for a token.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}


class Layout(NamedTuple):
    """The number of workers, and the options of Ray that give each its part of the cluster."""

    workers: int
    options: dict[str, Any]


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster at that address, or for ``LOCAL`` starts one that ends with the block.

    Within it, ``sys.stdout`` is stderr, since Ray prints its notices there at any moment.
    """
    is_local = address == LOCAL
    if address not in (LOCAL, "auto"):
        _check_reachable(address)
    for name, value in (_PRIVATE if is_local else _QUICK_REFUSAL).items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with needs_extra("ray"):
        import ray

    # Even with no dashboard and no usage reports, the API server of a new Ray asks the clouds'
    # metadata services where it runs. No option stops that, and nothing here needs the server.
    no_api_server = mock.patch("ray._private.node.Node.start_api_server")
    options: dict[str, Any] = {"include_dashboard": False} if is_local else {}
    with contextlib.redirect_stdout(sys.stderr):
        try:
            with no_api_server:
                ray.init(address, logging_level=logging.ERROR, **options)
        except Exception as error:  # Ray raises its own errors, gRPC's and the system's.
            raise _unreachable(address, error) from None
        try:
            yield
        finally:
            ray.shutdown()


def layout(nodes: list[dict[str, float]], workers: int | None, devices: int) -> Layout:
    """Gives each worker ``devices`` GPUs or, where no node has any, an equal part of the cores.

    ``nodes`` has each node's resources. By default the workers take every GPU, or a node each.
    """
    if any(node.get("GPU") for node in nodes):
        most = sum(int(node.get("GPU", 0)) // devices for node in nodes)
        if (count := workers or most or 1) > most:
            raise ValueError(
                f"the Ray cluster has GPUs for {most:,} workers with {devices} each, and not for "
                f"{count:,}: lower --workers or --devices"
            )
        return Layout(count, {"num_gpus": devices, "num_cpus": 0})
    if not (cores := [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]):
        raise ValueError("the Ray cluster has no node with a GPU or a core: add one")
    if (count := workers or len(cores)) > sum(cores):
        raise ValueError(
            f"the Ray cluster has {sum(cores):,} cores, too few for {count:,} workers: "
            "lower --workers"
        )
    each = next(n for n in range(max(cores), 0, -1) if sum(x // n for x in cores) >= count)
    # Or each would start a thread for every core of its node.
    threads = {"env_vars": {"PJRT_NPROC": str(each)}}
    return Layout(
        count, {"num_cpus": each, "runtime_env": threads, "scheduling_strategy": "SPREAD"}
    )


def _check_reachable(address: str) -> None:
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError(f"give {LOCAL}, auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise _unreachable(address, error) from None


def _unreachable(address: str, cause: Exception) -> ConnectionError:
    if address == LOCAL:
        return ConnectionError(f"cannot start Ray: {cause}")
    return ConnectionError(f"cannot reach the Ray cluster at {address}: {cause}")
