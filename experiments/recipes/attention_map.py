"""A layer's attention map. The kernels never form one, so it comes from ``forward``."""

import argparse
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from matplotlib.figure import Figure

import jaxpaged as jp


def attention_map(
    model: Any, tokens: list[int], layer: int
) -> Annotated[np.ndarray, "heads queries keys"]:
    if layer not in range(count := len(model.kv_spec.layers)):
        raise ValueError(f"layer is {layer}, but the model has layers 0 to {count - 1}")
    return np.asarray(jp.forward(model, tokens, capture=["attention"]).captured["attention"][layer])


def draw(weights: Annotated[np.ndarray, "heads queries keys"], title: str) -> Figure:
    columns = int(np.ceil(len(weights) ** 0.5))
    rows = -(-len(weights) // columns)
    figure = Figure(figsize=(2.6 * columns + 1, 2.6 * rows + 0.6), layout="constrained")
    for head, square in enumerate(weights):
        axes = figure.add_subplot(rows, columns, head + 1, title=f"head {head}")
        image = axes.imshow(np.ma.masked_equal(square, 0).clip(1e-3), norm="log", vmin=1e-3, vmax=1)
    figure.colorbar(image, ax=figure.axes, label="weight")
    figure.suptitle(title)
    figure.supxlabel("key position")
    figure.supylabel("query position")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The cat sat on the mat, and the dog on the log. " * 3)
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("attention.png"))
    parser.add_argument("--overwrite", action="store_true", help="replace --out")
    args = parser.parse_args()
    out = args.out if args.out.suffix else args.out.with_suffix(".png")  # As matplotlib would.
    if out.exists() and not args.overwrite:
        parser.error(f"{out} exists: choose another --out, or give --overwrite")

    model = jp.load_model(args.model)
    if model.text.tokenizer is None:
        parser.error(f"{args.model} has no tokenizer to read the prompt with")
    weights = attention_map(model, model.text.tokenizer.encode(args.prompt), args.layer)
    draw(weights, f"{args.model}, layer {args.layer}").savefig(out)
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
