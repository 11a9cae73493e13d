"""The table's numbers, its three forms, and the picture."""

import csv
import io

import pytest

import jaxpaged as jp
from jaxpaged.sweeps.results import save_reports


def result_of(scores, method="m"):
    """`scores` has a list for each task. None is a failure, and row i holds i + 1 MiB."""
    lines = [
        {"task": task, "row": i, "method": method, "keep": 0.5, "score": x, "nbytes": (i + 1) << 20}
        | ({"error": "no"} if x is None else {})
        for task, each in scores.items()
        for i, x in enumerate(each)
    ]
    return jp.SweepResult(lines, "title")


SCORES = {"vt": [1, 0, 0, 0, None], "cwe": [0.2, 0.8], "loss": [3.0]}


def test_the_mean_weighs_tasks_equally_and_leaves_out_loss():
    names = "task", "rows", "failed", "score", "standard_error", "nbytes"
    assert [[x[name] for name in names] for x in result_of(SCORES).table] == [
        ["vt", 4, 1, 0.25, 0.25, 2.5 * 2**20],
        ["cwe", 2, 0, 0.5, pytest.approx(0.3), 1.5 * 2**20],
        ["loss", 1, 0, 3.0, None, 2**20],
        ["mean of tasks", 6, 1, 0.375, pytest.approx((0.25**2 + 0.3**2) ** 0.5 / 2), 2 * 2**20],
    ]
    assert "0.250 ± 0.250 (1 failed)  0.500 ± 0.300  3.000" in repr(result_of(SCORES))


def test_the_picture_has_score_against_mebibytes_for_each_task():
    points = {
        x.get_title(): x.lines[0].get_xydata().tolist() for x in result_of(SCORES).plot().axes
    }
    assert points == {
        "mean of tasks": [[2, 0.375]],
        "vt": [[2.5, 0.25]],
        "cwe": [[1.5, 0.5]],
        "loss": [[1, 3]],
    }


def test_names_stay_text(tmp_path):
    task, method = '=HYPERLINK("x")|<b>\n', r"_$\nosuch$ <script>"
    result = result_of({task: [1], " @sum": [0], "-1": [0]}, method)
    save_reports(result, tmp_path)
    rows = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text("utf-8"))))
    assert [x["task"] for x in rows[:3]] == [f"'{task}", "' @sum", "'-1"]
    assert rows[0]["method"] == method
    header, _, body = (tmp_path / "table.md").read_text("utf-8").splitlines()
    assert r"\|\<b\>\\n" in header and r"\_\$\\nosuch\$ \<script\>" in body
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    page = result._repr_html_()
    assert "&lt;script&gt;" in page and "<b>" not in page and "data:image/png" in page
