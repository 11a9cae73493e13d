"""A recurrent hybrid of Qwen3.5-0.8B's size, with random weights: speed, and cost by length."""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jaxpaged as jp
from experiments.benchmarks.cpu import JOBS, Ours, race_on_file, start_peer
from experiments.benchmarks.scaling import contexts, decoding
from experiments.timing import compare, report
from experiments.tools.write_gguf import write_gguf
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.weights.sources import named_weights

FORMATS = "BF16", "Q8_0", "Q4_K_M"
PARTS = *FORMATS, "lengths"
TITLES = "prefill of 512 tokens", "decode, 1 sequence", "decode, 8 sequences"
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# The first three layers are recurrent. With the whole vocabulary, the head would be most of a step.
RECURRENT_ONLY = CONFIG | {"num_hidden_layers": 3, "vocab_size": 1024}
SHORT, LONG, STEPS = 128, 32768, 128


def write_checkpoint(folder: Path) -> None:
    weights = named_weights(jp.init_model(CONFIG, dtype="bfloat16"))
    tensors = {f"model.{name}": np.asarray(x) for name, x in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def gguf_file(python: str, folder: Path, quant: str) -> Path:
    """Only llama.cpp's own quantiser makes K-quants."""
    if (path := folder / f"qwen3.5-0.8b-{quant}.gguf").exists():
        return path
    if "_K" in quant:
        with start_peer(python, f"llama.cpp {gguf_file(python, folder, 'BF16')}") as peer:
            peer("quantise", {"to": str(path), "quant": quant})
    else:
        write_gguf(folder, path, quant)
    return path


def speeds(python: str, formats: list[str], rounds: int) -> None:
    jobs = {title: JOBS[title] for title in TITLES}
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(folder := Path(name))
        for quant in formats:
            file = gguf_file(python, folder, quant)
            race_on_file(python, file, Ours(file, kv_memory="1GiB"), jobs, rounds)


def planned_bytes(model: Decoder, length: int) -> tuple[int, int]:
    """What XLA plans for a step of one sequence of up to ``length`` tokens: cache and scratch."""
    kv = jp.PagedKV.create(model.kv_spec, num_pages=4, max_seqs=1, max_len=length)
    batch = jp.Batch.decode(np.arange(1), np.arange(1))
    plan = jax.jit(jp.step, donate_argnums=1).lower(model, kv, batch).compile().memory_analysis()
    assert plan is not None
    return plan.alias_size_in_bytes, plan.temp_size_in_bytes


def lengths(rounds: int) -> None:
    model, timers = jp.init_model(RECURRENT_ONLY), {}
    llm = jp.LLM(model, kv_memory="256MiB", max_len=2 * LONG, prefix_cache=False)
    params = jp.SamplingParams(temperature=0, max_tokens=STEPS + 1)
    for name, length in (("short", SHORT), ("long", LONG)):
        cache, scratch = planned_bytes(model, length)
        print(
            f"at {length:,} tokens, XLA plans {cache:,} bytes of cache and {scratch:,} of scratch"
        )
        timers[name] = decoding(llm, contexts(llm, 1, length), params)
    seconds = compare(rounds, **timers)
    report(f"recurrent decode, {LONG:,} tokens over {SHORT}", seconds["long"], seconds["short"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if formats := [x for x in FORMATS if x in args.only]:
        if not args.peer_python:
            parser.error("--peer-python is needed for all but --only lengths")
        speeds(args.peer_python, formats, args.rounds)
    if "lengths" in args.only:
        lengths(args.rounds)


if __name__ == "__main__":
    main()
