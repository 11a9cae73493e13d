"""Short rows for the tiny byte-level model, which all take the same few programs."""

import json
import random
import string

SIZES = {"max_seqs": 4, "chunk_size": 32, "max_len": 256, "num_pages": 64, "dtype": "float32"}
SIZES |= {"prefix_cache": False, "progress": False}
FLAGS = ["--max-seqs=4", "--chunk-size=32", "--max-len=256", "--num-pages=64", "--no-progress"]
KEY_DIFF = "TopTokens(keep, KeyDiff())"


def row(context=0, question="Who?", **changes):
    """`context` seeds a text of 80 letters."""
    text = "".join(random.Random(context).choices(string.ascii_lowercase, k=80))
    fields = {"context": text, "question": question, "answer_prefix": " It", "answer": ["a", "e"]}
    return fields | {"task": "quiz", "max_new_tokens": 4} | changes


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(x)}\n" for x in rows))
    return str(path)


def lines_in(folder):
    return [json.loads(x) for x in (folder / "results.jsonl").read_bytes().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
