"""`harness table`, `build_table`, `load_results_frame`, and the display in a notebook."""

import csv
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import harness
from harness.results import rendering
from support import NearestMean
from synthetic_records import build_record, build_row, write_records

HOSTILE_NAMES = [r"[a] _&%#${}~^\<>|", '*b -- `c` "d"', "café αΩ 猫 ą\nx", "=1+1"]


def parse_markdown(text):
    """The rows of the table, as dictionaries."""
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    header, *rows = [[cell.strip().replace("\\", "") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in rows]


def tabulate_rows(*rows, **options):
    text = harness.build_table([record for row in rows for record in row], **options).render()
    return [list(row.values()) for row in parse_markdown(text)], text


@pytest.fixture
def results(tmp_path):
    return write_records(
        tmp_path / "results",
        build_row("base", (50, 60, 70), shots=2),
        build_row("mine", (51, 63, 75), shots=2),
        build_row("base", (80, 81, 82), shots=16),
        build_row("mine", (70, 70, 70), shots=16),
        build_row("mine", (11, 12, 13), shots=2, validation=True),
    )


def test_methods_go_down_and_budgets_across_with_the_best_in_bold(run_cli, results):
    assert parse_markdown(run_cli("table results").out) == [
        {
            "Method": "base",
            "digits, 2 shots: accuracy": "60.00 ± 10.00",
            "digits, 16 shots: accuracy": "**81.00 ± 1.00**",
        },
        {
            "Method": "mine",
            "digits, 2 shots: accuracy": "**63.00 ± 12.00**",
            "digits, 16 shots: accuracy": "70.00 ± 0.00",
        },
    ]


def test_paired_difference_has_a_t_interval(run_cli, results):
    # The differences are 1, 3 and 5: mean 3 and deviation 2. t(0.975, 2) = 4.3027, so the margin is 4.3027 * 2 / √3.
    table = run_cli("table results --shots 2 --baseline base --json").json
    assert table["rows"][1]["cells"][0]["difference"] == {
        "mean": 3,
        "low": pytest.approx(3 - 4.9683, abs=1e-4),
        "high": pytest.approx(3 + 4.9683, abs=1e-4),
        "seeds": [0, 1, 2],
    }
    rows = parse_markdown(run_cli("table results --shots 2 --baseline base").out)
    assert [row["digits, 2 shots: Δ"] for row in rows] == ["baseline", "+3.00 [−1.97, +7.97]"]


def test_filters_and_validation_select_records(run_cli, results):
    [row] = parse_markdown(run_cli("table results --method m* --seed 0 --seed 2 --shots 2 --benchmark dig*").out)
    assert list(row.values()) == ["mine", "63.00 ± 16.97"]
    output = run_cli("table results --validation").out
    assert output.startswith("Validation scores")
    assert [list(row.values()) for row in parse_markdown(output)] == [["mine", "12.00 ± 1.00"]]
    assert "validation accuracy mean" in run_cli("table results --validation --format csv").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "is not a directory"),
        (".", "holds no valid record"),
        ("results --method mien", "Did you mean: mine?"),
        ("results --shots 3", "Choose from: 16, 2"),
        ("results --metric acuracy", "Did you mean: accuracy?"),
        ("results --baseline other", "Unknown baseline"),
        ("results --validation --method base", "only test scores"),
        ("results --validation --quoted", "cannot be combined with"),
        ("held_out", "Pass --validation"),
    ],
)
def test_bad_input_exits_with_2(run_cli, results, tmp_path, arguments, message):
    write_records(tmp_path / "held_out", build_row("a", (50,), validation=True))
    outcome = run_cli("table", arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_edited_record_is_not_tabulated(run_cli, results):
    build_record("edited", 0, 50, shots=2, metrics={"accuracy": 99.0}).write(results)
    outcome = run_cli("table results")
    assert "edited" not in outcome.out
    assert "accuracy is 99.0" in outcome.err
    records = harness.read_records(results)
    assert "edited" not in harness.build_table(records).render() + records._repr_html_()
    assert set(harness.load_results_frame(results).method) == {"base", "mine"}


def test_varied_setting_becomes_a_column_and_the_unchanged_row_is_the_baseline():
    rows = [build_row("a", (50, 52), changed={"threshold": 0.5}), build_row("a", (60, 63))]
    assert tabulate_rows(*rows, baseline="a")[0] == [
        ["a", "0.5", "51.00 ± 1.41", "−10.50 [−16.85, −4.15]"],
        ["a", "0.95", "**61.50 ± 2.12**", "baseline"],
    ]
    assert tabulate_rows(*rows, baseline="a,threshold=0.5")[0][0][-1] == "baseline"
    with pytest.raises(harness.InputError, match=r"'a, threshold=0\.5', 'a, threshold=0\.7'"):
        tabulate_rows(rows[0], build_row("a", (1, 2), changed={"threshold": 0.7}), baseline="a")


def test_added_setting_that_a_record_omits_is_shown_as_default():
    rows, _ = tabulate_rows(build_row("a", (50,)), build_row("a", (60,), changed={"smoothing": 0.1}))
    assert rows == [["a", "0.1", "**60.00**"], ["a", "default", "50.00"]]


def test_settings_that_differ_only_between_benchmarks_share_a_row():
    rows, text = tabulate_rows(
        build_row("a", (10,), benchmark="one", settings={"threshold": 0.95, "steps": 1}),
        build_row("a", (20,), benchmark="two", settings={"threshold": 0.8, "steps": 2}, preset="short"),
        build_row("a", (30,), benchmark="one", changed={"threshold": 0.6}, tuning_trials=20),
        build_row("a", (40,), benchmark="two", changed={"threshold": 0.7}, tuning_trials=20, preset="short"),
    )
    assert rows == [["a", "10.00", "20.00"], ["a (tuned, 20 trials)", "**30.00**", "**40.00**"]]
    assert "preset quick, threshold=0.6 (one, 4 shots); preset short, threshold=0.7 (two, 4 shots)" in text


def test_ablation_of_a_setting_whose_default_depends_on_the_benchmark():
    rows = [
        build_row("a", (accuracy,), benchmark=benchmark, changed=changed, settings={"threshold": default} | changed)
        for benchmark, default in {"one": 0.95, "two": 0.8}.items()
        for accuracy, changed in [(10, {"threshold": 0.5}), (20, {})]
    ]
    assert [row[1] for row in tabulate_rows(*rows)[0]] == ["0.5", "0.95 / 0.8"]


def test_presets_and_code_revisions_get_their_own_rows():
    rows, _ = tabulate_rows(
        build_row("a", (10,), package="plugin", source_hash="1" * 32),
        build_row("a", (20,), package="plugin", source_hash="2" * 32),
        build_row("a", (30,), package="plugin", source_hash="2" * 32, preset="paper", settings={"steps": 9}),
    )
    assert [(row[1], row[2][:6], row[3]) for row in rows] == [
        ("paper", "222222", "**30.00**"),
        ("quick", "111111", "10.00"),
        ("quick", "222222", "20.00"),
    ]


def test_incomparable_cells_are_marked_and_never_bold():
    rows, text = tabulate_rows(
        build_row("a", (50, 50, 50, 0)),
        build_row("aborted", (99,)),
        build_row("b", (40, 41, 42)),
        build_row("c", (98, 98, 98), weights={"ViT": None}),
    )
    assert rows == [
        ["a", "**50.00 ± 0.00**"],
        ["aborted", "99.00 †(n=1)"],
        ["b", "41.00 ± 1.00"],
        ["c (random weights)", "98.00 ± 0.00 †(n=3)"],
    ]
    assert "Compared on seeds 0, 1, 2, without seed 3" in text


def test_other_fingerprint_gets_its_own_column():
    record = build_record("b", 0, 60)
    other_split = record.model_copy(update={"split": record.split.model_copy(update={"fingerprint": "other"})})
    assert tabulate_rows(build_row("a", (50,)), [other_split])[0] == [["a", "50.00", "–"], ["b", "–", "60.00"]]


def test_lower_is_better_metric_and_metric_of_some_seeds():
    def build_records(method, errors):
        fields = {"protocol": "uninstalled", "lower_is_better": ["error"]}
        return [
            build_record(method, seed, 50, metrics={"accuracy": 50} | ({"error": error} if error else {}), **fields)
            for seed, error in enumerate(errors)
        ]

    rows, text = tabulate_rows(
        build_records("a", (3, 3)), build_records("b", (90, 90)), build_records("c", (1, None)), metric="error"
    )
    assert [row[1] for row in rows] == ["**3.00 ± 0.00**", "90.00 ± 0.00", "1.00 †(n=1)"]
    assert "error ↓" in text


def test_quoted_figures_come_on_request_and_only_for_their_budget(run_cli, tmp_path):
    rows = [build_row(name, (10, 11), benchmark="cifar10-40", shots=shots) for name in "ab" for shots in (4, 8)]
    write_records(tmp_path / "results", *rows)
    assert "86.19" not in run_cli("table").out
    output = run_cli("table --quoted").out
    assert list(parse_markdown(output)[2].values()) == ["FixMatch (quoted [1])", "86.19 ± 3.37", "–"]
    assert "Sohn et al." in output
    row = list(csv.DictReader(io.StringIO(run_cli("table --quoted --format csv").out)))[2]
    assert (row["method"], row["cifar10-40, 4 shots: accuracy mean"]) == ("FixMatch (quoted)", "86.19")


def test_csv_keeps_numbers_as_numbers_and_formulas_as_text(run_cli, tmp_path):
    write_records(
        tmp_path / "results", build_row("=1+1", (50, 53), changed={"threshold": -0.5}), build_row("b", (60, 61))
    )
    assert run_cli("table --baseline b --output table.csv").out == "table.csv\n"
    row, _ = csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text("utf-8-sig")))
    assert (row["method"], row["threshold"]) == ("'=1+1", "-0.5")
    assert (row["digits: accuracy mean"], row["digits: accuracy difference"]) == ("51.5", "-9.0")


