"""A table for a paper: a row for each method, and a column for each benchmark or label budget."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.data.readers.spreadsheet import write_csv
from harness.reports import latex
from harness.reports.cells import Scores
from harness.results import html, markdown
from harness.results.paired_statistics import Difference
from harness.results.published import QuotedResult, parse_figure
from harness.results.rendering import choose_decimal_count, format_value
from harness.utils.errors import build_unknown_name_error
from harness.utils.files import expand_user
from harness.utils.output_files import open_output

FORMAT_SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv"}
INCOMPARABLE_MARK = "†"
MISSING_CELL = "–"


@dataclass(frozen=True)
class Column:
    task: str
    """The benchmark, with whatever distinguishes it from the table's others."""
    metric: str
    is_lower_better: bool


@dataclass(frozen=True)
class Cell:
    scores: Scores
    is_best: bool
    difference: Difference | None
    is_difference_comparable: bool
    settings: dict[str, Any]


@dataclass(frozen=True)
class Row:
    method: str
    title: str
    """`method`, with its marks."""
    settings: dict[str, Any]
    """The value in each setting column."""
    cells: list[Cell | None]
    tuning_trials: int | None
    has_random_weights: bool
    is_baseline: bool
    template_count: int = 0
    """The most prompt templates that one of its runs averages for each class name."""


@dataclass(frozen=True)
class QuotedRow:
    result: QuotedResult
    figures: list[str | None]


