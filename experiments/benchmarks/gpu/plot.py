"""One panel a job: each contender's median and range, and the target."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments.benchmarks.gpu.race import OURS


def plot(reports: list[dict[str, Any]], path: Path) -> None:
    jobs: dict[str, dict[str, Any]] = {}
    for result in (result for report in reports for result in report["results"]):
        # The model's two backends come from separate parts.
        jobs.setdefault(result["job"], result)["scores"] |= result["scores"]
    lines = [len(job["scores"]) + len(job["skipped"]) for job in jobs.values()]
    figure = Figure((8, 0.5 + 0.22 * sum(lines) + 0.9 * len(jobs)), layout="constrained")
    figure.suptitle(f"{reports[0]['device']}{', small sizes' if reports[0]['small'] else ''}")
    panels = figure.subplots(len(jobs), squeeze=False, height_ratios=lines)[:, 0]
    for panel, job in zip(panels, jobs.values(), strict=True):
        for name, scores in job["scores"].items():
            middle = statistics.median(scores)
            spread = [[middle - min(scores)], [max(scores) - middle]]
            bars = panel.barh(name, middle, xerr=spread, color="C0" if name == OURS else "0.7")
            panel.bar_label(bars, fmt="%.4g", padding=4)
        for name in job["skipped"]:
            panel.bar_label(panel.barh(name, 0), ["did not run"], padding=4, color="0.4")
        if job["target"]:
            panel.axvline(job["target"], color="C3", linestyle="--")
        panel.set_title(job["job"], loc="left", fontsize="medium")
        panel.set_xlabel(job["unit"] + (f" (target {job['target']})" if job["target"] else ""))
        panel.margins(x=0.12)
        panel.invert_yaxis()
    figure.savefig(path, dpi=110)
