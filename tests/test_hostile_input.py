"""Input that is damaged, too large, or wants to be more than text."""

import contextlib
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpaged as jp
from jaxpaged.cli.prompt_file import read_prompts
from jaxpaged.io.saved import archive
from jaxpaged.text.chat import ChatRenderer
from jaxpaged.text.formats import ReplyFormat
from jaxpaged.text.messages import ChatOptions
from tests.models.helpers import config_of, copy_of
from tests.support import DATA, assert_no_page_lost, engine, golden, tiny

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
SCALARS = st.none() | st.booleans() | st.integers(-3, 2**65) | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=2),
    max_leaves=4,
)


def places(tree, path=()):
    keys = (
        tree
        if isinstance(tree, dict)
        else range(min(len(tree), 3))
        if isinstance(tree, list)
        else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(tree[key], (*path, key))


def damaged(data, tree):
    """A copy in which one value, at any depth, is replaced or gone."""
    tree = parent = json.loads(json.dumps(tree))
    *path, last = data.draw(st.sampled_from(list(places(tree))))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(VALUES)
    if data.draw(st.integers(0, 3)) == 0:
        del parent[last]
    return tree


@pytest.mark.parametrize("name", ["llama", "gemma4-moe"])
def test_a_damaged_config_loads_the_stored_weights_or_is_refused(name, tmp_path):
    folder, stored = (
        copy_of(name, tmp_path),
        {x.tobytes() for x in jax.device_get(jax.tree.leaves(tiny(name)))},
    )

    @SEEDED
    @given(st.data())
    def check(data):
        (folder / "config.json").write_text(json.dumps(damaged(data, config_of(name))))
        with contextlib.suppress(jp.CheckpointError):
            model = jp.load_model(folder)
            assert {np.asarray(x).tobytes() for x in jax.tree.leaves(model)} <= stored
            assert all(np.isfinite(rope.frequencies).all() for rope in model.kv_spec.ropes)

    check()


def test_a_damaged_prompt_file_keeps_its_other_lines_or_is_refused(tmp_path):
    records = [
        {"prompt": "héllo"},
        {"messages": [{"role": "user", "content": "hi"}]},
        {"prompt": [1]},
    ]
    lines, path = (
        [json.dumps(x, ensure_ascii=False).encode() for x in records],
        tmp_path / "in.jsonl",
    )

    @SEEDED
    @given(st.data(), st.integers(0, 60), st.integers(0, 9), st.binary(max_size=4))
    def check(data, at, cut, noise):
        spliced = lines[1][:at] + noise + lines[1][at + cut :]
        middle = data.draw(
            st.sampled_from([spliced, json.dumps(damaged(data, records[1])).encode()])
        )
        path.write_bytes(b"\n".join([lines[0], middle, lines[2]]))
        try:
            read = [record.asked for record in read_prompts(path)]
        except ValueError as error:
            assert str(error).startswith(f"{path}, line ")
        else:
            assert (read[0], read[-1]) == (records[0], records[2])

    check()


def test_a_damaged_context_restores_as_it_was_or_is_refused(tmp_path):
    llm, folder = engine(), shutil.copytree(DATA / "context-v1", tmp_path / "saved")
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}

    @SEEDED
    @given(st.data(), st.sampled_from(list(files)), st.floats(0, 1), st.binary(max_size=3))
    def check(data, path, share, noise):
        at = int(share * len(files[path]))
        path.write_bytes(
            files[path][:at] + noise + files[path][at + data.draw(st.integers(0, 3)) :]
        )
        if path.name == archive.MANIFEST and data.draw(st.booleans()):
            path.write_text(json.dumps(damaged(data, json.loads(files[path]))))
        with contextlib.suppress(jp.CheckpointError), llm.restore(folder) as context:
            assert context.token_ids == golden()["tokens"][:28].tolist()
        path.write_bytes(files[path])

    check()
    assert_no_page_lost(llm)


