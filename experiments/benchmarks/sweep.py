"""A sweep beside kvpress's pipeline on the same rows, and its memory at ten times the rows."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import jaxpaged as jp
from experiments.timing import MODEL
from jaxpaged.sweeps.tasks import DEFAULT_COUNT

METHODS = [f"TopTokens(keep, {x}())" for x in ("SnapKV", "KeyDiff", "TOVA", "ExpectedAttention")]
KEEPS = [0.5, 0.25, 0.1]
# A model's own memory would only hide that of the rows, so this one is as small as can be.
TINY = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8192}


def beside_kvpress(llm: jp.LLM, length: int, count: int, python: str | None) -> None:
    rows, seconds = list(jp.TaskRows(llm.tokenizer, "ruler", length=length, count=count)), []
    for _ in range(2):  # The first round compiles.
        start = time.perf_counter()
        lines = jp.sweep(llm, METHODS, KEEPS, rows).lines
        seconds.append(time.perf_counter() - start)
    print(f"{len(rows)} rows of {length:,} tokens: {seconds[1]:.0f} s, {seconds[0]:.0f} s at first")
    if python is None:
        return
    variants = list(dict.fromkeys((line["method"], line["keep"]) for line in lines))
    command = [python, "-m", "experiments.benchmarks.kvpress_pipeline"]
    job = json.dumps({"rows": rows, "variants": variants})
    peer = json.loads(subprocess.check_output(command, input=job, text=True).splitlines()[-1])
    theirs = [prediction for row in peer["predictions"] for prediction in row]
    same = sum(line["prediction"] == x for line, x in zip(lines, theirs, strict=True))
    print(f"{peer['about']}: {peer['seconds']:.0f} s, with {same} of {len(lines)} replies the same")
    first, later = (x / peer["seconds"] for x in seconds)
    print(f"over kvpress (target 0.125): {later:.3f}x, and {first:.3f}x with compiling", flush=True)


def peak_mib(model: Path, length: int, count: int) -> float:
    """Runs the command on that many rows, and returns the most memory that it held."""
    command = [sys.executable, "-m", "jaxpaged", "sweep", "--model", model, "--task", "vt"]
    command += ["--length", str(length), "--rows", str(count), "--output", f"{model}-{count}"]
    command += ["--no-progress", *(f"--method={x}" for x in METHODS)]
    # It is sampled, since a child's `ru_maxrss` starts from that of its parent.
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while (status := process.poll()) is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if status:
        raise SystemExit(f"the sweep of {count} rows failed")
    return peak / 2**20


def memory(length: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = jp.init_model(TINY)
        model.text = jp.load_model(MODEL).text
        jp.save_model(model, path := Path(folder, "tiny"))
        # So that both runs find the same programs compiled.
        peak_mib(path, length, DEFAULT_COUNT - 1)
        for count in (DEFAULT_COUNT, 10 * DEFAULT_COUNT):
            print(f"{count} rows: a peak of {peak_mib(path, length, count):,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has kvpress, to run beside it")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=1, help="of each of RULER's 11 tasks")
    parser.add_argument("--only", choices=["time", "memory"])
    args = parser.parse_args()
    if args.only != "memory":
        with contextlib.closing(jp.LLM(MODEL, prefix_cache=False)) as llm:
            beside_kvpress(llm, args.length, args.rows, args.peer_python)
    if args.only != "time":
        memory(args.length)


if __name__ == "__main__":
    main()
