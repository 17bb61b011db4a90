"""What `harness compare` trains on, scores, recommends and saves."""

import csv
import shlex
from collections import Counter

import pytest

import harness
from compare_support import (
    FIT_CALLS,
    FailingMethod,
    KnownOnlyOracle,
    NamedOracle,
    OtherOracle,
    PixelOracle,
    PoolOracle,
    PretrainedOracle,
    PretrainedPoolOracle,
    RejectingMethod,
    create_budget,
    format_method_option,
    get_image_ids,
    use_mock_clock_and_two_repeats,  # noqa: F401
    write_dataset,
    write_images,
)
from harness.comparison import folds
from harness.comparison.text_report import render_comparison
from support import record_predictions


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), {"cat": 20, "dog": 20}, unlabeled=5, novel=5)


def run_compare(data, *methods, **options):
    return harness.compare(data, methods, time=create_budget(6000), **options)


def test_every_label_is_scored_once_per_repeat_and_held_out_from_training(tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 4)
    data, calls = (
        write_dataset(tmp_path / "data", {"a": 7, "b": 3, "c": 2, "d": 1}, unlabeled=2),
        record_predictions(PixelOracle, monkeypatch),
    )
    result = run_compare(data, PoolOracle, OtherOracle)
    *fold_fits, (_, refit_task) = FIT_CALLS
    main_splits = {"pooled": [], "other": []}
    for (name, task), (test_images, _) in zip(fold_fits, calls, strict=True):
        assert not get_image_ids(test_images) & get_image_ids(task.labeled + task.unlabeled)
        assert set(task.labels.tolist()) == {0, 1, 2, 3}
        if len(task.labeled) + len(test_images) == 13 and len(task.unlabeled) == 8 * (name == "pooled"):
            main_splits[name].append((get_image_ids(task.labeled), get_image_ids(test_images)))
    assert main_splits["pooled"] == main_splits["other"]
    assert list(Counter(image for _, test_images in main_splits["other"] for image in test_images).values()) == [2] * 12
    assert main_splits["other"][:3] != main_splits["other"][3:]
    assert (len(refit_task.labeled), len(refit_task.unlabeled), result.model_labels) == (13, 8, 13)
    assert "for lack of a second label: 'd'" in " ".join(result.notes)


def test_repeats_do_not_narrow_the_interval(dataset_directory):
    [method_result] = run_compare(dataset_directory, PixelOracle, settings={"accuracy": 80}).methods
    assert (method_result.runs, method_result.images) == (6, 40)
    assert method_result.score.format_score() == "80.0 (65.2 to 89.5)"  # Wilson's, for 32 of 40.


def test_intervals_and_verdicts_use_groups_as_sampling_unit(tmp_path):
    data = write_dataset(tmp_path / "data", {"cat": 20, "dog": 20})
    # Five consecutive difficulties form a group, so the accuracy 75 misclassifies exactly 2 of the 8 groups.
    rows = [f"{path},{path.parent.name},{path.parent.name}{int(path.stem) // 5}" for path in data.glob("*/*.png")]
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,patient_id", *rows]))
    grouped, ungrouped = (
        run_compare(source, PixelOracle, OtherOracle, settings={"other.accuracy": 75}) for source in (table, data)
    )
    assert (grouped.standing("other").leader, ungrouped.standing("other").leader) == (True, False)
    assert grouped.standing("other").score.format_score() == "75.0 (40.9 to 92.9)"  # Wilson's, for 6 of 8.
    assert "treat the 8 groups" in " ".join(grouped.notes)
    assert "100.0 (51.0 to 100.0)" in grouped.report.read_text("utf-8")  # A class's recall: Wilson's, for 4 of 4.


def test_two_labels_per_class_are_sufficient(tmp_path):
    result = run_compare(write_dataset(tmp_path / "data", {"a": 2, "b": 2}), PixelOracle, OtherOracle)
    assert (result.folds, result.methods[0].images) == (2, 4)
    assert result.recommendation[-1] == "other may be as good: your labels cannot tell."
    assert "more certain" in result.recommendation[1]


