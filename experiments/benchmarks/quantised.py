"""Quantised weights: speed and KL beside llama.cpp on the same file, loss by form, experts."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from scipy.special import log_softmax

import jaxpaged as jp
from experiments.benchmarks.cpu import JOBS, LARGE_JOBS, Ours, race, race_on_file, start_peer
from experiments.benchmarks.peers import smollm2_gguf
from experiments.timing import LARGE_MODEL, MODEL, report

PARTS = "small", "bfloat16", "large", "kl", "loss", "experts"
KEPT = Path(__file__).parents[2] / ".cache"
PASSAGES, LENGTH = 16, 512
KL_PASSAGES, KL_LENGTH = 4, 256
DENSE = {"model_type": "qwen3", "vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 8}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 8 * 256}
DENSE |= {"tie_word_embeddings": True}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 256}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 8}


def large_q4_k_m(python: str) -> Path:
    """SmolLM2-1.7B from llama.cpp's own quantiser. That takes minutes, so the file is kept."""
    if not (path := KEPT / "SmolLM2-1.7B-Instruct-Q4_K_M.gguf").exists():
        KEPT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KEPT) as folder:
            source, made = smollm2_gguf(Path(folder), "BF16", LARGE_MODEL), Path(folder, path.name)
            with start_peer(python, f"llama.cpp {source}") as peer:
                peer("quantise", {"to": str(made), "quant": "Q4_K_M"})
            made.rename(path)
    return path


def passages(llm: jp.LLM, count: int, length: int) -> list[list[int]]:
    """Spread evenly over Python's manual."""
    text = llm.encode(" ".join(" ".join(topics.values()).split()))
    return [text[at : at + length] for at in np.linspace(0, len(text) - length, count, dtype=int)]


def all_logits(llm: jp.LLM, prompt: list[int]) -> np.ndarray:
    with llm.context(prompt[:1]) as context:
        return np.vstack([context.logits, context.extend(prompt[1:], all_logits=True)])


def kl_by_token(wanted: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The divergence of each row of logits from the wanted one, in nats."""
    pairs = (log_softmax(np.float64(x), axis=1) for x in zip(wanted, logits, strict=True))
    return np.array([np.exp(want) @ (want - got) for want, got in pairs])


def divergence(python: str, file: Path, folder: Path) -> None:
    """What each engine's arithmetic costs: its KL from float32 on the same file's weights."""
    exact, ours = (jp.LLM(file, weights=x, num_pages=64, max_seqs=1) for x in ("float", "stored"))
    found: dict[str, list[np.ndarray]] = {"jaxpaged": [], "llama.cpp": []}
    with start_peer(python, f"llama.cpp {file}") as peer:
        for prompt in passages(exact, KL_PASSAGES, KL_LENGTH):
            peer("logits", {"prompt": prompt, "to": str(written := folder / "logits.npy")})
            wanted = all_logits(exact, prompt)
            found["jaxpaged"].append(kl_by_token(wanted, all_logits(ours, prompt)))
            found["llama.cpp"].append(kl_by_token(wanted, np.load(written)))
    for name, each in found.items():
        print(f"{file.name}, {name}: mean KL {np.mean(each):.1e}, largest {np.max(each):.1e}")


def loss(python: str, folder: Path) -> None:
    """llama.cpp's file runs here too, so its loss is that of its weights alone."""
    with start_peer(python, "llama.cpp F32") as peer:
        peer("quantise", {"to": str(q4_0 := folder / "Q4_0.gguf"), "quant": "Q4_0"})
    forms = {form: (MODEL, form) for form in ("float", "stored", "int8", "int4")}
    print(f"| Form | MiB | Loss | Over float, and its standard error |\n{'|---' * 4}|")
    losses = {}
    for name, (path, form) in (forms | {"llama.cpp's Q4_0": (q4_0, "stored")}).items():
        llm = jp.LLM(path, weights=form, kv_memory="128MiB", max_seqs=1, prefix_cache=False)
        if not losses:  # Every form has the same tokenizer.
            prompts = passages(llm, PASSAGES, LENGTH)
        losses[name] = -np.mean(llm.score(prompts), axis=1)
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
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    python = args.peer_python
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "small" in args.only:
            for file in (smollm2_gguf(folder, "Q8_0"), *args.file):
                race_on_file(python, file, Ours(file), JOBS, args.rounds)
        if "bfloat16" in args.only:
            file = smollm2_gguf(folder, "BF16")
            race_on_file(python, file, Ours(file, dtype="bfloat16"), JOBS, args.rounds)
        if "large" in args.only:
            file = large_q4_k_m(python)
            race_on_file(python, file, Ours(file, kv_memory="1GiB"), LARGE_JOBS, args.rounds)
        if "kl" in args.only:
            for file in (smollm2_gguf(folder, "Q8_0"), large_q4_k_m(python)):
                divergence(python, file, folder)
        if "loss" in args.only:
            loss(python, folder)
    if "experts" in args.only:
        experts(args.rounds)


if __name__ == "__main__":
    main()