@dataclass(frozen=True, repr=False)
class ScoreTable:
    """What `harness.build_table` returns. It displays as a table in a notebook, and prints as Markdown."""

    caption: str
    setting_names: list[str]
    columns: list[Column]
    rows: list[Row]
    is_validation: bool
    notes: list[str] = field(default_factory=list)
    quoted_rows: list[QuotedRow] = field(default_factory=list)

    def render(self, format: str = "markdown") -> str:
        """The table as `markdown`, `latex` or `csv`."""
        if format == "markdown":
            return self._repr_markdown_()
        if format == "latex":
            return latex.render_table(self.caption, self._build_header(), self._build_sections(), self.notes)
        if format == "csv":
            return self._encode_csv().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        raise build_unknown_name_error("table format", format, FORMAT_SUFFIXES.values())

    def save(self, path: str | Path, format: str | None = None) -> Path:
        """Write the table, by default in the format of the suffix. Only an unedited earlier table is replaced."""
        path = expand_user(path)
        format = format or FORMAT_SUFFIXES.get(path.suffix.lower(), "markdown")
        content = self._encode_csv() if format == "csv" else f"{self.render(format)}\n".encode()
        with open_output(path, "table", "--output") as file:
            file.write(content)
        return path

    def to_json(self) -> dict[str, Any]:
        def encode_cell(cell: Cell) -> dict[str, Any]:
            return {
                "mean": cell.scores.mean,
                "std": cell.scores.std,
                "seeds": list(cell.scores.by_seed),
                "values": list(cell.scores.by_seed.values()),
                "is_comparable": cell.scores.is_comparable,
                "is_best": cell.is_best,
                "difference": cell.difference and asdict(cell.difference),
                "settings": cell.settings,
            }

        return {
            "is_validation": self.is_validation,
            "columns": list(map(asdict, self.columns)),
            "rows": [vars(row) | {"cells": [cell and encode_cell(cell) for cell in row.cells]} for row in self.rows],
            "quoted_rows": [
                row.result.model_dump(include={"method", "source", "note"}) | {"figures": row.figures}
                for row in self.quoted_rows
            ],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return self._repr_markdown_()

    def _repr_markdown_(self) -> str:
        rows = [
            [f"**{markdown.escape(text)}**" if is_bold else markdown.escape(text) for text, is_bold in row]
            for section in self._build_sections()
            for row in section
        ]
        grid = markdown.render_rows(list(map(markdown.escape, self._build_flat_header())), rows)
        return "\n\n".join([markdown.escape(self.caption), grid, *map(markdown.escape, self.notes)])

    def _repr_html_(self) -> str:
        rows = [
            [html.Bold(text) if is_bold else text for text, is_bold in row]
            for section in self._build_sections()
            for row in section
        ]
        return html.render_table(self.caption, self._build_flat_header(), rows, self.notes)

    @property
    def _has_baseline(self) -> bool:
        return any(row.is_baseline for row in self.rows)

    def _build_header(self) -> list[tuple[str, str]]:
        """Each column's task, which is empty for the method and its settings, and its name."""
        header = [("", name) for name in ["Method", *self.setting_names]]
        has_one_metric = len({column.metric for column in self.columns}) == 1
        for column in self.columns:
            header += [(column.task, column.metric + " ↓" * column.is_lower_better)]
            header += [(column.task, "Δ" if has_one_metric else f"Δ {column.metric}")] * self._has_baseline
        return header

    def _build_flat_header(self) -> list[str]:
        return [f"{task}: {name}" if task else name for task, name in self._build_header()]

    def _build_sections(self) -> list[list[list[tuple[str, bool]]]]:
        """The measured rows, then any quoted rows. A cell is its text, and whether it is bold."""
        decimal_counts = [
            choose_decimal_count(value for cell in cells if cell for value in cell.scores.by_seed.values())
            for cells in zip(*(row.cells for row in self.rows), strict=True)
        ]
        measured_rows = []
        for row in self.rows:
            texts = [(row.title, False), *((format_value(row.settings[name]), False) for name in self.setting_names)]
            for cell, decimal_count in zip(row.cells, decimal_counts, strict=True):
                texts += [(_format_scores(cell.scores, decimal_count), cell.is_best) if cell else (MISSING_CELL, False)]
                if self._has_baseline:
                    texts += [
                        ("baseline" if cell and row.is_baseline else _format_difference(cell, decimal_count), False)
                    ]
            measured_rows.append(texts)
        quoted_rows = []
        for number, quoted_row in enumerate(self.quoted_rows, 1):
            quoted_texts = [f"{quoted_row.result.method} (quoted [{number}])", *[""] * len(self.setting_names)]
            for figure in quoted_row.figures:
                quoted_texts += [figure or MISSING_CELL, *[""] * self._has_baseline]
            quoted_rows.append([(text, False) for text in quoted_texts])
        return [section for section in (measured_rows, quoted_rows) if section]

    def _encode_csv(self) -> bytes:
        statistics = ["mean", "std", "seed_count", "is_comparable", "is_best"]
        statistics += ["difference", "difference_low", "difference_high", "difference_seed_count"] * self._has_baseline
        header = ["method", *self.setting_names, "tuning_trials", "has_random_weights"]
        has_templates = any(row.template_count > 1 for row in self.rows)
        header += ["template_count"] * has_templates
        header += ["is_baseline"] * self._has_baseline + ["quoted_from"] * bool(self.quoted_rows)
        prefix = "validation " * self.is_validation
        header += [f"{column.task}: {prefix}{column.metric} {name}" for column in self.columns for name in statistics]

        def pad_values(values: list[Any]) -> list[Any]:
            rounded = [round(value, 6) if isinstance(value, float) else value for value in values]
            return [*rounded, *[None] * len(statistics)][: len(statistics)]

        lines = []
        for row in self.rows:
            line: list[Any] = [row.method, *(row.settings[name] for name in self.setting_names)]
            line += [row.tuning_trials, row.has_random_weights] + [row.template_count] * has_templates
            line += [row.is_baseline] * self._has_baseline + [None] * bool(self.quoted_rows)
            lines.append(line + [value for cell in row.cells for value in pad_values(_list_statistics(cell))])
        for quoted_row in self.quoted_rows:
            result = quoted_row.result
            line = [
                f"{result.method} (quoted)",
                *[None] * (len(self.setting_names) + 2 + has_templates + self._has_baseline),
            ]
            line += [result.describe_source()]
            for figure in quoted_row.figures:
                line += pad_values([*parse_figure(figure), None, False, False] if figure else [])
            lines.append(line)
        write_csv(file := io.BytesIO(), header, lines)
        return file.getvalue()


def _list_statistics(cell: Cell | None) -> list[Any]:
    if cell is None:
        return []
    values = [cell.scores.mean, cell.scores.std, len(cell.scores.by_seed), cell.scores.is_comparable, cell.is_best]
    difference = cell.difference
    return values + ([difference.mean, difference.low, difference.high, len(difference.seeds)] if difference else [])


def _format_scores(scores: Scores, decimal_count: int) -> str:
    text = f"{scores.mean:z.{decimal_count}f}" + ("" if (std := scores.std) is None else f" ± {std:.{decimal_count}f}")
    return _use_minus_sign(text) + _format_mark(scores.is_comparable, len(scores.by_seed))


def _format_difference(cell: Cell | None, decimal_count: int) -> str:
    if cell is None or (difference := cell.difference) is None:
        return MISSING_CELL
    interval = (
        ""
        if difference.low is None
        else f" [{difference.low:+.{decimal_count}f}, {difference.high:+.{decimal_count}f}]"
    )
    mark = _format_mark(cell.is_difference_comparable, len(difference.seeds))
    return _use_minus_sign(f"{difference.mean:+z.{decimal_count}f}{interval}") + mark


def _use_minus_sign(text: str) -> str:
    return text.replace("-", "\N{MINUS SIGN}")


def _format_mark(is_comparable: bool, seed_count: int) -> str:
    return "" if is_comparable else f" {INCOMPARABLE_MARK}(n={seed_count})"
