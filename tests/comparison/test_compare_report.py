"""The HTML and terminal reports, and an end-to-end run of the default methods."""

import base64
import io
import re
import shlex
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image
from rich.cells import cell_len

import harness
from compare_support import FailingMethod, NamedOracle, PixelOracle, create_budget, write_dataset
from data_copies import load_test_dataset
from harness.api import registry
from harness.comparison import folds, html_report
from harness.comparison.candidates import list_default_methods
from harness.comparison.result import DatasetSummary
from harness.comparison.text_report import describe_dataset, render_comparison
from support import generate_noise, write_image_directory

MARKUP_NAMES = ['"><script>{{7}}', "$x$", "<b>", "=1+1", "[red]a|b:smile:", "柴犬" * 30]


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.texts = path.read_text("utf-8"), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def find_tags(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


class MarkupNameOracle(PixelOracle):
    name = "<b>[bold]" + "long" * 30


@pytest.fixture(autouse=True)
def use_one_repeat_and_empty_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(folds, "MAX_REPEAT_COUNT", 1)
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 0)
    monkeypatch.setattr("harness.runner.run.fit_rejector", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def test_names_are_escaped_and_report_loads_no_external_resource(tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 1)
    data = write_dataset(tmp_path / "<i>", dict.fromkeys(MARKUP_NAMES, 4), unlabeled=1, novel=2)
    (data / "<b>" / "3.png").rename(data / "<b>" / '"><u>\udcff.png')
    result = harness.compare(
        data, [MarkupNameOracle, NamedOracle, FailingMethod], new_classes=["<s>"], settings={"accuracy": 75}
    )
    report, terminal_text = ParsedReport(result.report), render_comparison(result)
    assert not {tag for tag, _ in report.tags} & {"b", "u", "s", "script", "link"}
    assert set(MARKUP_NAMES) <= set(report.texts)
    assert '<b>/"><u> .png' in report.texts
    assert "<i>: unlabeled data, a pre-trained model, or both?" in report.texts
    assert not re.search(r"https?:|url\(|href=|@import", report.source)
    assert all(image["src"].startswith("data:image/jpeg;base64,") for image in report.find_tags("img"))
    assert all(name in terminal_text for name in MARKUP_NAMES[:-1])
    assert max(cell_len(line) for line in terminal_text.partition("\nReport: ")[0].splitlines()) <= 100


def test_predict_command_preserves_wide_space_and_joiner(tmp_path):
    data = write_dataset(tmp_path / "写真\u3000<b>\u200c", {"cat": 2, "dog": 2}, unlabeled=1)
    result = harness.compare(data, PixelOracle, time=create_budget(60))
    assert str(data / "unlabeled") in result.predict_command
    assert render_comparison(result).endswith(result.predict_command)
    assert result.predict_command in ParsedReport(result.report).texts


def test_predict_command_lists_directories_of_scattered_table_images(tmp_path):
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2})
    directories = [
        write_image_directory(tmp_path / root_name, ["new"], 1, seed=seed) / "new"
        for seed, root_name in enumerate("ab")
    ]
    rows = [f"{file},{file.parent.name}" for file in data.glob("*/*")] + [
        f"{directory / '0.png'}," for directory in directories
    ]
    (data / "labels.csv").write_text("\n".join(["file,label", *rows]))
    result = harness.compare(data / "labels.csv", PixelOracle, time=create_budget(60))
    assert shlex.split(result.predict_command)[3:6] == [*map(str, directories), "--method"]


def test_portrait_and_landscape_sizes_are_distinct(tmp_path):
    data = write_image_directory(tmp_path / "data", ["cat", "dog"], 3, sizes=[(8, 6), (6, 8)])
    assert (
        describe_dataset(DatasetSummary.from_dataset(load_test_dataset(harness.Folder(data))))[1]
        == "Sizes: 6 x 8 to 8 x 6 px, most often 8 x 6."
    )


