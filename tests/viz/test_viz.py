import re
import subprocess
import sys
import time
from xml.etree import ElementTree

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgba_array

import jaxpaged as jp
from jaxpaged.cache.table.inspection import picture_of
from jaxpaged.viz.layout import FILLS
from jaxpaged.viz.picture import Cell, Kind
from jaxpaged.viz.svg import to_svg
from pallas_kernels.ragged import NOWHERE
from tests.kernels.backends import BACKEND
from tests.support import LETTERS, engine, greedy, ids, paged, tiny, with_letters
from tests.text.test_text import definition

matplotlib.use("agg")
HOSTILE = "<b>&$\\x{$\n\x07</svg>"
NAMES = {fill: kind.name.lower() for kind, fill in FILLS.items()}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def forked():
    """Slot 0 has 72 tokens. Slot 2 is its fork, with 10 more. The window is 24."""
    driver = paged()
    driver.feed(0, ids(0, 72))
    driver.kv, _ = driver.kv.fork(0, 2)
    driver.feed(2, ids(1, 10))
    return driver.kv


def words(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall("{*}text")]


def boxes(svg):
    """How many of each kind, less the legend's. A pool's bar has one for each kind in it."""
    paths = ElementTree.fromstring(svg).findall("{*}path")
    return {NAMES[path.get("fill")]: path.get("d").count("M") - 1 for path in paths}


def spelled(panel):
    letters = {Kind.OWN: "o", Kind.SHARED: "s", Kind.RELEASED: "."}
    return ["".join(letters[cell.kind] for cell in row.cells) for row in panel.rows]


