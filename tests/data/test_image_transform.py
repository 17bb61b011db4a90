"""A user's images are not cropped and retain their contrast, in training and in `predict`."""

import inspect
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from data_copies import isolate_data_directory, save_image, select_images  # noqa: F401
from harness.data.transform import ImageTransform
from harness.kit import augment
from harness.results import rendering
from harness.results.record import read_record
from harness.runner.splits import LoadedBenchmark
from harness.training_loop import serialization
from support import NearestMean, record_predictions, write_image_directory

pytestmark = pytest.mark.usefixtures("data_directory")


@pytest.fixture
def tall_images(tmp_path):
    """100 x 400 images whose class shows only in the top 120 rows."""
    generator = np.random.default_rng(0)
    for index in range(16):
        pixels = np.full((400, 100, 3), generator.integers(120, 136, 3), np.uint8)
        pixels[:120] = 255 * (index % 2)
        save_image(Image.fromarray(pixels), tmp_path / f"tall_images/{('dark', 'light')[index % 2]}/{index}.png")
    return tmp_path / "tall_images"


def load_data(data):
    return LoadedBenchmark.resolve("ssl", data=data).data


def fit_model(data, results):
    [record] = harness.evaluate("ssl", NearestMean, data=data, shots=2, seed=0, results=results, save_models=True)
    return record, harness.load((results / record.file_name).with_suffix(".safetensors"), method=NearestMean)


def open_cropped(directory):
    dataset = harness.Folder(directory)
    dataset.resize = "center_crop"
    return dataset


@pytest.mark.parametrize("suffix", ["", "@16px", "@jpeg75"])
def test_top_rows_of_tall_images_are_learned_and_predicted(tall_images, tmp_path, suffix):
    record, model = fit_model(f"{tall_images}{suffix}", tmp_path / "results")
    assert record.score == 100
    files = sorted(tall_images.glob("*/*"))
    assert [prediction.name for prediction in model.classify_all(files)] == [file.parent.name for file in files]


def test_large_random_crops_include_top_rows_of_tall_images(tall_images):
    data = load_data(tall_images)
    pixels, shapes = select_images(data).uncropped(64)
    crops = augment.resized_crop(pixels[:], 16, area=(0.8, 1.0), shapes=shapes)
    assert (crops[:, :, 0].float().mean((1, 2)) / 255).tolist() == pytest.approx(data.catalog.labels.tolist(), abs=0.05)


def test_model_trained_on_squares_stretches_new_tall_image(tall_images, tmp_path, monkeypatch):
    _, model = fit_model(write_image_directory(tmp_path / "squares", ["a", "b"], 4), tmp_path / "results")
    calls = record_predictions(NearestMean, monkeypatch)
    model.classify(tall_images / "light/1.png")
    assert calls[0][0].pixels()[0, :, 0].min() >= 250


def test_curated_benchmark_keeps_its_center_crop():
    loaded_benchmark = LoadedBenchmark.resolve("ssl", "digits")
    assert loaded_benchmark.transform == ImageTransform("center_crop")
    assert "resize" not in loaded_benchmark.definition.model_dump()


def test_stretched_and_cropped_images_share_no_id_or_cached_pixels(tall_images):
    stretched, cropped = select_images(load_data(tall_images)), select_images(load_data(open_cropped(tall_images)))
    assert len(np.unique(np.r_[stretched.ids, cropped.ids], axis=0)) == 2 * len(stretched)
    assert stretched.pixels(8).max() == 255
    assert cropped.pixels(8).max() < 140


def test_center_crop_record_is_not_reused_and_reruns_with_its_crop(run_cli, tall_images, tmp_path):
    cropped, _ = fit_model(open_cropped(tall_images), tmp_path / "results")
    path = tmp_path / "results" / cropped.file_name
    assert "resize" not in json.loads(path.read_text())["definition"]
    stretched, _ = fit_model(tall_images, tmp_path / "results")
    assert stretched.key != cropped.key
    assert (tmp_path / "results/leaderboard.md").read_text().count("\n## ") == 2
    outcome = run_cli(
        "rerun", path, "--method", Path(f"{inspect.getfile(NearestMean)}:NearestMean"), "--json --data", tall_images
    )
    assert outcome.json["record"]["transforms"][-1] == "bicubic resize and center crop"
    assert outcome.json["record"]["confusions"] == read_record(path).model_dump(mode="json")["confusions"]


def test_model_saved_without_a_transform_crops_and_scales_by_65535(tall_images, tmp_path, monkeypatch):
    _, model = fit_model(tall_images, tmp_path / "results")
    write = serialization.write_state

    def write_without_transform(path, value, device, header, config):
        write(path, value, device, {key: header[key] for key in header.keys() - {"resize", "intensity_range"}}, config)

    monkeypatch.setattr(serialization, "write_state", write_without_transform)
    model.save(tmp_path / "old.safetensors")
    values = np.full((400, 100), 257 * 7, np.uint16)
    values[:120] = 65535
    calls = record_predictions(NearestMean, monkeypatch)
    old_model = harness.load(tmp_path / "old.safetensors", method=NearestMean)
    old_model.classify(save_image(Image.fromarray(values), tmp_path / "new.tif"))
    assert calls[0][0].pixels(8).unique().tolist() == [7]