def test_report_shows_recalls_confusions_and_mistakes_of_winner(tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 4)
    data = write_dataset(tmp_path / "data", {"cat": 4, "dog": 5})
    Image.new("RGB", (900, 600), (2, 2, 2)).save(data / "cat" / "really a dog.png")
    (data / "dog" / "0.png").with_name("copy.png").write_bytes((data / "dog" / "0.png").read_bytes())
    Image.new("RGB", (900, 600), (2, 0, 0)).save(data / "dog" / "big.png")
    result = harness.compare(data, PixelOracle)
    report = ParsedReport(result.report)
    assert "cat → dog: 20.0%" in report.texts
    assert report.texts.index("80.0 (37.6 to 96.4)") < report.texts.index("100.0 (61.0 to 100.0)")
    suspect_thumbnail, thumbnail = report.find_tags("img")
    assert suspect_thumbnail == thumbnail
    assert thumbnail["alt"] == "cat/really a dog.png"
    assert Image.open(io.BytesIO(base64.b64decode(thumbnail["src"].partition(",")[2]))).size == (176, 117)
    assert len(report.find_tags("circle")) == len(result.methods[0].curve) == 3
    assert "Sizes: 4 x 4 to 900 x 600 px, most often 4 x 4. Left out: 1 duplicates" in " ".join(report.texts)


def test_large_confusion_matrix_is_limited_to_most_confused_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(html_report, "MAX_MATRIX_CLASS_COUNT", 2)
    data = write_dataset(tmp_path / "data", {"a": 2, "b": 2, "c": 3, "d": 2})
    report = ParsedReport(harness.compare(data, PixelOracle, time=create_budget(60), settings={"accuracy": 60}).report)
    assert [text for text in report.texts if "→" in text] == ["c → c: 66.7%", "c → d: 33.3%", "d → d: 100.0%"]


@pytest.mark.parametrize(
    ("protocol", "new_classes", "left_out"),
    [
        ("ssl", 0, []),
        pytest.param("ossl", 0, [], marks=pytest.mark.slow),
        pytest.param("ltssl", 0, [], marks=pytest.mark.slow),
        pytest.param("owssl", ["fox"], [], marks=pytest.mark.slow),
        pytest.param("owssl", 2, ["zsclip", "coop"], marks=pytest.mark.slow),
    ],
)
def test_default_methods_run(tmp_path, protocol, new_classes, left_out):
    default_methods = list_default_methods(registry.find_entry("protocols", protocol).load())
    settings_directory = Path(__file__).parents[1] / "tiny_settings"
    settings = {
        f"{name}.{key}": value
        for name in default_methods
        for key, value in tomllib.loads((settings_directory / f"{name}.toml").read_text()).items()
    }
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, unlabeled=0 if protocol == "ssl" else 8)
    result = harness.compare(
        data, default_methods, time="1h", protocol=protocol, new_classes=new_classes, settings=settings
    )
    assert (result.failed, list(result.left_out)) == ({}, left_out)
    assert {method_result.method for method_result in result.methods} == set(default_methods) - set(left_out)
    assert not any(
        "pre-trained" in method_result.approach for method_result in result.methods
    )  # The weights are random.
    model = harness.load(result.model)
    assert model.scores(harness.Images.from_tensor(generate_noise(1, 4))).shape[1] == 2 + (
        1 if new_classes == ["fox"] else new_classes
    )


class RescaledOracle(PixelOracle):
    def fit(self, task):
        super().fit(task)
        # A model without labels is calibrated exactly like those of its folds.
        harness.note(labels_used=0)

    def probabilities(self, scores):
        return 0.01 + 0.98 * scores / 5


def test_mistake_confidence_matches_saved_model(tmp_path):
    data = write_dataset(tmp_path / "data", {"cat": 4, "dog": 4})
    result = harness.compare(data, RescaledOracle, settings={"accuracy": 75})
    name, confidence = harness.load(result.model, method=RescaledOracle).classify(data / "cat/3.png")
    assert (name, confidence) == ("dog", pytest.approx(0.75, abs=0.06))
    assert ParsedReport(result.report).texts.count(f"({confidence:.0%})") == 2


def test_new_comparison_does_not_overwrite_report(tmp_path):
    data = write_dataset(tmp_path / "data", {"a": 3, "b": 3})

    def write_report(method, **settings):
        return harness.compare(data, method, time=create_budget(60), settings=settings).report

    first = write_report(PixelOracle)
    content = first.read_bytes()
    reports = [first, write_report(NamedOracle), write_report(PixelOracle, accuracy=50), write_report(PixelOracle)]
    assert [path.name for path in reports] == ["report.html", "report-2.html", "report-3.html", "report.html"]
    assert first.read_bytes() == content
