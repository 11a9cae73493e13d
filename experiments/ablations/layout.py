"""Window size, page size and KV dtype: loss, memory and speed."""

import sys

from experiments.ablations.cli import main
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.measures import step_ms
from experiments.ablations.plots import Panel
from experiments.ablations.subject import RANDOM, Subject


def measure(subject: Subject, length: int, window: int, page_size: int, kv_dtype: str) -> Results:
    tokens = subject.tokens(length)
    llm = subject.llm(length, window=window, page_size=page_size, kv_dtype=kv_dtype)
    loss = -float(llm.score(tokens)[0].mean())
    with llm.context(tokens) as context:
        mib = context.nbytes / 2**20
        return {"loss": loss, "mib": mib, "step_ms": step_ms([(llm, context)])[0]}


DTYPES = ["bfloat16", "float8_e4m3fn"]
ABLATION = Ablation(
    name="layout",
    measure=measure,
    grid={"length": [2048], "window": [64, 256, 1024], "page_size": [16, 64], "kv_dtype": DTYPES},
    small={"length": [640], "window": [64, 256], "page_size": [16], "kv_dtype": DTYPES},
    panels=[
        Panel("loss, nats a token", None, ["loss"]),
        Panel("resident MiB", None, ["mib"]),
        Panel("ms a decode step", None, ["step_ms"]),
    ],
    model=RANDOM,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
