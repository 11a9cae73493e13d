"""A program written against the first release, which prints what it saw as JSON.

It imports nothing but that release's public names. `data/first-release-program.json` is its output
there.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import tokenizers

import jaxpaged as jp
from jaxpaged.cli import main

DATA = Path(__file__).parent / "data"
LETTERS = [chr(0x100 + index) for index in range(256)]
SIZES = {"num_pages": {"sliding": 12, "global": 24}, "max_seqs": 4, "max_contexts": 16}


def ids(seed, count):
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def params(seed, **options):
    return jp.SamplingParams(**{"max_tokens": 12, "temperature": 3, "seed": seed} | options)


def replies(results):
    return [
        [result.num_cached_tokens, x.text, x.token_ids, x.logprobs, x.finish_reason]
        for result in results
        for x in result.outputs
    ]


def write_checkpoint(folder):
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((DATA / "gemma4-dense" / name).read_bytes())
    model = {"type": "BPE", "vocab": {x: i for i, x in enumerate(LETTERS)}, "merges": []}
    definition = json.dumps({"version": "1.0", "model": model, "decoder": {"type": "Fuse"}})
    tokenizers.Tokenizer.from_str(definition).save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}" + LETTERS[9]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def only_even(generated, count, logits):
    return jnp.where(jnp.arange(len(logits)) % 2 == 0, logits, -jnp.inf)


def generating(llm):
    each = [
        params(0, temperature=0),
        params(1, top_k=20, n=3),
        params(2, top_p=0.9, min_p=0.01, first_sample=5),
        params(3, logits_processor=only_even),
    ]
    yield "generate", replies(llm.generate([ids(i, 9 + 20 * i) for i in range(4)], each))
    [whole] = llm.generate(ids(4, 40), params(4))[0].outputs
    yield "stop", replies(llm.generate(ids(4, 40), params(4, stop=whole.text[5:7])))
    yield (
        "stop id",
        replies(llm.generate(ids(4, 40), params(4, stop_token_ids=whole.token_ids[3:]))),
    )
    yield "stream", list(llm.stream(ids(4, 40), params(4)))
    yield "chat", replies(llm.chat([{"role": "user", "content": LETTERS[20] * 3}], params(5)))
    yield "score", [x.tolist() for x in llm.score([ids(5, 40), [7]])]
    crowd = llm.generate([ids(i, 60) for i in range(10, 15)], params(6, max_tokens=50))
    yield "under pressure", [x.outputs[0].token_ids for x in crowd]
    llm.clear_cache()


def steering(llm, folder):
    with llm.context(ids(6, 50)) as root, root.fork() as fork:
        yield "extend", fork.extend(ids(7, 3), all_logits=True)[:, :4].tolist()
        yield "reply", fork.generate(params(7)).token_ids
        yield "from a context", replies(llm.generate(fork, params(8, n=2)))
        [kept] = llm.generate(root, params(9), keep=True)[0].outputs
        yield "kept", [kept.context.token_ids, kept.context.pages]
        kept.context.close()
        fork.rewind(10)
        yield "rewind", [fork.logits[:4].tolist(), fork.read(0).positions.tolist()]
        root.save(folder / "saved")
    with llm.restore(folder / "saved") as restored:
        yield "restore", replies(llm.generate(restored, params(10)))
    llm.clear_cache()
    yield "pages", [llm.stats().free_pages, llm.stats().total_pages]


def commanding(folder):
    (folder / "in.txt").write_text(f"{LETTERS[30]}\n{LETTERS[31] * 2}\n", encoding="utf-8")
    flags = ["--model", str(folder), "--seed", "3", "--temperature", "3", "--max-tokens", "6"]
    flags += ["--num-pages", json.dumps(SIZES["num_pages"]), "--max-seqs", "4"]
    flags += ["--max-contexts", "16", "--chunk-size", "32"]
    for source in ([LETTERS[30]], ["--input", str(folder / "in.txt"), "--n", "2"]):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main(["generate", *source, *flags])
        yield f"command with {len(source)} arguments", [status, printed.getvalue()]


def run(folder):
    write_checkpoint(folder)
    llm = jp.LLM(folder, chunk_size=32, **SIZES)
    seen = dict([*generating(llm), *steering(llm, folder), *commanding(folder)])
    lossy = jp.LLM(llm.model, chunk_size=32, retention=jp.SinkWindow(4, 32, interval=32), **SIZES)
    return seen | {"lossy": replies(lossy.generate(ids(8, 100), params(11)))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        json.dump(run(Path(scratch)), sys.stdout)
