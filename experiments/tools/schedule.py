"""What a program that XLA compiled for a GPU launches, read from XLA's dump of its thunks."""

import re
from typing import NamedTuple

_THUNK = re.compile(r"^( *)(\d+): k(\w+) ", re.MULTILINE)
_CONTROL = {"While", "Conditional"}
_HOLDS_OTHERS = {"CommandBuffer", "Sequential", "AsyncStart", "DynamicSliceFusion", *_CONTROL}
_TO_HOST = re.compile(r'S\(5\)|custom_call_target="\w*callback"')  # Space 5 is the host's memory.


class Schedule(NamedTuple):
    """Things are named after their HLO instructions, and Mosaic kernels by their own names."""

    launches: list[str]  # Kernels and copies, in order. Each loop's body and branch counts once.
    graphs: int  # CUDA graphs, which XLA calls command buffers.
    outside: list[str]  # The launches, loops and branches that are in no graph.
    host_waits: list[str]  # Where the host stops until the device has caught up.


def read_schedule(thunks: str, metadata: str, hlo: str) -> Schedule:
    """From the dumped thunk sequence, the thunks' metadata, and the optimised HLO."""
    names = {
        int(number): name
        for name, number in re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    }
    instructions = dict(re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", hlo, re.MULTILINE))
    if not (found := _THUNK.findall(thunks)):
        raise RuntimeError("XLA's dump lists no thunk; its format may have changed")
    launches, outside, host_waits = [], [], []
    graphs, graph_depth = 0, None
    for indent, number, kind in found:
        if graph_depth is not None and len(indent) <= graph_depth:
            graph_depth = None
        if kind == "CommandBuffer" and graph_depth is None:
            graphs, graph_depth = graphs + 1, len(indent)
        name = names.get(int(number), kind)
        instruction = instructions.get(name, "")
        if kind == "CustomCall" and (kernel := re.search(r"/(\w+)/mpmd_map", instruction)):
            name = kernel[1]
        if kind not in _HOLDS_OTHERS:
            launches.append(name)
        if graph_depth is None and (kind in _CONTROL or kind not in _HOLDS_OTHERS):
            outside.append(name)
            if _stops_the_host(kind, instruction):
                host_waits.append(name)
    return Schedule(launches, graphs, outside, host_waits)


def _stops_the_host(kind: str, instruction: str) -> bool:
    if kind in _CONTROL:  # The host reads each predicate back, unless it knows the count.
        return "known_trip_count" not in instruction
    return kind.startswith(("Host", "Infeed", "Outfeed")) or bool(_TO_HOST.search(instruction))
