"""From a new process to the first token: the command with a warm cache, beside transformers."""

import argparse
import functools
import subprocess
import sys
import time

from experiments.timing import MODEL, compare, report

PROMPT = "Explain why the sea is salty."
TRANSFORMERS = f"""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
chat = [dict(role="user", content={PROMPT!r})]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def first_byte(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command[0]} failed with status {process.returncode}")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has transformers")
    theirs = [parser.parse_args().peer_python, "-c", TRANSFORMERS]
    ours = [sys.executable, "-m", "jaxpaged", "generate", PROMPT, "--max-tokens", "2"]
    seconds = compare(
        ours=functools.partial(first_byte, ours), theirs=functools.partial(first_byte, theirs)
    )
    report("time to the first token, over transformers'", seconds["ours"], seconds["theirs"])
