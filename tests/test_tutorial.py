"""docs/tutorial.md, run from its own code blocks."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from test_docs import ROOT, extract_code_blocks

PAGE = ROOT / "docs" / "tutorial.md"
METHODS = ["fixmatch", "freematch", "my_match"]


@pytest.mark.parametrize(
    ("step_count", "min_accuracy"), [(2, 0), pytest.param(300, 85, marks=pytest.mark.slow)], ids=["shortened", "full"]
)
def test_tutorial_ends_with_a_table_and_figures(run_cli, install_plugin, monkeypatch, step_count, min_accuracy):
    script = "".join(extract_code_blocks(PAGE, "bash")).replace("\\\n", "").replace("steps=300", f"steps={step_count}")
    create, install, *commands = map(shlex.split, script.splitlines())
    assert run_cli(*create[1:]).code == 0
    # Stands in for pip, which tests/test_installation.py runs.
    source_directory = Path(install[-1], "src").absolute()
    [source] = extract_code_blocks(PAGE, "python")
    (source_directory / "my_match.py").write_text(source)
    monkeypatch.syspath_prepend(source_directory)
    monkeypatch.delitem(sys.modules, "my_match", raising=False)
    install_plugin("tutorial_plugin", (source_directory / "my_match_plugin.py").read_text())

    for _, *arguments in commands:
        outcome = run_cli(*arguments)
        assert outcome.code == 0, outcome.out + outcome.err

    runs = harness.load_results_frame("results")
    assert runs.query("validation")["method"].value_counts().to_dict() == dict.fromkeys(METHODS, 3)
    test_runs = runs.query("not validation and tuning_trials == 3")
    assert test_runs.groupby("method")["seed"].agg(sorted).to_dict() == {name: [0, 1, 2, 3, 4] for name in METHODS}
    table = Path("table.tex").read_text("utf-8")
    for method, scores in test_runs.groupby("method")["score"]:
        [row] = (line for line in table.splitlines() if line.startswith("  " + method.replace("_", r"\_")))
        assert f"{scores.mean():.2f}" in row
        assert scores.mean() > min_accuracy
    assert [path.read_bytes()[:4] for path in Path("results/plots").glob("*.pdf")] == [b"%PDF"] * 2
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table.tex}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", document], check=True, stdin=subprocess.DEVNULL)
