"""LaTeX tables that compile with `booktabs` alone, under any engine and font encoding.

pylatexenc is not used, because its commands for many letters need further packages.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from harness.results.markdown import escape_control_characters

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "_&%#${}"},
    # After `\\` or a rule, these would start an argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': "{''}",
    **{"–": "{--}", "—": "{---}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "…": r"\ldots{}"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}", "ı": r"\i{}"},
    **{"ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "†": r"$^\dagger$", "↓": r"$\downarrow$", "°": r"$^\circ$"},
    **{"≤": r"$\leq$", "≥": r"$\geq$", "→": r"$\rightarrow$", "µ": r"$\mu$"},
    **{character: f"$^{digit}$" for digit, character in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{
        character: f"$\\{unicodedata.name(character).split()[-1].lower().replace('lamda', 'lambda')}$"
        for character in "αβγδεζηθικλμνξπρστυφχψω"
    },
    **{
        character: f"$\\{unicodedata.name(character).split()[-1].title().replace('Lamda', 'Lambda')}$"
        for character in "ΓΔΘΛΞΠΣΥΦΨΩ"
    },
}
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)


def escape(text: str) -> str:
    """LaTeX that shows `text`. A character that the default fonts lack is shown as its code point."""
    characters = unicodedata.normalize("NFC", escape_control_characters(text))
    # Two hyphens would become a dash.
    return "{}".join("".join(map(_escape_character, part)) for part in re.split(r"(?<=-)(?=-)", characters))


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS or character.isascii():
        return _REPLACEMENTS.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if not (letter.isascii() and letter.isalpha() and set(accents) <= _ACCENT_COMMANDS.keys()):
        return f"{{[U+{ord(character):04X}]}}"
    for accent in accents:
        letter = f"\\{_ACCENT_COMMANDS[accent]}{{{letter}}}"
    return letter


def render_table(
    caption: str,
    header: Sequence[tuple[str, str]],
    sections: Sequence[Sequence[Sequence[tuple[str, bool]]]],
    notes: Sequence[str],
) -> str:
    """`header` holds each column's group, if any, and its name. A cell holds its text and whether it is bold."""
    group_cells, rules, start = [], [], 1
    for group, members in groupby(group for group, _ in header):
        count = len(list(members))
        group_cells += [rf"\multicolumn{{{count}}}{{c}}{{{escape(group)}}}"] if group else [""] * count
        rules += [rf"\cmidrule(lr){{{start}-{start + count - 1}}}"] * bool(group)
        start += count
    lines = [r"\toprule", _join_cells(group_cells), " ".join(rules), _join_cells([escape(name) for _, name in header])]
    for section in sections:
        lines += [r"\midrule", *(_join_cells([_render_cell(*cell) for cell in row]) for row in section)]
    alignment = "l" + "c" * (len(header) - 1)
    return "\n".join(
        [
            r"% Requires \usepackage{booktabs}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(caption)}}}",
            r"\smallskip\small",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(f"  {line}" for line in [*lines, r"\bottomrule"]),
            r"\end{tabular}",
            r"\par\smallskip\footnotesize\raggedright",
            *(rf"{escape(note)}\par" for note in notes),
            r"\end{table}",
        ]
    )


def _render_cell(text: str, is_bold: bool) -> str:
    return rf"\textbf{{{escape(text)}}}" if is_bold else escape(text)


def _join_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