def test_imbalanced_classes_are_ranked_by_balanced_accuracy(tmp_path):
    result = run_compare(write_dataset(tmp_path / "data", {"a": 20, "b": 2}), PixelOracle, settings={"accuracy": 55})
    [method_result] = result.methods
    assert (result.metric, method_result.score.value) == ("balanced_accuracy", (55 + 100) / 2)
    assert method_result.accuracy == pytest.approx(100 * 13 / 22)
    assert f"<td>{method_result.score.format_score()}</td>" in result._repr_html_()


def test_user_test_set_is_scored_and_included_in_refit(tmp_path):
    result = run_compare(write_dataset(tmp_path / "data", {"a": 3, "b": 3}, test=5), PixelOracle)
    assert (result.folds, result.methods[0].images, len(FIT_CALLS[0][1].labeled)) == (1, 10, 6)
    assert len(FIT_CALLS[-1][1].labeled) == result.model_labels == 16


def test_pool_effect_is_unanswered_without_pool_or_shots(tmp_path):
    data = write_dataset(tmp_path / "data", {"a": 9, "b": 9})
    result = run_compare(data, PretrainedPoolOracle)
    assert result.methods[0].approach == "pre-trained model"
    assert "not tested: there are none" in result.recommendation[2]
    assert "--shots K" in result.recommendation[2]
    result = run_compare(data, PretrainedPoolOracle, shots=2)
    assert (len(FIT_CALLS[0][1].labeled), len(FIT_CALLS[0][1].unlabeled), result.model_labels) == (4, 8, 18)
    assert result.methods[0].pool_gain.value == 0


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"pretrained.accuracy": 100, "both.pool_gain": 10},
            [
                "Use pretrained.",
                "With both, your unlabeled images probably help (about 10 points), but 40",
                "Pre-trained models help (about 50 points against pooled",
            ],
        ),
        (
            {"both.pool_gain": 50},
            [
                "Use both, with your unlabeled images.",
                "Your unlabeled images help (about 50 points).",
                "Pre-trained models help",
            ],
        ),
        (
            {"pooled.accuracy": 100},
            ["Use pooled, with", "Your unlabeled images made no difference, but", "Pre-trained models do harm"],
        ),
    ],
)
def test_recommendation_describes_effects_of_pool_and_pretraining(dataset_directory, monkeypatch, settings, expected):
    monkeypatch.setattr(folds, "MAX_REPEAT_COUNT", 1)
    result = run_compare(
        dataset_directory, PoolOracle, PretrainedOracle, PretrainedPoolOracle, settings={"accuracy": 50} | settings
    )
    answer, _, pool, pretraining, lead = result.recommendation
    assert [text[: len(prefix)] for text, prefix in zip([answer, pool, pretraining], expected, strict=True)] == expected
    assert lead.startswith("It is clearly ahead")
    assert render_comparison(result).startswith(expected[0])


@pytest.mark.parametrize(("accuracy", "steps", "winner"), [(95, 30, "other"), (95, 5, "oracle"), (50, 30, "oracle")])
def test_much_faster_leader_wins(dataset_directory, accuracy, steps, winner):
    result = run_compare(
        dataset_directory, PixelOracle, OtherOracle, settings={"oracle.steps": steps, "other.accuracy": accuracy}
    )
    assert (result.methods[0].method, result.winner) == ("oracle", winner)
    assert ("clearly ahead" in result.recommendation[-1]) == (accuracy == 50)


def test_learning_curve_halves_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 4)
    data = write_dataset(tmp_path / "data", {"a": 8, "b": 8}, test=20)
    result = run_compare(data, PixelOracle, settings={"accuracy": 10, "gain_per_label": 10})
    curve = [(point.labels_per_class, point.score.value) for point in result.methods[0].curve]
    assert curve == [(1, 20), (2, 30), (4, 50), (8, 90)]
    assert result.recommendation[1].startswith("More labels would help: twice as many should add about")
    assert result.expected_score.value > 90


