"""Time and peak memory of reading a prompt file, at the usual size and at ten times that.

It needs no model. It exits with 1 if ten times the prompts cost over twenty times as much.
"""

import csv
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from jaxpaged.cli.prompt_file import read_prompts

USUAL = 2_000
PROMPT = 'Say, in a "few" words, what this means. ' * 10


def write(path: Path, count: int) -> None:
    rows = [{"id": index, "prompt": PROMPT} for index in range(count)]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        elif path.suffix == ".json":
            json.dump(rows, file, indent=2)
        else:
            file.writelines(
                f"{json.dumps(x) if path.suffix == '.jsonl' else PROMPT}\n" for x in rows
            )


def measure(path: Path, count: int) -> tuple[float, int]:
    write(path, count)
    start = time.process_time()
    assert sum(1 for _ in read_prompts(path)) == count
    seconds = time.process_time() - start
    tracemalloc.start()  # It slows Python down, so it gets a pass of its own.
    sum(1 for _ in read_prompts(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


def main() -> int:
    is_linear = True
    print(f"{'format':8}{'prompts':>8}{'file MiB':>10}{'seconds':>9}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("txt", "csv", "jsonl", "json"):
            path, costs = Path(folder, f"prompts.{suffix}"), []
            for count in (USUAL, 10 * USUAL):
                seconds, peak = measure(path, count)
                costs.append((seconds, peak))
                size = path.stat().st_size / 2**20
                print(f"{suffix:8}{count:8,}{size:10.1f}{seconds:9.3f}{peak / 2**20:10.2f}")
            is_linear &= all(large < 20 * small for small, large in zip(*costs, strict=True))
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
