"""Quantised weights: speed beside llama.cpp on the same file, loss by form, and experts."""

import argparse
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import jaxpaged as jp
from experiments.bench_cpu import JOBS, Ours, race, start_peer
from experiments.peers import smollm2_gguf
from experiments.timing import MODEL, ratio, report

PASSAGES, LENGTH = 16, 512
DENSE = {"model_type": "qwen3", "vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 8}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 8 * 256}
DENSE |= {"tie_word_embeddings": True}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 256}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 8}


def speed(python: str, file: Path, rounds: int) -> None:
    ours = Ours(file)
    share = ours.llm.stats().weight_bytes / file.stat().st_size
    print(f"{file.name}: the weights take {share:.2f} times the file")
    with start_peer(python, f"llama.cpp {file}") as peer:
        for title, job in JOBS.items():
            seconds = race(rounds, *job, {"ours": ours}, {"peer": peer})
            median = statistics.median(seconds["ours"])
            print(
                f"| {title} | {median:.2f} | {ratio(seconds['peer'], seconds['ours'])} |",
                flush=True,
            )


def loss(python: str, folder: Path) -> None:
    """llama.cpp's file runs here too, so its loss is that of its weights alone."""
    with start_peer(python, "llama.cpp F32") as peer:
        peer("quantise", {"to": str(q4_0 := folder / "Q4_0.gguf"), "quant": "Q4_0"})
    forms = {form: (MODEL, form) for form in ("float", "stored", "int8", "int4")}
    print(f"| Form | MiB | Loss | Over float, and its standard error |\n{'|---' * 4}|")
    losses = {}
    for name, (path, form) in (forms | {"llama.cpp's Q4_0": (q4_0, "stored")}).items():
        llm = jp.LLM(path, weights=form, kv_memory="128MiB", max_seqs=1, prefix_cache=False)
        if not losses:
            text = llm.encode(" ".join(" ".join(topics.values()).split()))
            starts = np.linspace(0, len(text) - LENGTH, PASSAGES, dtype=int)
        losses[name] = -np.mean(llm.score([text[at : at + LENGTH] for at in starts]), axis=1)
        rise = losses[name] - losses["float"]
        print(
            f"| {name} | {llm.stats().weight_bytes / 2**20:.0f} | {losses[name].mean():.4f} | "
            f"{rise.mean():+.4f} ± {rise.std(ddof=1) / PASSAGES**0.5:.4f} |",
            flush=True,
        )


def experts(rounds: int) -> None:
    models = {"experts": jp.init_model(EXPERTS), "dense": jp.init_model(DENSE)}
    for form in ("float", "int8"):
        ours = {name: Ours(model, weights=form) for name, model in models.items()}
        seconds = race(rounds, *JOBS["decode, 1 sequence"], ours, {})
        report(
            f"{form}: a step with experts over a dense one", seconds["experts"], seconds["dense"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument(
        "--file", type=Path, action="append", default=[], help="another GGUF to time"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "loss", "experts"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only in (None, "speed"):
            for file in (smollm2_gguf(Path(folder), "Q8_0"), *args.file):
                speed(args.peer_python, file, args.rounds)
        if args.only in (None, "loss"):
            loss(args.peer_python, Path(folder))
    if args.only in (None, "experts"):
        experts(args.rounds)


if __name__ == "__main__":
    main()
