"""The harness, with a measure that needs no model, and then the small form of each ablation."""

import dataclasses
import shutil

import pytest
from matplotlib.figure import Figure

from experiments.ablations import plots, records, release, sources
from experiments.ablations.__main__ import ABLATIONS
from experiments.ablations.cli import main
from experiments.ablations.grid import runs, with_changes
from experiments.ablations.harness import Ablation, run
from experiments.ablations.measures import stops
from experiments.ablations.plots import Panel, draw
from experiments.ablations.subject import Subject
from tests.cli.test_outputs import double_a_weight
from tests.kernels.backends import long
from tests.support import DATA

GRID = {"size": [1, 2, 3], "kind": ["a"]}


class Squares:
    """An ablation that notes its calls, and raises what it is told to."""

    def __init__(self, out):
        self.out, self.path, self.calls, self.raises = out, out / "squares.jsonl", [], {}
        self.ablation = Ablation(
            name="squares",
            measure=self.measure,
            grid=GRID,
            small=GRID,
            panels=[Panel("area", "size", ["area"])],
            model="unused",
        )

    def measure(self, subject, size, **others):
        self.calls.append(size)
        if size in self.raises:
            raise self.raises[size]
        return {"area": size**2}

    def run(self, model="some/model", seed=0, text=None, **options):
        self.calls = []
        return run(self.ablation, Subject(model, seed, text), GRID, self.out, **options)


@pytest.fixture
def squares(tmp_path, monkeypatch):
    # Drawing is nearly all of these tests' time, and has tests of its own.
    monkeypatch.setattr(plots, "draw", lambda *_: Figure((1, 1)))
    return Squares(tmp_path / "out")


def test_a_grid_is_the_product_of_its_settings():
    assert runs(with_changes(GRID, ["size=7,7", "kind=x,y"])) == [
        {"size": 7, "kind": "x"},
        {"size": 7, "kind": "y"},
    ]
    assert with_changes(GRID, ["size=9,0..2"])["size"] == [9, 0, 1, 2]
    bad = {"depth=1": "a name from", "size": "NAME=A,B", "size=x": "whole", "size=2..1": "rising"}
    for change, message in bad.items():
        with pytest.raises(ValueError, match=message):
            with_changes(GRID, [change])


def test_each_run_is_recorded_and_plotted(tmp_path):
    squares = Squares(tmp_path / "out")
    rows = squares.run(seed=5)
    assert records.read(squares.path) == rows
    assert [row["results"]["area"] for row in rows] == [1, 4, 9]
    assert rows[0]["settings"] == {"size": 1, "kind": "a"}
    assert (rows[0]["model"], rows[0]["seed"]) == ("some/model", 5)
    assert rows[0]["device"] and rows[0]["versions"]["jax"]
    assert squares.path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_run_is_recorded_and_tried_again_later(squares):
    squares.raises = {2: MemoryError("too large")}
    squares.run()
    errors = [row["error"] for row in records.read(squares.path)]
    assert errors == [None, "MemoryError: too large", None]
    squares.raises = {}
    assert [row["error"] for row in squares.run()] == [None] * 3
    assert squares.calls == [2]


def test_an_interrupted_grid_resumes_even_after_half_a_line(squares):
    squares.raises = {3: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        squares.run()
    squares.path.write_bytes(squares.path.read_bytes()[:-20])
    squares.raises = {}
    rows = squares.run()
    assert squares.calls == [2, 3]
    assert records.read(squares.path) == rows


def test_only_the_same_study_counts_as_done(squares, tmp_path):
    (text := tmp_path / "text").write_text("another text")
    squares.run()
    for change in ({"model": "other/model"}, {"seed": 1}, {"text": text}, {"again": True}):
        squares.run(**change)
        assert squares.calls == [1, 2, 3]
    squares.run()
    assert squares.calls == []


def test_other_weights_or_code_at_the_same_path_run_again(squares, tmp_path, monkeypatch):
    shutil.copytree(DATA / "llama", model := tmp_path / "model")
    (source := tmp_path / "experiments/timing.py").parent.mkdir()
    monkeypatch.setattr(sources, "CHECKOUT", tmp_path)
    monkeypatch.setattr(sources, "_checkout", sources._checkout.__wrapped__)
    argv = ["--model", str(model), "--out", str(squares.out), "--grid", "size=1"]
    for change, calls in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: double_a_weight(model), 2),
        (lambda: source.write_text("BUDGET = 1"), 3),
    ]:
        change()
        assert (main(squares.ablation, argv=argv), len(squares.calls)) == (0, calls)