def test_method_failure_does_not_stop_others_or_corrupt_json(run_cli, dataset_directory):
    outcome = run_cli(
        "compare",
        dataset_directory,
        "--json",
        *map(format_method_option, (FailingMethod, RejectingMethod, PixelOracle)),
    )
    assert outcome.code == 1
    assert outcome.json["failed"] == {"failing": "RuntimeError: <b>fit failed</b>"}
    assert outcome.json["left_out"] == {"rejecting": "it needs a pool"}
    assert outcome.json["winner"] == "oracle"
    assert "No method could be scored" in run_cli("compare", dataset_directory, format_method_option(FailingMethod)).err


def test_printed_predict_command_labels_pool(run_cli, tmp_path):
    data = write_dataset(tmp_path / "it's $HOME", {"cat": 2, "dog": 2}, unlabeled=2)
    (data / "unlabeled" / "damaged.jpg").touch()
    outcome = run_cli(
        "compare", data, format_method_option(PixelOracle), "--skip-unreadable --results", tmp_path / "my results"
    )
    program, *arguments = shlex.split(outcome.out.splitlines()[-1])
    assert (program, run_cli(*map(type(data), arguments)).code) == ("harness", 0)
    with open(arguments[-1], encoding="utf-8-sig") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["cat", "cat", "dog", "dog"]


def test_label_table_and_directory_give_same_result(tmp_path):
    data = write_dataset(tmp_path / "data", {"cat": 3, "dog": 3}, unlabeled=1)
    files = [(path.relative_to(tmp_path), path.parent.name) for path in data.rglob("*.png")]
    rows = [f"{path},{label if label.isalpha() else ''}\n" for path, label in files]
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows))
    by_table, by_directory = (
        run_compare(source, PixelOracle, settings={"accuracy": 50}) for source in ("labels.csv", data)
    )
    assert by_table.found.unlabeled == by_directory.found.unlabeled == 2
    assert by_table.report.parents[1] == tmp_path / "results"
    assert by_table.methods[0].score == by_directory.methods[0].score


def test_results_directory_is_not_read_as_class(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(data := write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}))
    for _ in range(2):
        assert list(run_cli("compare . --json", format_method_option(PixelOracle)).json["found"]["labeled"]) == [
            "cat",
            "dog",
        ]
    outcome = run_cli("compare . --results out", format_method_option(PixelOracle))
    assert (outcome.code, (data / "out").exists()) == (2, False)
    assert "would be read as a class" in outcome.err


def test_changed_data_does_not_overwrite_saved_model(tmp_path):
    first = run_compare(data := write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}), PixelOracle)
    model_bytes = first.model.read_bytes()
    write_images(data / "emu", 2, 2)
    assert harness.load(run_compare(data, PixelOracle).model, method=PixelOracle).classes == ["cat", "dog", "emu"]
    assert first.model.read_bytes() == model_bytes


def test_saved_model_predicts_named_new_classes(dataset_directory):
    result = run_compare(dataset_directory, NamedOracle, new_classes=["red_fox"])
    assert FIT_CALLS[0][1].class_names == ("cat", "dog", "red fox")
    assert (
        harness.load(result.model, method=NamedOracle).classify(dataset_directory / "unlabeled/other/0.png").name
        == "red_fox"
    )
    assert result.methods[0].new_share == pytest.approx(100 / 3)
    assert "how well they are found is not scored" in " ".join(result.notes)


def test_method_that_predicts_no_new_class_is_not_ranked(dataset_directory):
    result = run_compare(
        dataset_directory,
        KnownOnlyOracle,
        PoolOracle,
        NamedOracle,
        protocol="owssl",
        new_classes=1,
        settings={"pooled.accuracy": 70},
    )
    assert [
        (method_result.method, method_result.rank, method_result.score.value) for method_result in result.methods
    ] == [
        ("pooled", 1, 70),
        ("known_only", None, 100),
    ]
    assert "--new-class" in result.left_out["named"]
    assert harness.load(result.model, method=PoolOracle).method.output_count == 3


