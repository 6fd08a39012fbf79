import os
import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from reports import UNSAFE_NAME, write_synthetic_sweep
from squall.trainers.data.classes import CLASS_SETS
from squall.tuning.report import contents
from squall.tuning.report.figures.canvas import render_figures
from support import call_cli

CLASSES = CLASS_SETS["cityscapes"].names
DOMAINS = "night", "rain", "fog", "snow", "a_domain_with_a_very_long_name", UNSAFE_NAME
AGENTS = ["none", "heuscm", "my_package.my_agents:MostUncertain+step_size=0.25", "W" * 40]
ONE_COLUMN_TEXT_WIDTH_INCHES = 345 / 72.27

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") or os.environ.get("CI")), reason="pdflatex is not installed"
)


def write_report(path, run, axes):
    rng, shape = np.random.default_rng(0), (len(DOMAINS), len(CLASSES))
    write_synthetic_sweep(path, run, axes, lambda _: rng.uniform(0, 100, shape), CLASSES, DOMAINS)
    assert call_cli("report", path) == 0
    return path / "report"


def assert_document_fits(directory, body):
    for option in ("onecolumn", "twocolumn"):
        preamble = rf"\documentclass[{option}]{{article}}\usepackage{{booktabs,graphicx}}"
        document = rf"{preamble}\begin{{document}}Text.{body}\end{{document}}"
        (directory / "paper.tex").write_text(document)
        command = "pdflatex", "-interaction=nonstopmode", "-draftmode", "paper.tex"
        result = subprocess.run(command, cwd=directory, capture_output=True, encoding="latin-1")
        assert result.returncode == 0, re.findall("\n! .*", result.stdout)
        assert not re.findall("Overfull .*|Float too large.*|multiply defined", result.stdout)


def assert_text_is_legible(figure):
    """Assert that all drawn text is inside `figure`, is disjoint, and has 7 pt in one column."""
    drawn, draw_text = [], Text.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, r: (drawn.append(text), draw_text(text, r)))
        FigureCanvasAgg(figure).draw()
    boxes = {t: t.get_window_extent().padded(-1) for t in drawn if t.get_visible() and t.get_text()}
    for text, box in boxes.items():
        assert text.get_fontsize() * ONE_COLUMN_TEXT_WIDTH_INCHES / figure.get_figwidth() >= 7
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
    assert not [(a, b) for a, b in combinations(boxes, 2) if boxes[a].overlaps(boxes[b])]


def test_tables_have_spreads_and_labels(factorial_sweep):
    assert call_cli("report", factorial_sweep) == 0
    latex = (factorial_sweep / "report/tables.tex").read_text()
    assert re.findall(r"\\label\{tab:grid-(.*)\}", latex) == [
        *("summary", "effects", "differences", "classes")
    ]
    assert r"retention=none, agent=none & $33.0{\pm}3.0$ & $43.0{\pm}3.0$ &" in latex
    assert r"agent=heuscm vs none & 3 & $\mathbf{+5.0}{\pm}2.5$" in latex


@pytest.mark.slow
@needs_latex
def test_tables_of_a_large_sweep_fit_one_and_two_columns(run, tmp_path):
    axes = {
        "agent": AGENTS,
        "optimizer.learning_rate": [1e-3 / n for n in range(1, 9)],
        "seed": [0, 1],
    }
    assert_document_fits(write_report(tmp_path, run, axes), r"\input{tables}")


@pytest.mark.slow
@needs_latex
def test_tables_and_figures_fit_one_and_two_columns(run, tmp_path, monkeypatch, figures):
    def render_checked_figures(plot, *arguments):
        def plot_and_check():
            for figure in (plotted := plot(*arguments)):
                assert_text_is_legible(figure)
            return plotted

        return render_figures(plot_and_check)

    monkeypatch.setattr(contents, "render_figures", render_checked_figures)
    axes = {"retention": ["none", "squall"], "agent": AGENTS[:3], "seed": [0, 1]}
    report = write_report(tmp_path, run, axes)
    paths = sorted(report.glob("figures/*.pdf"))
    assert {"seeds", "effects", "gains", "gains-2", "ranks"} <= {path.stem for path in paths}
    floats = (
        rf"\begin{{figure*}}\includegraphics[width=\textwidth]{{figures/{path.name}}}"
        r"\caption{A caption.}\end{figure*}\clearpage"
        for path in paths
    )
    assert_document_fits(report, r"\input{tables}" + "".join(floats))
