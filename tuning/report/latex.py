"""Tables as LaTeX floats that fit the `article` class in one or two columns.

Lengths are in points, for `\\footnotesize` in a 10 pt document.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

from .intervals import Difference
from .tables import Cell, Estimate, Table, format_cell, split_evenly

_TEXT_WIDTH, _COLUMN_WIDTH = 345, 229
_MAX_NAME_WIDTH, _MAX_HEADER_WIDTH = 130, 45
_COLUMN_PADDING = 3
_MAX_LINES_PER_FLOAT, _RULE_LINES = 44, 2
# LaTeX fails with more than 52 floats that wait for a page, including the document's own.
_MAX_PENDING_FLOATS = 24
_CHARACTER_WIDTHS = {
    " ,.:;fijl": 2.9,
    "()Irst": 3.4,
    "0123456789/acegovxyz": 4.5,
    "Sbdhknpqu": 4.8,
    "+-=_w±": 6.7,
    "ABCDEFGHJKLNOPQRTUVXYZm": 7.2,
}
_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)


class _Box(NamedTuple):
    """LaTeX source with upper bounds on its typeset size."""

    source: str
    width: float
    line_count: int = 1


def to_latex(tables: Mapping[str, Table]) -> str:
    """Format each of `tables` under its label, for the booktabs package."""
    floats = [text for label, table in tables.items() for text in _format_table(table, label)]
    batches = batched(floats, _MAX_PENDING_FLOATS, strict=False)
    return "\\clearpage\n".join("\n".join(batch) for batch in batches)


def _format_table(table: Table, label: str) -> list[str]:
    """Format the first column and the numeric columns of `table` as floats.

    Columns that exceed the text width continue in another `tabular`, and rows that exceed the page
    height in another float, labelled `label`-2 and so on.
    """
    table = table.select_columns([0, *filter(table.is_numeric, range(1, len(table.header)))])
    name_title, *titles = table.header
    header = [_format_text(name_title), *(_format_header(title) for title in titles)]
    rows = [[_format_text(str(name)), *map(_format_number, cells)] for name, *cells in table.rows]
    floats = _split_by_height(_split_into_tabulars(header, rows), lambda box: box.line_count)
    caption = _escape_text(table.title)
    return [
        _format_float(tabulars, f"{caption} (continued).", f"{label}-{index + 1}")
        if index
        else _format_float(tabulars, f"{caption}.", label)
        for index, tabulars in enumerate(floats)
    ]


def _split_into_tabulars(header: list[_Box], rows: list[list[_Box]]) -> Iterator[_Box]:
    columns = zip(header, *rows, strict=True)
    name_width, *widths = (max(box.width for box in c) + 2 * _COLUMN_PADDING for c in columns)
    indices, available_width = range(1, len(header)), _TEXT_WIDTH - name_width
    # Use the fewest batches that all fit.
    batches = next(
        batches
        for size in range(len(indices), 0, -1)
        if (batches := split_evenly(indices, size))
        and (size == 1 or all(sum(widths[i - 1] for i in b) <= available_width for b in batches))
    )
    header_lines = max(box.line_count for box in header) + _RULE_LINES
    for row_batch in _split_by_height(rows, lambda row: row[0].line_count, header_lines):
        for batch in batches:
            title_line, *lines = (
                " & ".join(row[index].source for index in (0, *batch)) + r" \\"
                for row in (header, *row_batch)
            )
            source = [
                rf"\begin{{tabular}}{{l{'r' * len(batch)}}}",
                *(r"\toprule", title_line, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"),
            ]
            width = name_width + sum(widths[index - 1] for index in batch)
            line_count = header_lines + sum(row[0].line_count for row in row_batch)
            yield _Box("\n".join(source), width, line_count)


def _split_by_height[T](
    items: Iterable[T], count_lines: Callable[[T], int], reserved_lines: int = 0
) -> list[list[T]]:
    """Split `items` into consecutive batches that fit in one float with `reserved_lines`."""
    batches: list[list[T]] = []
    for item in items:
        if batches and sum(map(count_lines, (*batches[-1], item))) <= (
            _MAX_LINES_PER_FLOAT - reserved_lines
        ):
            batches[-1].append(item)
        else:
            batches.append([item])
    return batches


def _format_float(tabulars: Sequence[_Box], caption: str, label: str) -> str:
    environment = "table" if all(box.width <= _COLUMN_WIDTH for box in tabulars) else "table*"
    lines = [
        rf"\begin{{{environment}}}[tp]",
        # Without stretchable spaces, a caption with a long name would overfill a narrow column.
        rf"\sloppy\caption{{{caption}}}",
        rf"\label{{{label}}}",
        rf"\smallskip\centering\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_PADDING}pt}}",
        "\n\\par\\medskip\n".join(box.source for box in tabulars),
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _format_number(cell: Cell) -> _Box:
    if isinstance(cell, Estimate):
        mean, spread, is_bold = format_cell(cell), cell.deviation, False
    elif isinstance(cell, Difference) and cell.mean is not None:
        mean, spread, is_bold = f"{cell.mean:+z.1f}", cell.margin, bool(cell.sign)
    else:
        return _format_text(format_cell(cell))
    suffix = "" if spread is None else f"±{spread:.1f}"
    source = (rf"\mathbf{{{mean}}}" if is_bold else mean) + suffix.replace("±", r"{\pm}")
    return _Box(
        f"${source}$", _estimate_width(mean) * (1 + 0.15 * is_bold) + _estimate_width(suffix)
    )


def _format_header(title: str) -> _Box:
    return _format_text(title, _MAX_HEADER_WIDTH, r"\parbox[b]{%dpt}{\raggedleft\strut{}%s\strut}")


def _format_text(
    text: str,
    max_width: int = _MAX_NAME_WIDTH,
    template: str = r"\parbox[t]{%dpt}{\raggedright\strut{}%s\strut}",
) -> _Box:
    """Escape `text`, and wrap it in the paragraph box `template` if it may exceed `max_width`."""
    if (width := _estimate_width(text)) <= max_width:
        return _Box(text.translate(_ESCAPES), width)
    source = template % (max_width, _escape_text(text, max_width))
    # Ragged lines are about three quarters full.
    return _Box(source, max_width, math.ceil(width / (0.75 * max_width)))


def _escape_text(text: str, max_width: int = _MAX_NAME_WIDTH) -> str:
    """Escape `text`, and allow line breaks inside each word that is wider than `max_width`."""

    def escape_word(word: str) -> str:
        if _estimate_width(word) <= max_width:
            return word.translate(_ESCAPES)
        segments = re.findall(r"[^=+:._]*[=+:._]|[^=+:._]+", word)
        pieces = (p for s in segments for p in (s if _estimate_width(s) > max_width else [s]))
        return r"\allowbreak{}".join(piece.translate(_ESCAPES) for piece in pieces)

    return " ".join(map(escape_word, text.split()))


def _estimate_width(text: str) -> float:
    """Return an upper bound on the width of `text` in Computer Modern at 8 pt."""
    return sum(
        next((width for group, width in _CHARACTER_WIDTHS.items() if character in group), 9.0)
        for character in text
    )
