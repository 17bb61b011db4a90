"""HTML tables for notebooks. All text is escaped."""

from collections.abc import Iterable
from html import escape


class Bold(str):
    """A cell's text, to be shown in bold."""


def render_table(caption: str, header: Iterable[str], rows: Iterable[Iterable[str]], notes: Iterable[str] = ()) -> str:
    def render_row(tag: str, cells: Iterable[str]) -> str:
        texts = (f"<b>{escape(text)}</b>" if isinstance(text, Bold) else escape(text) for text in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    # These classes stop Jupyter's MathJax from typesetting text between dollar signs.
    return "\n".join(
        [
            '<div class="tex2jax_ignore mathjax_ignore">',
            f"<p>{escape(caption)}</p>",
            f"<table><thead>{render_row('th', header)}</thead><tbody>",
            *(render_row("td", row) for row in rows),
            "</tbody></table>",
            *(f"<p><small>{escape(note)}</small></p>" for note in notes),
            "</div>",
        ]
    )