def test_each_pattern_of_the_digest_finds_source_files():
    assert all(any(sources.CHECKOUT.glob(pattern)) for pattern in sources._MEASURING)


def test_a_plot_has_a_line_for_each_setting_off_its_axis():
    rows = [
        {"settings": x, "results": {"area": x["size"] ** 2, "t": [0, 1], "v": [5, x["size"]]}}
        for x in runs({"size": [2, 1], "kind": ["a", "b"]})
    ]
    panels = [Panel("", "size", ["area"]), Panel("", "t", ["v"]), Panel("", None, ["area"])]
    by_size, curves, bars = draw(panels, rows, "title").axes
    assert {x.get_label(): x.get_ydata().tolist() for x in by_size.lines} == {
        "a": [1, 4],
        "b": [1, 4],
    }
    assert [x.get_ydata().tolist() for x in curves.lines] == [[5, 2], [5, 2], [5, 1], [5, 1]]
    assert [bar.get_width() for bar in bars.patches] == [4, 4, 1, 1]


def test_stops_are_whole_chunks_and_the_end():
    assert (stops(640), stops(150), stops(9)) == (list(range(64, 641, 64)), [64, 128, 150], [9])


def test_a_model_with_no_window_is_named(squares, capsys):
    argv = ["--model", str(DATA / "llama"), "--out", str(squares.out)]
    assert main(release.ABLATION, argv=argv) == 1
    assert "llama has no sliding window" in capsys.readouterr().err
    assert (
        main(
            dataclasses.replace(squares.ablation, grid={"size": [1], "window": [8, 16]}), argv=argv
        )
        == 0
    )
    assert "window is not varied" in capsys.readouterr().err
    assert [row["settings"]["window"] for row in records.read(squares.path)] == [0]


def test_the_command_refuses_bad_flags_and_reports_failed_runs(squares, capsys):
    argv = ["--model", str(DATA / "llama"), "--out", str(squares.out)]
    for flags in (["--grid", "depth=1"], ["--text", "./absent"], ["--model", "./absent.gguf"]):
        with pytest.raises(SystemExit, match="2"):
            main(squares.ablation, argv=argv + flags)
        assert flags[1].removeprefix("./") in capsys.readouterr().err
    squares.raises = {5: ValueError("no")}
    assert main(squares.ablation, argv=[*argv, "--grid", "size=5,6"]) == 1
    assert squares.calls == [5, 6]


def test_the_command_runs_several_ablations(squares):
    argv = ["--model", str(DATA / "llama"), "--out", str(squares.out)]
    assert main(squares.ablation, dataclasses.replace(squares.ablation, name="b"), argv=argv) == 0
    assert {path.stem for path in squares.out.glob("*.png")} == {"squares", "b"}


def check_release(released):
    assert (released["release_pages"][-1], released["keep_all_pages"][-1]) == (8, 40)
    assert released["largest_logit_gap"] < 1e-3


def check_layout(narrow, narrow_fp8, wide, _):
    assert 0.5 < narrow_fp8["mib"] / narrow["mib"] <= (32 + 4) / 64  # A vector has a scale too.
    assert narrow["mib"] < wide["mib"]


def check_policy(whole, *lossy):
    assert whole["pages"] == list(range(4, 41, 4))
    assert [x["pages"] for x in lossy] == [[4] * 10] * 2
    assert all(x["loss"] != whole["loss"] for x in lossy)


def check_policy_cost(cost):
    assert cost["resident_tokens"] == 64


def check_reuse(reused, _):
    assert reused["cached_tokens"] == reused["depth"]


CHECKS = {
    "release": check_release,
    "layout": check_layout,
    "policy": check_policy,
    "policy_cost": check_policy_cost,
    "reuse": check_reuse,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "ablation", [x if x is release.ABLATION else long(x) for x in ABLATIONS], ids=lambda x: x.name
)
def test_the_small_form(ablation, tmp_path):
    assert main(ablation, argv=["--small", "--out", str(tmp_path)]) == 0
    assert [path.stem for path in tmp_path.glob("*.png")] == [ablation.name]
    rows = records.read(tmp_path / f"{ablation.name}.jsonl")
    CHECKS[ablation.name](*(row["results"] for row in rows))