def rendered(template, messages):
    renderer = ChatRenderer(template, {"bos_token": "<s>"}, ChatOptions(), ReplyFormat())
    return renderer.render(messages).text


def test_message_content_is_never_a_template():
    content = "{{ 7 * 7 }} {% raise_exception('x') %} {{ bos_token }}"
    messages = [{"role": "user", "content": content}]
    assert rendered("{{ messages[0].content }}", messages) == content


def test_a_checkpoints_template_cannot_run_code(tmp_path):
    template = "{{ raise_exception.__globals__.__builtins__.open(messages[0].content, 'w') }}"
    with pytest.raises(ValueError, match="unsafe"):
        rendered(template, [{"role": "user", "content": str(tmp_path / "written")}])
    assert not list(tmp_path.iterdir())


UNDER_CAPS = """
import json, resource, struct, sys
from pathlib import Path
import numpy as np, pytest
import jaxpaged as jp
from jaxpaged.io.saved import archive
from jaxpaged.cli.prompt_file import read_prompts
from tests.models.helpers import copy_of
from tests.support import DATA, engine, tiny

folder, llm = Path(sys.argv[1]), engine()
llm.restore(DATA / "context-v1").close()
contents = archive.open_archive(DATA / "context-v1", "context").contents
archive.write_archive(folder / "big", "context", contents, {"keys_0": np.zeros(2**24, "i1")}, None)
archive.write_archive(folder / "long", "context", contents | {"tokens": [1] * 10**6}, {}, None)
(folder / "line.txt").write_text("a" * 2**25)
(folder / "deep.jsonl").write_text("[" * 2**20)
with (folder / "array.json").open("w") as file:
    file.write("[")
    file.truncate(2**28 + 1)
(folder / "cell.csv").write_text('prompt\\n"' + ("a" * 1023 + "\\n") * 2**15)
(folder / "huge.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60))

# From here, 512 MiB more memory and 20 more seconds of CPU.
used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 20,) * 2)
endless = tiny("llama", max_position_embeddings=2**28)
for attempt, message in [
    (lambda: list(read_prompts(folder / "line.txt")), "line 1 is over the limit"),
    (lambda: list(read_prompts(folder / "deep.jsonl")), "nested more than"),
    (lambda: list(read_prompts(folder / "array.json")), "limit of 256 MiB"),
    (lambda: list(read_prompts(folder / "cell.csv")), "line 2 .* field limit"),
    (lambda: jp.SamplingParams(n=10**9), "at most 16,384"),
    (lambda: jp.SamplingParams(stop=["a"] * 257), "up to 256 strings"),
    (lambda: jp.SamplingParams(stop="a" * 4097), "4,096 characters"),
    (lambda: jp.load_model(copy_of("llama", folder / "a", num_hidden_layers=10**9)), "1,024"),
    (lambda: jp.load_model(copy_of("llama", folder / "a", vocab_size=2**24)), "has shape"),
    (lambda: jp.load_model(folder / "huge.gguf"), "huge.gguf"),
    (lambda: llm.restore(folder / "big"), "claims 16,777,216 bytes"),
    (lambda: llm.restore(folder / "long"), "1,000,000 tokens"),
    (lambda: engine(num_pages=None, kv_memory="100TB", max_seqs=2**20, chunk_size=2**20), "free"),
    (lambda: engine(endless, max_len=2**28, max_contexts=2**20), "int32"),
]:
    with pytest.raises((ValueError, jp.CheckpointError, jp.OutOfPages), match=message):
        attempt()
"""


@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_caps_on_memory_and_time(tmp_path):
    subprocess.run([sys.executable, "-c", UNDER_CAPS, tmp_path], check=True, cwd=DATA.parents[1])


def test_a_pool_that_the_device_cannot_hold_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr("jaxpaged.cache.creation.free_memory", lambda _: 2**21)
    with pytest.raises(ValueError, match=r"pages take 4\.5 MiB.* has 2\.0 MiB free"):
        engine()