def write_ramps(root, maximum, dtype, extension, size=16, minimum=0):
    """Ramps in four directions. Those of the class `dim` reach half as far."""
    for index in range(8):
        name, fraction = [("bright", 1), ("dim", 0.5)][index % 2]
        ramp = np.linspace(minimum, minimum + fraction * (maximum - minimum), size * size).reshape(size, size)
        save_image(
            Image.fromarray(np.rot90(ramp, index // 2).astype(dtype).copy()), root / name / f"{index}.{extension}"
        )
    return root


def compute_class_means(data):
    means = select_images(data).pixels().float().mean((1, 2, 3)) / 255
    return [means[torch.from_numpy(data.catalog.labels == label)].mean().item() for label in (0, 1)]


@pytest.mark.parametrize(
    ("minimum", "maximum", "dtype", "extension", "size"),
    [
        (0, 4095, "uint16", "tif", 16),
        (0, 4095, "uint16", "png", 130),
        (0, 120, "uint16", "tif", 16),
        (0, 65535, "uint16", "png", 16),
        (30000, 30400, "uint16", "tif", 16),
        (-1000, 1_000_000, "int32", "tif", 16),
        (0, 0.01, "float32", "tif", 16),
    ],
)
def test_one_intensity_scale_keeps_contrast_and_brightness(tmp_path, minimum, maximum, dtype, extension, size):
    data = load_data(write_ramps(tmp_path / "ramps", maximum, dtype, extension, size, minimum))
    assert len(data.catalog.train) + len(data.catalog.test) == 8
    assert compute_class_means(data) == pytest.approx([0.5, 0.25], abs=0.01)


@pytest.mark.parametrize(("dtype", "outlier"), [("uint16", 65535), ("float32", np.inf), ("float32", np.nan)])
def test_outlier_pixel_does_not_set_the_intensity_range(tmp_path, dtype, outlier):
    root = write_ramps(tmp_path / "ramps", 120, dtype, "tif")
    values = np.array(Image.open(root / "dim/1.tif"))
    values[3, 3] = outlier
    save_image(Image.fromarray(values), root / "dim/1.tif")
    assert compute_class_means(load_data(root)) == pytest.approx([0.5, 0.25], abs=0.01)


def test_dim_images_beside_a_bright_one_are_not_copies_and_get_new_ids(tmp_path):
    root = write_ramps(tmp_path / "ramps", 120, "uint16", "tif")
    ids_before = select_images(load_data(root)).ids
    save_image(Image.fromarray(np.full((16, 16), 65535, np.uint16)), root / "bright/saturated.tif")
    data = load_data(root)
    assert len(data.catalog.train) + len(data.catalog.test) == 9
    assert len(np.unique(np.r_[ids_before, select_images(data).ids], axis=0)) == 8 + 9


def encode_48_bit_png(values):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def test_16_bit_color_keeps_its_low_byte(tmp_path):
    root = write_image_directory(tmp_path / "pets", ["cat", "dog"], 4)
    expected = np.random.default_rng(0).integers(256, size=(8, 8, 3))
    expected[0, :2] = 255
    (root / "unlabeled").mkdir()
    (root / "unlabeled/color.png").write_bytes(encode_48_bit_png(2 * expected))
    data = load_data(root)
    assert np.array_equal(select_images(data, data.catalog.extra)[0].permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("dtype", "size", "suffix"), [("uint16", 16, ""), ("float32", 130, ""), ("uint16", 16, "@8px")]
)
def test_model_applies_its_intensity_range_to_new_images(tmp_path, monkeypatch, dtype, size, suffix):
    root = write_ramps(tmp_path / "ramps", 4095, dtype, "tif", size)
    record, model = fit_model(f"{root}{suffix}", tmp_path / "results")
    assert any(step.startswith("intensities 0 to 40") for step in record.transforms)
    data, calls = load_data(f"{root}{suffix}"), record_predictions(NearestMean, monkeypatch)
    index = data.paths.index(str(root / "dim/1.tif"))
    model.classify_all([data.paths[index], Image.fromarray(np.array(Image.open(data.paths[index])))])
    new, trained = calls[0][0], select_images(data, np.array([index, index]))
    assert torch.equal(new.pixels(), trained.pixels())
    assert new.ids[0].tolist() == trained.ids[0].tolist()


def test_heading_gives_the_labeled_classes_and_labels_per_class(tmp_path):
    record, _ = fit_model(write_image_directory(tmp_path / "pets", ["cat", "dog", "fox"], 5), tmp_path / "results")
    assert (
        "## ssl: data:pets (3 labeled classes, 2 labels per class)" in (tmp_path / "results/leaderboard.md").read_text()
    )
    split = record.split.model_copy(update={"per_class": record.split.per_class | {"labeled": [5, 1, 0]}})
    assert "(2 labeled classes, 1 to 5 labels per class)" in rendering.render_tables(
        [record.model_copy(update={"split": split})]
    )


def test_test_part_does_not_set_the_intensity_range(tmp_path):
    write_ramps(tmp_path / "ramps/train", 1000, "uint16", "tif")
    values = np.random.default_rng(0).integers(0, 60000, (2, 16, 16), np.uint16)
    for name, pixels in zip(["bright", "dim"], values, strict=True):
        save_image(Image.fromarray(pixels), tmp_path / f"ramps/test/{name}/0.tif")
    assert load_data(tmp_path / "ramps").stores[0].transform.intensity_range == pytest.approx((0, 1000), abs=10)
