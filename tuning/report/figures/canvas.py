"""The figures' shared style, page layout, colours and file formats. Lengths are in inches.

Every figure has the same width and font size, so that at `\\textwidth` of LaTeX's `article` class
its text is at least 7 pt in one column, and its height fits a page in two columns.
"""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from ..tables import split_evenly

# Grey for the baseline, then the Okabe-Ito palette, which is safe for colour-blind readers.
COLOURS = "#555555", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"
LINE_HEIGHT = 0.14

_FONT_SIZE = 8
_STYLE: Any = {
    "font.size": _FONT_SIZE,
    "axes.titlesize": _FONT_SIZE,
    "axes.titlepad": 3,
    # Automatic title placement would measure every tick label.
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2),
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad"), 2),
    "legend.borderaxespad": 0,
    "legend.handlelength": 1.2,
    "legend.labelspacing": 0.25,
    "legend.columnspacing": 1.2,
    # A label with two dollar signs would otherwise be parsed as mathtext.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "squall",
    # TrueType: publishers reject the default Type 3 fonts.
    "pdf.fonttype": 42,
}
_METADATA: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_FIGURE_WIDTH, _MAX_FIGURE_HEIGHT = 5.4, 5.8
_RIGHT_MARGIN, _LEGEND_HANDLE_WIDTH = 0.2, 0.4


class RenderedFigure(NamedTuple):
    svg: bytes
    pdf: bytes


def render_figures(plot: Callable[..., list[Figure]], *arguments: Any) -> list[RenderedFigure]:
    def save_figure(figure: Figure, extension: str) -> bytes:
        figure.savefig(buffer := io.BytesIO(), format=extension, metadata=_METADATA[extension])
        return buffer.getvalue()

    # Missing glyphs are tolerated, because the tables show every name in full.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        return [
            RenderedFigure(save_figure(figure, "svg"), save_figure(figure, "pdf"))
            for figure in plot(*arguments)
        ]


class PanelGrid:
    """A grid of equal panels that continues in further figures at the maximum height.

    Each figure has a legend that pairs the labels in `legend` with `COLOURS`. Positions are
    computed directly, because a layout engine renders each figure three times.
    """

    def __init__(
        self,
        panel_count: int,
        min_panel_width: float,
        *,
        left: float,
        gap: float,
        x_label: str,
        title_lines: int = 1,
        tick_height: float = 0.2,
        legend: Sequence[str] = (),
    ) -> None:
        self.figures: list[Figure] = []
        self._panel_count, self._left, self._gap = panel_count, left, gap
        self._x_label = truncate_label(x_label, _FIGURE_WIDTH - _RIGHT_MARGIN)
        available_width = _FIGURE_WIDTH - left - _RIGHT_MARGIN + gap
        rows = split_evenly(range(panel_count), int(available_width / (min_panel_width + gap)))
        self.column_count = len(rows[0])
        self.panel_width = available_width / self.column_count - gap
        self._title_height, self._tick_height = title_lines * LINE_HEIGHT + 0.06, tick_height
        max_label_width = _FIGURE_WIDTH - _LEGEND_HANDLE_WIDTH
        self._labels = [truncate_label(label, max_label_width) for label in legend]
        entry_width = _LEGEND_HANDLE_WIDTH + max(map(measure_text, self._labels), default=0)
        self._legend_columns = max(1, int(_FIGURE_WIDTH / entry_width))
        self._top = 0.16 * math.ceil(len(legend) / self._legend_columns) + 0.08
        self._max_grid_height = _MAX_FIGURE_HEIGHT - self._top - LINE_HEIGHT

    def split_rows[T](self, rows: Sequence[T], row_height: float) -> list[tuple[T, ...]]:
        """Split the labelled `rows` of a panel into batches that fit the height of one figure."""
        max_height = self._max_grid_height - self._title_height - self._tick_height
        return split_evenly(rows, int(max_height / row_height))

    def add_panels(self, height: float) -> list[Axes]:
        """Append figures that hold all panels with the given `height`, and return the panels."""
        row_height = self._title_height + height + self._tick_height
        rows = range(math.ceil(self._panel_count / self.column_count))
        panels: list[Axes] = []
        for page_rows in split_evenly(rows, int(self._max_grid_height / row_height)):
            total_height = self._top + len(page_rows) * row_height + LINE_HEIGHT
            figure = self._add_figure(total_height)
            count = min(len(page_rows) * self.column_count, self._panel_count - len(panels))
            for row, column in (divmod(index, self.column_count) for index in range(count)):
                x = self._left + column * (self.panel_width + self._gap)
                y = total_height - self._top - (row + 1) * row_height + self._tick_height
                size = self.panel_width / _FIGURE_WIDTH, height / total_height
                panels.append(figure.add_axes((x / _FIGURE_WIDTH, y / total_height, *size)))
        return panels

    def label_rows(self, panels: Sequence[Axes], labels: Sequence[str]) -> None:
        """Give each panel one row per label, from the top, with tick labels in the first column."""
        for index, panel in enumerate(panels):
            visible = [] if index % self.column_count else labels
            panel.set_yticks(range(len(visible)), visible)
            panel.set_ylim(len(labels) - 0.5, -0.5)
            panel.tick_params(axis="y", length=0)

    def _add_figure(self, height: float) -> Figure:
        self.figures.append(figure := Figure(figsize=(_FIGURE_WIDTH, height)))
        figure.supxlabel(self._x_label, fontsize=_FONT_SIZE, y=0.02 / height)
        if labels := self._labels:
            handles = [Line2D([], [], color=c, linewidth=3) for c in COLOURS[: len(labels)]]
            columns = self._legend_columns
            figure.legend(handles, labels, loc="upper left", ncols=columns, frameon=False)
        return figure


@cache
def measure_text(text: str) -> float:
    """Return the width of the longest line of `text`."""
    font, measure = FontProperties(size=_FONT_SIZE), text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in text.split("\n")) / 72


def measure_margin(labels: Sequence[str]) -> float:
    """Return the margin that the tick labels `labels` need."""
    return 0.1 + 1.05 * max(map(measure_text, labels))


def truncate_label(label: str, max_width: float) -> str:
    """Elide the middle of `label`, which keeps both the key and the value of a setting."""
    text = label = " ".join(label.split())
    length = len(label)
    while length > 1 and (width := measure_text(text)) > max_width:
        length = max(1, min(length - 1, int(length * max_width / width)))
        text = f"{label[: (length + 1) // 2]}…{label[len(label) - length // 2 :]}"
    return text


def wrap_settings(name: str, max_width: float, max_lines: int = 4) -> str:
    """Break the comma-separated settings in `name` into lines of at most `max_width`."""
    lines: list[str] = []
    for setting in name.split(", "):
        if len(lines) == max_lines or (
            lines and measure_text(f"{lines[-1]}, {setting}") <= max_width
        ):
            lines[-1] += f", {setting}"
        else:
            lines.append(setting)
    return "\n".join(truncate_label(line, max_width) for line in lines)
