"""What a new process waits for: a reply beside transformers', and each step shape's compile."""

import argparse
import collections
import functools
import os
import subprocess
import sys
import time

from experiments.timing import MODEL, compare, report

PROMPT = "Explain why the sea is salty."
TRANSFORMERS = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
chat = [dict(role="user", content={PROMPT!r})]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
count = int(sys.argv[1])
print(tokenizer.decode(model.generate(**inputs, min_new_tokens=count, max_new_tokens=count)[0]))
"""
OURS = [sys.executable, "-m", "jaxpaged", "generate", PROMPT, "--temperature", "0", "--ignore-eos"]
NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "0"}


def whole_run(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | env, capture_output=True, check=True)
    return time.perf_counter() - start


def replies(peer_python: str) -> None:
    ours = [*OURS, "--max-tokens", "32"]
    seconds = compare(
        cold=functools.partial(whole_run, ours, NO_CACHE),
        warm=functools.partial(whole_run, ours, {}),
        theirs=functools.partial(whole_run, [peer_python, "-c", TRANSFORMERS, "32"], {}),
    )
    for name, cache in (("cold", "no"), ("warm", "a warm")):
        label = f"a reply of 32 tokens with {cache} compilation cache, over transformers'"
        report(label, seconds[name], seconds["theirs"])


def shapes(backend: str) -> None:
    """Tracing, lowering and compiling. It uses only what every release has."""
    import jax

    import jaxpaged as jp

    jax.config.update("jax_enable_compilation_cache", False)
    spent = collections.defaultdict[str, float](float)

    def count(event: str, duration_secs: float, **details: object) -> None:
        spent[str(details.get("fun_name")).removeprefix("jit(").rstrip(")")] += duration_secs

    jax.monitoring.register_event_duration_secs_listener(count)
    llm = jp.LLM(MODEL, backend=backend, kv_memory="384MiB", prefix_cache=False)
    for tokens, rows in ((32, 1), (512, 8)):
        spent.clear()
        llm.generate(list(range(tokens)), jp.SamplingParams(temperature=0, max_tokens=2, n=rows))
        print(
            f"{llm.backend}: prefill of {tokens} compiles in {spent['forward']:.1f} s, decode of "
            f"{rows} in {spent['decode']:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has transformers")
    parser.add_argument("--backend", default="auto", help="whose shapes are compiled")
    arguments = parser.parse_args()
    if arguments.peer_python:
        replies(arguments.peer_python)
    shapes(arguments.backend)