@pytest.mark.parametrize(("protocol", "note"), [("ossl", "only your classes"), ("ltssl", "balanced accuracy")])
def test_protocol_determines_preset_and_notes(dataset_directory, monkeypatch, protocol, note):
    monkeypatch.setattr(PixelOracle, "presets", {"quick": harness.Preset(protocols={protocol: {"accuracy": 60}})})
    result = run_compare(dataset_directory, PixelOracle, protocol=protocol)
    assert result.methods[0].score.value == 60
    assert note in " ".join(result.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--time 10x", "a number and a unit"),
        ("--time 0s", "above zero"),
        ("--protocol osl", "Did you mean: ossl"),
        ("--protocol owssl", "--new-classes N"),
        ("--protocol ossl --new-classes 2", "go with --protocol owssl"),
        ("--new-classes 16", "cannot be found in 15 unlabeled"),
        ("--new-classes 2 --new-class fox", "1 are named"),
        ("--new-class cat", "has labels already"),
        ("--shots 21", "'cat' has 20"),
        ("--shots 0", "at least 1"),
        ("--method fixmach", "Did you mean: fixmatch"),
        ("--set acuracy=3", "Did you mean: accuracy"),
        ("--method zsclip --set backbone=ViT-B-17", "ViT-B-17"),
    ],
)
def test_invalid_options_exit_2_before_any_run(run_cli, dataset_directory, tmp_path, options, message):
    outcome = run_cli("compare", dataset_directory, format_method_option(PixelOracle), options)
    assert (outcome.code, outcome.out, list(tmp_path.rglob("*.npz"))) == (2, "", [])
    assert message in outcome.err


def test_one_label_per_class_requires_test_set(tmp_path):
    with pytest.raises(harness.InputError, match="none can be held out"):
        run_compare(write_dataset(tmp_path / "data", {"a": 1, "b": 1}), PixelOracle)


def test_single_scored_class_is_rejected(tmp_path):
    with pytest.raises(harness.InputError, match=r"Only 'cat' can be scored.*Label a second"):
        run_compare(write_dataset(tmp_path / "few", {"cat": 4, "dog": 1}), PixelOracle)
    data = write_dataset(tmp_path / "tested", {"cat": 4, "dog": 4}, test=1)
    (data / "test" / "cat" / "0.png").unlink()
    with pytest.raises(harness.InputError, match=r"Only 'dog' can be scored.*Add test images"):
        run_compare(data, PixelOracle)


def test_learning_curve_is_omitted_if_halving_removes_few_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 4)
    data = write_dataset(tmp_path / "data", {f"class {number:02}": 2 + (number < 2) for number in range(20)})
    result = run_compare(data, PixelOracle, settings={"accuracy": 50})
    assert not result.methods[0].curve
    assert "too few to measure" in result.recommendation[1]


def test_refit_keeps_shots_limit_if_winner_requires_pool(tmp_path):
    class PoolRequiredOracle(PoolOracle):
        def fit(self, task):
            if len(task.unlabeled) == 0:
                raise harness.InputError("it needs unlabeled images")
            super().fit(task)

    result = run_compare(write_dataset(tmp_path / "data", {"a": 9, "b": 9}), PoolRequiredOracle, shots=2)
    assert result.model.exists()
    assert (result.model_labels, len(FIT_CALLS[-1][1].unlabeled), result.failed) == (4, 14, {})


def test_expected_score_is_that_of_the_refit_without_shots_limit(tmp_path):
    data = write_dataset(tmp_path / "data", {"a": 8, "b": 8}, test=20)
    result = run_compare(data, PixelOracle, shots=1, settings={"accuracy": 10, "gain_per_label": 10})
    assert (result.methods[0].score.value, result.model_labels) == (20, 56)
    assert 90 < result.expected_score.value < 100
