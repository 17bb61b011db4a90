"""`harness plot` and `build_figures`."""

import statistics
from xml.etree import ElementTree

import matplotlib
import pytest

import harness
from harness.results.bundled_records import read_bundled_records
from support import NearestMean, SimulatedInterrupt, interrupt_training
from synthetic_records import build_record, build_row, write_records


def get_band_range(axes):
    values = axes.collections[0].get_paths()[0].vertices[:, 1]
    return values.min(), values.max()


def test_default_writes_every_possible_plot_and_replaces_only_its_own(run_cli, tmp_path):
    rows = build_row("a", (50, 60), shots=2), build_row("a", (70, 80), shots=8, curves={})
    write_records(tmp_path / "results", *rows, build_row("a", (1, 2), validation=True))
    parameters = dict(matplotlib.rcParams)
    names = ["curves-ssl-digits-2-shots", "recall-ssl-digits-2-shots", "recall-ssl-digits-8-shots"]
    paths = run_cli("plot results").out.split()
    assert paths == [f"results/plots/{name}.png" for name in [*names, "budget-ssl-digits-accuracy"]]
    assert all((tmp_path / path).read_bytes().startswith(b"\x89PNG") for path in paths)
    assert dict(matplotlib.rcParams) == parameters
    assert run_cli("plot results --kind budget --json").json == paths[-1:]
    (tmp_path / paths[-1]).write_text("edited")
    assert run_cli("plot results --kind budget").code == 2
    assert (tmp_path / paths[-1]).read_text() == "edited"


def test_names_stay_text_in_vector_formats(tmp_path):
    records = build_row("_a $x^$", (50, 60), classes=["$5 or $10", r"$\b$"], benchmark="../$y$", validation=True)
    options = {"kind": "recall", "validation": True, "output": tmp_path}
    [path] = harness.plot_results(records, format="svg", **options)
    assert path == tmp_path / "recall-ssl-y-4-shots-validation.svg"
    assert {"_a $x^$", "$5 or $10", r"$\b$"} <= set(ElementTree.parse(path).getroot().itertext())
    assert harness.plot_results(records, format="pdf", **options)[0].read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kind budget", "two or more label budgets"),
        ("--kind curve", "Did you mean: curves?"),
        ("--curve los", "Did you mean: loss?"),
        ("--output figure.pdf", "takes a directory"),
    ],
)
def test_bad_input_exits_with_2(run_cli, tmp_path, options, message):
    write_records(tmp_path / "results", build_row("a", (50,)))
    outcome = run_cli("plot", options)
    assert outcome.code == 2
    assert message in outcome.err


def test_curves_are_drawn_at_their_steps_after_a_resumption(tmp_path):
    class Logging(NearestMean):
        def fit(self, task):
            super().fit(task)
            for step in harness.steps(103):
                step.log(seed=task.seed, **({"late": 1} if step.index >= 99 else {}))

    options = {"seed": [0, 2], "results": tmp_path, "checkpoint_seconds": 0}
    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", Logging, **options)
    records = harness.evaluate("ssl", Logging, **options | {"checkpoint_seconds": 1000})
    [figure] = harness.build_figures(records, kind="curves").values()
    seed_axes, late_axes = figure.axes
    assert seed_axes.lines[0].get_xydata().tolist() == [[step, 1] for step in [*range(3, 103, 3), 103]]
    assert get_band_range(seed_axes) == pytest.approx((1 - 2**0.5, 1 + 2**0.5))
    assert late_axes.lines[0].get_xdata().tolist() == [102, 103]


def test_curves_without_steps_are_drawn_against_progress():
    record = build_record("a", 0, 50, curves={"train": {"loss": [4, 3, 2, 1]}})
    [[axes]] = (figure.axes for figure in harness.build_figures(record, kind="curves").values())
    assert (axes.get_xlabel(), axes.lines[0].get_xdata().tolist()) == ("Progress (%)", [25, 50, 75, 100])


def test_budget_joins_benchmarks_of_one_data_set():
    records = build_row("a", (80, 84), shots=25, benchmark="large") + build_row("a", (50, 60), benchmark="small")
    [[axes]] = (figure.axes for figure in harness.build_figures(records, kind="budget").values())
    assert axes.lines[0].get_xydata().tolist() == [[4, 55], [25, 82]]
    assert get_band_range(axes) == pytest.approx((55 - 50**0.5, 82 + 8**0.5))


def test_recall_of_novel_classes_uses_the_matching():
    key = "owssl", "cifar100-half", "hybrid"
    records = [record for record in read_bundled_records() if (record.protocol, record.benchmark, record.method) == key]
    [figure] = harness.build_figures(records, kind="recall").values()
    [recall] = figure.axes[0].images[0].get_array()
    # Every class has 100 test images, so the mean recall equals the accuracy.
    for metric, values in {"seen": recall[:50], "novel": recall[50:]}.items():
        assert values.mean() == pytest.approx(statistics.fmean(record.metrics[metric] for record in records), abs=1e-3)


def test_figure_keeps_the_ten_best_rows_and_says_so():
    records = [build_record(f"method {accuracy}", 0, accuracy) for accuracy in range(10, 22)]
    [figure] = harness.build_figures(records, kind="recall").values()
    assert [text.get_text() for text in figure.legends[0].texts] == [f"method {index}" for index in range(12, 22)]
    assert "The best 10 of 12 rows" in figure.get_suptitle()