def roles(llm):
    found = (re.match("running|context|cached prefix", x) for x in words(llm._repr_html_()))
    both_groups = [match[0] for match in found if match]
    return both_groups[: len(both_groups) // 2]


def test_a_picture_tells_shared_released_and_free_pages_apart(forked):
    sliding, whole = picture_of(forked.table, forked.spec).panels
    assert spelled(sliding) == ["...so", "...soo"]
    assert spelled(whole) == ["sssso", "ssssoo"]
    assert sliding.pool == {Kind.SHARED: 1, Kind.OWN: 3, Kind.FREE: 8}
    assert whole.pool == {Kind.SHARED: 4, Kind.OWN: 3, Kind.FREE: 17}
    parent, child = ([cell.page for cell in row.cells] for row in whole.rows)
    assert parent[:4] == child[:4] and len({*parent, *child}) == 7


def test_both_forms_draw_every_page_and_the_same_words(forked):
    svg, ax = forked._repr_html_(), forked.plot()
    assert boxes(svg) == {"own": 6 + 2, "shared": 10 + 2, "released": 6, "free": 2}
    plotted = {tuple(x.get_facecolor().flat): len(x.get_paths()) - 1 for x in ax.collections}
    assert plotted == {tuple(to_rgba_array(x).flat): boxes(svg)[NAMES[x]] for x in NAMES}
    assert [text.get_text() for text in ax.texts] == words(svg)
    expected = {"slot 0", "slot 2", "82 tokens", "8 of 12 free", "17 of 24 free", "released"}
    assert expected | {"sliding layers, window 24, KeepWindow", "global layers"} <= set(words(svg))


def test_plot_keeps_its_words_inside_the_given_axes(forked):
    figure, (ax, other) = pyplot.subplots(1, 2, figsize=(7, 3), dpi=200)
    assert forked.plot(ax) is ax and not other.texts
    figure.canvas.draw()
    assert all(ax.bbox.contains(*x.get_window_extent().max) for x in ax.texts)
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        forked.plot(figure)


def test_an_empty_cache_draws_its_pools():
    svg = paged().kv._repr_html_()
    assert boxes(svg) == {"own": 0, "shared": 0, "released": 0, "free": 2}
    assert "24 of 24 free" in words(svg)


def test_a_large_cache_is_drawn_small_and_says_what_is_left_out(forked):
    """1,000 sequences share the first 1,000 of their 2,000 pages, and hold 15 more each."""
    group = jax.device_get(forked.table.groups["global"])
    pages = np.full((1000, 1024), NOWHERE, np.int32)
    logical = pages.copy()
    pages[:, :1000] = logical[:, :1000] = np.arange(1000)
    pages[:, 1000:1015] = np.arange(1000, 16000).reshape(1000, 15)
    logical[:, 1000:1015] = np.arange(1985, 2000)
    group = group.replace(
        rows=group.rows._replace(
            pages=pages, logical=logical, size=np.full(1000, 1015), packing=None
        ),
        allocator=group.allocator._replace(refs=np.bincount(pages[:, :1015].ravel())),
    )
    table = forked.table.replace(lengths=np.full(1000, 32000), groups={"global": group})
    start = time.process_time()
    picture = picture_of(table, tiny().kv_spec)
    svg = to_svg(picture)
    assert time.process_time() - start < 1 and len(svg) < 40_000
    assert spelled(picture.panels[0]) == ["s" * 32 + "." * 30 + "o"] * 16
    assert picture.panels[0].rows[0].cells[0] == Cell(Kind.SHARED, page=None)
    assert "0 of 16,000 free" in words(svg)
    assert "A cell is 32 pages" in svg and "984 of 1,000 sequences" in svg


def test_an_llm_names_its_rows_and_looking_changes_nothing(tmp_path):
    llm = engine(with_letters(tmp_path))
    llm.generate(ids(0, 20), greedy(1))
    root = llm.context(ids(1, 40))
    fork = root.fork()
    stream = llm.stream(ids(2, 5), greedy(8))
    next(stream)
    before = llm.stats()
    drawn = roles(llm)
    assert drawn[:3] == ["running", "context", "context"] and set(drawn[3:]) == {"cached prefix"}
    assert f"{before.free_pages['global']} of 24 free" in words(llm._repr_html_())
    assert llm.stats() == before
    stream.close()
    fork.close()
    llm.clear_cache()
    assert roles(llm) == ["context"]
    assert f"context “…{llm.tokenizer.decode(root.token_ids[-20:])}”" in words(llm._repr_html_())


def test_a_context_draws_only_itself():
    llm = engine()
    root = llm.context([*ids(0, 61), 7, 8, 9])
    with root.fork():
        svg = root._repr_html_()
    assert words(svg).count("context [… 7 8 9]") == 2
    assert boxes(svg) == {"own": 0, "shared": 6 + 2, "released": 2, "free": 2}
    assert boxes(root._repr_html_()) == {"own": 6 + 2, "shared": 0, "released": 2, "free": 2}
    llm.update_weights(tiny())
    assert "hold no pages until they are used: 1." in root._repr_html_()


def test_a_prompt_is_neither_html_nor_mathtext(tmp_path):
    letters = [*dict.fromkeys(HOSTILE), *LETTERS][: len(LETTERS)]
    llm = engine(with_letters(tmp_path, definition(letters, decoder={"type": "Fuse"})))
    context = llm.context([2 + letters.index(x) for x in HOSTILE])
    label = "context “<b>&$\\x{$\\n\\x07</svg>”"
    for thing in (llm, context):
        svg, ax = thing._repr_html_(), thing.plot()
        assert label in words(svg) and "<b>" not in svg
        assert label in [text.get_text() for text in ax.texts]
        ax.figure.canvas.draw()  # As mathtext, the label would not parse.


def test_a_cache_has_a_short_repr_even_without_values(forked):
    assert repr(forked) == (
        "PagedKV(154 tokens in 2/6 slots, 4/12 sliding pages, 7/24 global pages, "
        f"page_size=16, backend={BACKEND!r})"
    )
    dense = jp.DenseKV.create(tiny().kv_spec, max_seqs=1, max_len=384)
    assert repr(dense) == "DenseKV(0 tokens in 0/1 slots, max_len=384)"

    def look(kv, dense):
        assert repr(kv) == f"PagedKV(traced, page_size=16, backend={BACKEND!r})"
        assert repr(dense) == "DenseKV(traced, max_len=384)"
        assert kv._repr_html_() is None
        with pytest.raises(ValueError, match="this cache is traced"):
            kv.plot()
        return kv

    assert repr(jax.eval_shape(look, forked, dense)).startswith("PagedKV(abstract")
    donated = paged().kv
    jax.tree.map(lambda x: x.delete(), donated.table)
    assert repr(donated).startswith("PagedKV(donated") and donated._repr_html_() is None


def test_what_is_closed_has_a_repr_and_no_picture():
    llm = engine()
    closed, orphan = llm.context(ids(0, 5)), llm.context(ids(1, 5))
    assert repr(llm) == (
        f"LLM(float32, num_pages={{'sliding': 12, 'global': 24}}, max_len=384, backend={BACKEND!r})"
    )
    closed.close()
    assert closed._repr_html_() is None
    llm.close()
    assert [repr(llm), repr(closed)] == ["LLM(closed)", "Context(closed)"]
    assert repr(orphan) == "Context(5 tokens)"
    for thing in (llm, closed, orphan):
        assert thing._repr_html_() is None
        with pytest.raises(ValueError, match="is closed"):
            thing.plot()


def test_only_plot_imports_matplotlib(forked, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "slot 0" in words(forked._repr_html_())
    code = "import sys, jaxpaged; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