def test_output_replaces_only_an_unedited_table(run_cli, results, tmp_path):
    assert [run_cli("table --output out.tex", options).code for options in ("", "--shots 2")] == [0, 0]
    assert r"\textbf{63.00 $\pm$ 12.00}" in (tmp_path / "out.tex").read_text()
    (tmp_path / "out.tex").write_text("edited")
    assert run_cli("table --output out.tex").code == 2
    assert (tmp_path / "out.tex").read_text() == "edited"


@pytest.fixture
def hostile_table():
    records = [
        record
        for name in HOSTILE_NAMES
        for value in ("50%_#", "é")
        for record in build_row(name, (50, 53), benchmark=HOSTILE_NAMES[0], changed={"a_b": value})
    ]
    return harness.build_table([*records, *build_row("base", (1, 2), benchmark=HOSTILE_NAMES[0])], baseline="base")


def test_latex_escapes_user_text(hostile_table):
    text = hostile_table.render("latex")
    assert text.isascii()
    assert r"  {[}a{]} \_\&\%\#\$\{\}\textasciitilde{}\textasciicircum{}\textbackslash{}\textless{}" in text
    assert "  {*}b -{}- " in text
    assert r"caf\'{e} $\alpha$$\Omega$ {[U+732B]}" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_compiles(hostile_table, tmp_path):
    hostile_table.save(tmp_path / "table.tex")
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout


def test_frame_has_one_row_for_each_run(results, tmp_path):
    build_record("mine", 0, 99, shots=2, attempt=2, tuning_trials=5).write(results)
    frame = harness.load_results_frame(results)
    assert len(frame) == 16
    selected = frame.query("attempt == 1 and not validation and shots == 2")
    assert selected.groupby("method")["metrics.accuracy"].mean().to_dict() == {"base": 60, "mine": 63}
    assert set(frame["settings.threshold"]) == {0.95}
    assert frame.tuning_trials.dropna().tolist() == [5]
    assert harness.load_results_frame(tmp_path).dtypes.equals(frame.dtypes[:-3])


def test_results_display_as_escaped_html(tmp_path):
    class Marked(NearestMean):
        name = "<i>a</i> & b"

    records = harness.evaluate("ssl", Marked, seed=0, results=tmp_path)
    assert isinstance(records, list)
    for value in (records, records[0], harness.read_records(tmp_path), harness.build_table(records)):
        root = ElementTree.fromstring(value._repr_html_())
        assert f"{records[0].score:.2f}" in [cell.text for cell in root.iter("td")]
        assert Marked.name in "".join(root.itertext())


def test_changed_split_is_named_and_gets_no_quoted_figure():
    def build_records(**settings):
        definition = build_record("a", 0, 50).definition.model_copy(update={"settings": settings})
        return build_row("a", (10, 11), benchmark="cifar10-40", definition=definition)

    assert harness.build_table(build_records(shots=4), quoted=True).quoted_rows
    table = harness.build_table(build_records(share=0.5), quoted=True)
    assert (table.columns[0].task, table.quoted_rows) == ("cifar10-40, share=0.5", [])
    assert "cifar10-40 with share=0.5 (" in rendering.render_tables(build_records(share=0.5))


def test_small_metric_keeps_its_digits():
    def build_records(method, values):
        fields = {"protocol": "uninstalled", "headline": "loss", "lower_is_better": ["loss"]}
        return [build_record(method, seed, 50, metrics={"loss": value}, **fields) for seed, value in enumerate(values)]

    first, second = build_records("a", (0.0011, 0.0013)), build_records("b", (0.0031, 0.0033))
    rows, _ = tabulate_rows(first, second, baseline="b")
    assert rows == [["a", "**0.0012 ± 0.0001**", "−0.0020"], ["b", "0.0032 ± 0.0001", "baseline"]]
    assert "0.0012 ± 0.0001" in rendering.render_tables(first + second)
