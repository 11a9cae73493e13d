"""What test_mesh.py runs in processes that have several CPU devices."""

import dataclasses
import functools
import gc
import math
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpaged as jp
from experiments.tools import offline
from jaxpaged.models.weights.sources import named_weights
from tests.kernels import rounding
from tests.methods import lookup, scenarios
from tests.models.helpers import config_of
from tests.models.test_quantised_weights import assert_serves, with_lora
from tests.pasts.helpers import fitted
from tests.support import (
    DATA,
    assert_logits,
    assert_no_page_lost,
    assert_rounded_logits,
    engine,
    golden,
    greedy,
    ids,
    noisy,
    padded_batch,
    paged,
    runner_of,
    tiny,
)


def mesh_of(count, explicit=False):
    devices = jax.devices()[:count]
    if explicit:
        return jax.make_mesh((count,), ("model",), devices=devices)
    return jax.sharding.Mesh(np.array(devices), ("model",))


def check_step(name, mesh):
    """The goldens, each device's share of the bytes, and what the compiled step gathers."""
    model = jp.load_model(DATA / name, mesh=mesh)
    kv, tokens = paged(model, num_pages=53).kv, golden(name)["tokens"]
    step = jax.jit(lambda *a: jp.step(*a, all_logits=True), donate_argnums=1)
    step = step.lower(model, kv, padded_batch({0: [5]})).compile()
    for start in (0, 50):
        logits, kv, _ = step(model, kv, padded_batch({1: tokens[start : start + 50]}))
        assert_logits(np.asarray(logits)[:50], golden(name)["logits"][start : start + 50])
    kv.check()

    matrices = [x for x in named_weights(model).values() if x.ndim > 1]
    held = sum(x.addressable_shards[0].data.nbytes for x in matrices) / sum(
        x.nbytes for x in matrices
    )
    assert held <= 1.4 / mesh.size, held
    for layer, pool in kv.pools.items():
        heads = model.kv_spec.layers[layer].kv_heads
        assert pool.keys.addressable_shards[0].data.shape[1] == max(heads // mesh.size, 1)
    # Only activations are gathered: each has a row for each of the 64 tokens.
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", step.as_text())
    hlo = [line for line in step.as_text().splitlines() if " all-gather" in line]
    assert gathered, "the logits are gathered, so this pattern must find something"
    assert all(shape.startswith("64,") for shape in gathered), gathered
    assert not [line for line in hlo if re.search(r"all-gather\(%?param", line)], hlo


def check_engine(mesh, folder):
    """Restores what one device saved, and saves what a later run restores on one device."""
    tokens, logits = golden()["tokens"].tolist(), golden()["logits"]
    llm = engine(DATA / "gemma4-dense", mesh=mesh, max_seqs=1)
    ctx = llm.restore(DATA / "context-v1")
    assert_logits(ctx.extend(tokens[28:60]), logits[59])
    assert ctx.read(1).keys.shape == (60, 1, 512)
    ctx.save(folder)
    length = int(golden()["greedy_prompt_len"])
    assert (
        llm.generate(tokens[:length], greedy(24))[0].outputs[0].token_ids
        == golden()["greedy"].tolist()
    )

    two = jp.SamplingParams(max_tokens=9, temperature=9, n=2)
    llm.generate(ctx, two)

    # One host collects a context long before the other does.
    compiles, late = llm.stats().compiles, ctx.fork()
    late.extend(ids(0, 20))
    if jax.process_index() == 0:
        del late
    llm.update_weights(tiny())
    unseeded = llm.generate(ctx, two)
    assert llm.stats().compiles == compiles
    late = ctx = None
    gc.collect()
    assert_no_page_lost(llm)
    print("drawn", [output.token_ids for output in unseeded[0].outputs])


def check_guesses(mesh):
    llm = engine(DATA / "gemma4-dense", mesh=mesh, max_seqs=1, speculate=jp.Draft(noisy()))
    prompt = golden()["tokens"][: int(golden()["greedy_prompt_len"])].tolist()
    assert llm.generate(prompt, greedy(24))[0].outputs[0].token_ids == golden()["greedy"].tolist()
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    assert_no_page_lost(llm)


def check_edits(mesh, folder):
    """The model has two KV heads, so four devices hold copies of them."""
    for sparse in (None, scenarios.QUEST):
        llm = engine(DATA / "llama", mesh=mesh, sparse=sparse, max_seqs=1, chunk_size=64)
        if sparse:
            scenarios.check_quest(llm, tiny("llama"))
        else:
            scenarios.check_compression(llm, tiny("llama"), folder=folder)
        kv = runner_of(llm).cache.kv
        for array in jax.tree.leaves((kv.pools, kv.summaries)):
            assert array.addressable_shards[0].data.shape[1] == 1


def check_pasts(mesh, folder):
    """A biased, uneven past is served, read and saved on a mesh as it is without one."""
    past, prompt = fitted(tiny()), ids(1, 20)
    want = jp.forward(tiny(), prompt, past).logits[-1]
    llm = engine(mesh=mesh)
    with llm.context(prompt[:9], past=past) as context:
        context.save(folder / "past")
        assert_logits(jp.forward(llm.model, prompt[9:], context.past()).logits[-1], want)
    for each in (llm, engine()):
        with each.restore(folder / "past") as context:
            assert_logits(context.extend(prompt[9:]), want)


def check_few_bits(mesh, folder):
    """Four devices hold copies of the two KV heads, with their scales."""
    model = lookup.Lookup(lookup.layer(2), lookup.layer(2))
    model.kv_spec = dataclasses.replace(model.kv_spec, mesh=mesh)
    llm = engine(model, kv_dtype="int4", num_pages=10, max_seqs=1, chunk_size=64)
    scenarios.check_compression(
        llm, model, 1e-2, folder, store=lambda x: rounding.rounded(x, "int4")
    )
    for array in runner_of(llm).cache.kv.pools[0]:
        assert array.addressable_shards[0].data.shape[1] == 1


def check_odd_sizes(mesh):
    """Nothing but the query heads divides by 4."""
    sizes = {
        "vocab_size": 255,
        "intermediate_size": 66,
        "num_experts": 6,
        "num_attention_heads": 12,
    }
    config = config_of("gemma4-moe", num_key_value_heads=3, **sizes)
    tokens = np.array([ids(0, 40)]) % 255
    plain, model = jp.init_model(config), jp.init_model(config, mesh=mesh)
    signs = functools.partial(np.random.default_rng(0).choice, np.float32([-1, 1]))
    nudged = jax.tree.map(lambda w: np.asarray(w) * (1 + signs(w.shape) * 2**-23), plain)
    loss = jax.jit(jax.value_and_grad(lambda m: jp.logprobs(m, tokens, [40]).sum()))
    want, got, near = (jax.device_get(jax.tree.leaves(loss(x))) for x in (plain, model, nudged))
    # Each gradient is about as close as a change in the weights' last bits leaves it.
    for ours, theirs, rounded in zip(got[1:], want[1:], near[1:], strict=True):
        assert np.abs(ours - theirs).max() <= 5 * np.abs(rounded - theirs).max() + 1e-5
    assert math.isclose(got[0], want[0], abs_tol=1e-3)
    logits = jax.nn.log_softmax(paged(model).feed(0, tokens[0]))
    assert math.isclose(logits[np.arange(39), tokens[0, 1:]].sum(), want[0], abs_tol=1e-3)


def check_blocks(mesh):
    """Four devices do not divide the blocks of a row, so some matrices are replicated."""
    tokens = golden("gemma4-moe")["tokens"][:40].tolist()
    plain = jp.load_model(DATA / "gemma4-moe", weights="int4")
    model = jp.load_model(DATA / "gemma4-moe", weights="int4", mesh=mesh)
    words = model.layers[0].experts.down_proj[...].words
    assert words.addressable_shards[0].data.nbytes == words.nbytes // mesh.size
    # Each device rounds its own part of a row of activations, in steps of its own.
    for backend, check in (("xla", assert_logits), ("native", assert_rounded_logits)):
        check(*(paged(x, backend=backend).feed(0, tokens) for x in (model, plain)))

    trained = with_lora(jp.load_model(DATA / "llama"))
    llm = engine(trained, mesh=mesh, weights="int8", num_pages=24, max_seqs=1)
    assert_serves(llm, with_lora(jp.load_model(DATA / "llama", weights="int8")))
    compiles = llm.stats().compiles
    llm.update_weights(trained)
    assert_serves(llm, with_lora(jp.load_model(DATA / "llama", weights="int8")))
    assert llm.stats().compiles == compiles


def check_lowering(mesh):
    model = jp.load_model(DATA / "gemma4-dense", dtype="bfloat16", mesh=mesh)
    with offline.targeting(90):
        kv = paged(model, backend="pallas").kv
    text = offline.lower(jp.step, model, kv, padded_batch({0: [5]}))
    assert all(f"paged_{kernel}" in text for kernel in ("prep", "decode", "prefill"))
    assert "tensor<12x1x16x256xbf16>" in text  # One of the two KV heads.


def check_other_layers(mesh, folder):
    """Recurrent, sink and latent layers: the goldens, a rewind, and a save for one device."""
    for name in ("qwen3.5-moe", "lfm2", "gpt-oss", "deepseek-v3"):
        tokens, logits = golden(name)["tokens"], golden(name)["logits"]
        llm = engine(jp.load_model(DATA / name, mesh=mesh))
        with llm.context(tokens[:40]) as context:
            assert_logits(context.extend(tokens[40:60], all_logits=True), logits[40:60])
            context.save(folder / name)
            context.rewind(45)
            assert_logits(context.logits, logits[44])
            with llm.context(tokens[45:50], past=context.past()) as later:
                assert_logits(later.logits, logits[49])
        assert_no_page_lost(llm)
        assert_logits(engine(tiny(name)).restore(folder / name).extend(tokens[60:62]), logits[61])


def main(case, *arguments):
    jax.config.update("jax_disable_most_optimizations", case != "lowering")  # As in conftest.py.
    if case in ("hosts", "guessing-hosts"):
        address, host, folder = arguments
        jax.config.update("jax_num_cpu_devices", 1)
        jax.distributed.initialize(
            address,
            2,
            int(host),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        with pytest.raises(ValueError, match="unset JAX_COMPILATION_CACHE_DIR"):
            jp.load_model(DATA / "qwen3", mesh=mesh_of(2))
        jax.config.update("jax_compilation_cache_dir", None)
        if case == "guessing-hosts":
            return check_guesses(mesh_of(2))
        for name in ("gemma4-dense", "gemma4-moe", "qwen3"):
            check_step(name, mesh_of(2))
        check_engine(mesh_of(2), Path(folder))
        return
    jax.config.update("jax_num_cpu_devices", 4)
    if case == "step":
        check_step(arguments[0], mesh_of(2))
        check_step(arguments[0], mesh_of(4, explicit=True))
    elif case == "edits":
        check_edits(mesh_of(int(arguments[0])), Path(arguments[1]))
    elif case == "few-bits":
        check_few_bits(mesh_of(4), Path(arguments[0]))
    elif case == "pasts":
        check_pasts(mesh_of(4), Path(arguments[0]))
    elif case == "layers":
        check_other_layers(mesh_of(2), Path(arguments[0]))
    elif case == "guesses":
        check_guesses(mesh_of(4, explicit=True))
    elif case == "blocks":
        check_blocks(mesh_of(4))
    elif case == "engine":
        check_engine(mesh_of(4, explicit=True), Path(arguments[0]))
    else:
        {"odd": check_odd_sizes, "lowering": check_lowering}[case](
            mesh_of(4 if case == "odd" else 2)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
