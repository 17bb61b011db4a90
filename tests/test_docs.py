"""The docs' Python examples run, their commands parse, and their links resolve."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import harness
from harness import cli
from harness.results.rendering import format_mean_std

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


TUTORIAL_BLOCKS = extract_code_blocks(ROOT / "docs" / "plugins.md", "python")


@pytest.mark.parametrize(
    ("index", "options"), [(0, ""), (1, "--set steps=150 --set image_size=8 --set unlabeled_ratio=1"), (2, "")]
)
def test_tutorial_method_passes_the_contract_checks_and_learns(run_cli, tmp_path, index, options):
    (tmp_path / "snippet.py").write_text(TUTORIAL_BLOCKS[index])
    assert run_cli("check --small --method snippet.py").code == 0
    [record] = run_cli("evaluate --protocol ssl --seed 0 --json --method snippet.py", options).json
    assert record["metrics"]["accuracy"] > 40


def test_tutorial_plugin_runs(run_cli, install_plugin):
    assert len(TUTORIAL_BLOCKS) == 4
    install_plugin("snippet", TUTORIAL_BLOCKS[3])
    [record] = run_cli(
        "evaluate --protocol noisy --seed 0 --json --method supervised --preset quick --set steps=60"
    ).json
    assert record["split"]["counts"] == {"labeled": 40, "unlabeled": 0, "test": 20}
    assert record["metrics"]["error"] < 50
    assert "error" in record["lower_is_better"]
    assert "10 labeled images are given another class" in run_cli("split --protocol noisy --seed 0").out


def test_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [example] = extract_code_blocks(ROOT / "docs" / "commands.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.endswith(f"{list('0123456789')}\n")


@every_page
def test_documented_command_options_exist(page):
    for line in "\n".join(extract_code_blocks(page, "bash")).replace("\\\n", "").splitlines():
        for text in re.findall(r"(?:^|/)harness ([^&|#]*)", line):
            command, arguments = typer.main.get_command(cli.app), shlex.split(text)
            while hasattr(command, "commands") and arguments[0] != "--help":
                command = command.commands[arguments.pop(0)]
            known_options = {"--help", *(name for option in command.params for name in option.opts)}
            assert {argument for argument in arguments if argument.startswith("--")} <= known_options, line


@every_page
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)#]+)", prose):
        assert link.startswith("https://") or (page.parent / link).exists(), link


def parse_reproduction_rows(heading):
    section = (ROOT / "docs" / "reproduction.md").read_text("utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\S+)` \| `(\w+)` \| `(\w+)` \|(.*)\|(.*)\|(.*)\|(.*)\|$", section, re.MULTILINE)


def test_small_run_table_matches_the_leaderboard_records():
    rows = parse_reproduction_rows("From scratch, on a CPU")
    assert len(rows) == 5
    records = harness.read_records(ROOT / "leaderboard" / "results")
    small_records = [record for record in records if record.settings.get("network") == "wrn-10-2" and record.seed == 0]
    for benchmark, method, metric, _, measured, baseline, _ in rows:
        for name, cell in (method, measured), ("supervised", baseline):
            matching_records = [
                record for record in small_records if (record.benchmark, record.method) == (benchmark, name)
            ]
            assert cell.strip() in [f"{record.metrics[metric]:.2f}" for record in matching_records]


def test_reproduction_table_matches_the_leaderboard_records():
    rows = parse_reproduction_rows("Measured")
    assert len(rows) == 9
    records = [record for record in harness.read_records(ROOT / "leaderboard" / "results") if record.paper_settings]
    for benchmark, method, metric, published, jpeg, difference, lossless in rows:
        for suffix, cell in ("@jpeg75", jpeg), ("", lossless):
            matching_records = [
                record for record in records if (record.benchmark, record.method) == (benchmark + suffix, method)
            ]
            scores = [record.metrics[metric] for record in matching_records if record.attempt == 1]
            assert cell.strip() == (format_mean_std(scores).removesuffix(" ± 0.00") or "not run")
        if difference.strip():
            expected_difference = float(jpeg.split()[0]) - float(published.split()[0])
            assert float(difference.replace("\N{MINUS SIGN}", "-")) == pytest.approx(expected_difference, abs=0.051)
