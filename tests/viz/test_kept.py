import base64
import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import image, pyplot

import jaxpaged as jp
from jaxpaged.api import pictures
from jaxpaged.viz.kept import Kept
from jaxpaged.viz.layout import OUTLINE
from tests.support import LETTERS, engine, ids, with_letters
from tests.text.test_text import definition
from tests.viz.test_viz import HOSTILE, close_figures, words  # noqa: F401

matplotlib.use("agg")
TOKENS = ids(1, 101)


def by_remainder(tokens):
    """Head `h` of layer `l` prefers the positions that leave `h + l` when divided by 5."""
    heads = np.arange(len(tokens.positions))[:, None]
    return 1.0 * (tokens.positions % 5 == heads + tokens.layer)


def drawn_map(svg):
    href = ElementTree.fromstring(svg).find("{*}image").get("href")
    return image.imread(io.BytesIO(base64.b64decode(href.split(",")[1])))[..., 3]


def marks(svg):
    """How many boxes have each opacity, the legend's four included."""
    paths = [x for x in ElementTree.fromstring(svg).findall("{*}path") if x.get("fill") != OUTLINE]
    return {round(int(x.get("fill")[7:], 16) / 255, 2): x.get("d").count("M") for x in paths}


@pytest.mark.slow
def test_kept_has_what_the_score_chose_and_what_came_after():
    context = engine(num_pages={"sliding": 16, "global": 32}).context(TOKENS)
    before = context.kept()
    context.compress(jp.TopTokens(20, by_remainder))
    context.extend([7, 8])
    kept, positions = context.kept(), np.arange(103)
    assert list(kept.layers) == [1, 3] and before.share.tolist() == [1] * 101
    for layer, held in kept.layers.items():
        wanted = [(positions % 5 == layer + h) | (positions > 100) for h in range(len(held))]
        np.testing.assert_array_equal(held, wanted)
        np.testing.assert_array_equal(context.kept(30, 50).layers[layer], held[:, 30:50])


def test_both_forms_draw_the_same_map_shades_and_words():
    layers = {0: np.array([[1, 1, 0], [1, 0, 0]], bool), 2: np.array([[1, 0, 0], [1, 1, 0]], bool)}
    kept = Kept(layers, 8, {8: ["all", " half", " none"]}, [])
    svg, ax = kept._repr_html_(), kept.plot()
    assert kept.share.tolist() == [1, 0.5, 0] and repr(kept) == "Kept(50% of 3 tokens, in 2 layers)"
    for drawn in (drawn_map(svg), ax.images[0].get_array()):
        np.testing.assert_array_equal(drawn, [*layers[0], *layers[2]])
    assert sorted(marks(svg).items())[1::2] == [(0.35, 2), (0.7, 2)]
    bars, *shades = ax.collections
    assert {round(x.get_facecolor()[0, 3], 2): len(x.get_paths()) for x in shades} == marks(svg)
    widths = [np.ptp(x.vertices[:, 0]) for x in bars.get_paths()]
    np.testing.assert_allclose(widths, np.array([2, 1, 1, 2]) / 3 * 64)
    assert words(svg)[0] == "tokens that each KV head holds: 1 to 2, and 2 on average"
    assert [x.get_text() for x in ax.texts] == words(svg)
    assert words(svg)[-4:] == ["8", "all", "half", "none"] and "layer 2" in words(svg)
    _, (given, other) = pyplot.subplots(1, 2)
    assert kept.plot(given) is given and not other.images


def test_a_long_context_of_a_large_model_is_drawn_small_and_says_so():
    rng = np.random.default_rng(0)
    layers = {i: rng.random((8, 32768)) < np.linspace(0, 1, 32768) for i in range(40)}
    kept = Kept(layers, 0, {0: [" word"] * 384, 32384: ["x" * 99] * 384}, [])
    svg = kept._repr_html_()
    assert len(svg) < 120_000 and drawn_map(svg).shape == (40, 512)
    np.testing.assert_allclose(drawn_map(svg).mean(axis=0), np.linspace(0, 1, 512), atol=0.07)
    for note in ("32,000 tokens are left out", "up to 64 tokens", "mean of a layer's heads"):
        assert any(note in x for x in words(svg))


def test_with_no_tokenizer_it_shows_ids_and_of_a_long_text_the_two_ends(monkeypatch):
    monkeypatch.setattr(pictures, "MOST_WORDS", 4)
    llm = engine()
    context = llm.context([*ids(0, 30), 201, 202, 203, 204, 205, 206, 207])
    *shown, note = words(context.kept(30)._repr_html_())[-8:]
    assert shown[:3] + shown[4:] == ["30", "201", "202", "35", "206", "207"]
    assert "3 tokens are left out" in shown[3] and note.endswith("are left out: 2.")
    for bad, message in [((-1,), "start must"), ((5, 5), "end must"), ((0, 38), "at most 37")]:
        with pytest.raises(ValueError, match=message):
            context.kept(*bad)
    context.rewind(0)
    with pytest.raises(ValueError, match="an empty context"):
        context.kept()
    context.close()
    with pytest.raises(ValueError, match="is closed"):
        context.kept()


def test_the_text_is_neither_html_nor_mathtext(tmp_path):
    letters = [HOSTILE, *LETTERS[1:]]
    llm = engine(with_letters(tmp_path, definition(letters, decoder={"type": "Fuse"})))
    kept = llm.context([0, 2]).kept()
    svg, ax = kept._repr_html_(), kept.plot()
    assert words(svg)[-3:-1] == ["[0]", "<b>&$\\x{$\\n\\x07</svg>"] and "<b>" not in svg
    ax.figure.canvas.draw()  # As mathtext, the word would not parse.
