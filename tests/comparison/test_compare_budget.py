"""`--time` is enforced, measured on a mock clock, and finished runs are reused."""

import pytest
import torch

import harness
from compare_support import (  # noqa: F401
    FIT_CALLS,
    MOCK_TIME,
    OtherOracle,
    PixelOracle,
    PoolOracle,
    create_budget,
    get_image_ids,
    use_mock_clock_and_two_repeats,
    write_dataset,
)
from harness.comparison.text_report import render_comparison
from harness.comparison.time_budget import TimeBudget, TimeLimitExceeded, parse_duration
from support import SimulatedInterrupt, interrupt_training


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), {"cat": 21, "dog": 21}, unlabeled=5)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("10m", 600), ("1h", 3600), ("1H30m", 5400), ("1.5 min", 90)]
)
def test_parse_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("seconds", [100, 260])
def test_time_budget_covers_runs_ablations_and_refit(dataset_directory, seconds):
    settings = {"oracle.steps": 1, "oracle.accuracy": 50, "pooled.steps": 30, "other.steps": 40, "other.accuracy": 20}
    start_time = MOCK_TIME[0]
    result = harness.compare(
        dataset_directory, [PixelOracle, PoolOracle, OtherOracle], time=create_budget(seconds), settings=settings
    )
    assert MOCK_TIME[0] - start_time <= seconds
    assert result.model.exists()
    assert {method_result.method for method_result in result.methods} | set(result.left_out) == {
        "oracle",
        "pooled",
        "other",
    }
    assert len({method_result.images for method_result in result.methods if method_result.rank}) == 1
    assert result.winner == "pooled"
    assert (result.methods[0].images == 42) == (seconds > 200)


def test_method_projected_to_time_out_is_cancelled_early(dataset_directory):
    result = harness.compare(
        dataset_directory, [OtherOracle, PixelOracle], time=create_budget(600), settings={"other.steps": 3000}
    )
    assert result.seconds < 20
    assert "one run takes about 50 min" in result.left_out["other"]
    assert "Left out: other" in render_comparison(result)


def test_unfinished_method_is_compared_on_common_folds_and_not_ranked(dataset_directory):
    settings = {"oracle.accuracy": 80, "other.steps": 40}
    result = harness.compare(dataset_directory, [PixelOracle, OtherOracle], time=create_budget(110), settings=settings)
    slow_result, slow_task = result.standing("other"), next(task for name, task in FIT_CALLS if name == "other")
    trained_difficulties = slow_task.labeled.pixels(4)[:, 0, 0, 1]
    # Four images of each class have a difficulty of 80 or more; the oracle misclassifies the held-out ones.
    assert slow_result.gap.value == pytest.approx(100 * (8 - int((trained_difficulties >= 80).sum())) / 14, abs=0.01)
    assert (slow_result.rank, slow_result.images, result.winner) == (None, 14, "oracle")
    assert "More --time may change this: other scored only 14 of the 42" in " ".join(result.recommendation)


def test_faster_method_does_not_win_by_speed_alone(dataset_directory):
    result = harness.compare(
        dataset_directory,
        [PixelOracle, OtherOracle],
        time=create_budget(110),
        settings={"oracle.accuracy": 30, "other.steps": 40},
    )
    assert [(row.method, row.rank, row.images) for row in result.methods] == [("other", 1, 14), ("oracle", None, 42)]
    assert result.model.name.startswith("other")
    assert "the ranking covers only 14 images" in result.notes[0]


def test_timeout_interrupts_next_module_call():
    layer = torch.nn.Identity()

    def call_forever():
        while True:
            layer(None)

    with pytest.raises(TimeLimitExceeded), TimeBudget(60).enforce_timeout(0.01):
        call_forever()
    assert layer(1) == 1


def test_rerun_fits_nothing_and_longer_budget_adds_only_missing_runs(dataset_directory):
    def run_compare(seconds):
        settings = {"oracle.accuracy": 30, "other.steps": 40}
        return harness.compare(
            dataset_directory, [PixelOracle, OtherOracle], time=create_budget(seconds), settings=settings
        )

    first, rerun = run_compare(110), run_compare(110)
    assert FIT_CALLS == []
    assert rerun.model_copy(update={"seconds": first.seconds}) == first
    assert run_compare(200).methods[0].images == 42
    assert [name for name, _ in FIT_CALLS if name == "other"] == ["other"] * 2


def test_interrupted_comparison_resumes_and_corrupt_files_are_rebuilt(dataset_directory, tmp_path):
    def run_compare():
        return harness.compare(
            dataset_directory,
            [PixelOracle, OtherOracle],
            time=create_budget(600),
            settings={"other.steps": 3, "accuracy": 70},
        )

    with pytest.raises(SimulatedInterrupt), interrupt_training("train", at=1):
        run_compare()
    finished = {(frozenset(get_image_ids(task.labeled)), task.seed) for name, task in FIT_CALLS if name == "oracle"}
    result = run_compare()
    assert len(finished) == 1
    assert not finished & {
        (frozenset(get_image_ids(task.labeled)), task.seed) for name, task in FIT_CALLS if name == "oracle"
    }
    for path in [*tmp_path.rglob("*.npz"), result.model]:
        path.write_bytes(path.read_bytes()[:40])
    assert [method_result.score for method_result in run_compare().methods] == [
        method_result.score for method_result in result.methods
    ]
    assert harness.load(result.model, method=PixelOracle).classes == ["cat", "dog"]
