"""K and V in 8 and 4 bits, beside llama.cpp's cache formats: the KL from float32, and speed."""

import argparse
import collections
import contextlib
import statistics
import tempfile
from pathlib import Path

import numpy as np

import jaxpaged as jp
from experiments.benchmarks.cpu import JOBS, LONG, Ours, race, random_prompts, start_peer
from experiments.benchmarks.peers import smollm2_gguf
from experiments.benchmarks.quantised import all_logits, kl_by_token, passages
from experiments.timing import ratio

PARTS = "kl", "speed"
# Each of our formats, and llama.cpp's like types for K and V.
LIKE = {
    "float16": ("F16", "F16"),
    "int8": ("Q8_0", "Q8_0"),
    "float8_e4m3fn": None,
    "int8/int4": ("Q8_0", "Q4_0"),
    "int4": ("Q4_0", "Q4_0"),
}
PASSAGES, LENGTH = 8, 1024
PASSAGES_OF_OTHERS = 3  # Over a large vocabulary, each takes minutes.


def divergence(python: str, file: Path, folder: Path, count: int) -> None:
    """Both engines run on float32 weights, so that only the cache is rounded."""
    with start_peer(python, f"llama.cpp {file}") as peer:
        peer("quantise", {"to": str(widened := folder / "float32.gguf"), "quant": "F32"})
    model, sizes = jp.load_model(widened), {"max_len": LENGTH, "max_seqs": 1, "prefix_cache": False}
    exact, *engines = (
        jp.LLM(model, kv_dtype=name, copy_weights=False, **sizes) for name in ("float32", *LIKE)
    )
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    with start_peer(python, f"llama.cpp {widened}") as peer:
        for passage in passages(exact, count, LENGTH):
            prompt = (exact.encode("") + passage)[:LENGTH]  # With a BOS, if the model takes one.
            wanted = all_logits(exact, prompt)
            for (name, types), llm in zip(LIKE.items(), engines, strict=True):
                ours[name].append(kl_by_token(wanted, all_logits(llm, prompt)).mean())
                if types:
                    peer("use_cache", {"keys": types[0], "values": types[1]})
                    peer("logits", {"prompt": prompt, "to": str(written := folder / "logits.npy")})
                    theirs[name].append(kl_by_token(wanted, np.load(written)).mean())

    print(f"\n| {file.name} | Bits | Mean KL | llama.cpp's | Ratio, by passage |\n{'|---' * 5}|")
    for name, llm in zip(LIKE, engines, strict=True):
        bits = 32 * _bytes_of_a_page(llm) / _bytes_of_a_page(exact)
        beside = " |"
        if name in theirs:
            beside = f"{np.mean(theirs[name]):.2g} | {ratio(ours[name], theirs[name])}"
        print(f"| {name} | {bits:.3g} | {np.mean(ours[name]):.2g} | {beside} |")


def _bytes_of_a_page(llm: jp.LLM) -> int:
    with llm.context([0]) as context:
        return context.nbytes


def speed(python: str, rounds: int) -> None:
    ours = {name: Ours(kv_dtype=name, kv_memory="800MiB") for name in LIKE}
    jobs = {
        "prefill of 512 tokens": JOBS["prefill of 512 tokens"],
        LONG: ("decode", {"prompts": random_prompts(8, 4096), "steps": 32}),
    }
    with contextlib.ExitStack() as stack:
        peers = {}
        for name in ("int8", "int4"):
            peers[f"like {name}"] = peer = stack.enter_context(start_peer(python, "llama.cpp F16"))
            peer("use_cache", dict(zip(("keys", "values"), LIKE[name], strict=True)))
        for title, job in jobs.items():
            seconds = race(rounds, *job, ours, peers)
            print(f"\n| {title} | Seconds | Speed over float16 | Over llama.cpp |\n{'|---' * 4}|")
            for name in LIKE:
                own, like = seconds[name], seconds.get(f"like {name}")
                cells = ratio(seconds["float16"], own), ratio(like, own) if like else ""
                print(
                    f"| {name} | {statistics.median(own):.2f} | {' | '.join(cells)} |", flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument(
        "--file", type=Path, action="append", default=[], help="another GGUF to take the KL of"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if "kl" in args.only:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            divergence(args.peer_python, smollm2_gguf(folder, "F32"), folder, PASSAGES)
            for file in args.file:
                divergence(args.peer_python, file, folder, PASSAGES_OF_OTHERS)
    if "speed" in args.only:
        speed(args.peer_python, args.rounds)


if __name__ == "__main__":
    main()
