"""Directories of images: layouts, formats, color modes, duplicates and errors."""

import csv
import os
import shutil
import struct
import sys
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import harness
from data_copies import load_test_dataset, make_photo, save_image, select_images
from harness.data import decode
from harness.data.readers import directory
from support import NearestMean, write_image_directory

SPLIT = "split --protocol ssl --shots 2 --json --data"


@pytest.fixture
def pets(tmp_path):
    return write_image_directory(tmp_path / "pets", ["cat", "dog"], 8)


class NameRecorder(NearestMean):
    """Records the class names that it receives."""

    name = "name_recorder"
    advantages = harness.Advantages(class_names=True)

    def fit(self, task):
        harness.note(class_names=list(task.class_names))
        super().fit(task)


def test_default_holdout_is_stratified_and_equal_for_every_seed(run_cli, tmp_path):
    root = write_image_directory(tmp_path / "pets", ["cat", "dog"], [8, 20])
    test_ids = []
    for seed in (0, 1):
        summary = run_cli(SPLIT, root, f"--seed {seed} --export ids.csv").json
        assert summary["per_class"] == {"labeled": [2, 2], "unlabeled": [4, 13], "test": [2, 5]}
        with open("ids.csv") as file:
            rows = list(csv.DictReader(file))
        assert len({row["id"] for row in rows}) == len(rows) == 28
        test_ids.append({row["id"] for row in rows if row["role"] == "test"})
    assert test_ids[0] == test_ids[1]


def test_parts_are_read_under_any_of_their_names(run_cli, tmp_path):
    fingerprints = set()
    layouts = [("train", "test", "unlabeled"), ("Train", "VAL", "Unlabelled"), ("TRAINING", "valid", "UNLABELED")]
    for number, (train, test, unlabeled) in enumerate(layouts):
        root = tmp_path / str(number)
        write_image_directory(root / train, ["cat", "dog"], 5)
        write_image_directory(root / test, ["cat", "dog"], 3, seed=1)
        write_image_directory(root, [unlabeled], 4, seed=2)
        summary = run_cli(SPLIT, root).json
        assert summary["counts"] == {"labeled": 4, "unlabeled": 10, "test": 6}
        fingerprints.add(summary["fingerprint"])
    assert len(fingerprints) == 1


def test_validation_images_join_training_if_test_directory_exists(run_cli, tmp_path):
    for seed, part in enumerate(["train", "val", "test"]):
        write_image_directory(tmp_path / "pets" / part, ["cat", "dog"], 3, seed=seed)
    assert run_cli(SPLIT, "pets").json["counts"] == {"labeled": 4, "unlabeled": 8, "test": 6}


def test_unlabeled_beside_classes_is_pool_and_train_may_be_a_class(run_cli, tmp_path):
    write_image_directory(tmp_path / "vehicles", ["bus", "train", "unlabeled"], 4)
    summary = run_cli(SPLIT, "vehicles").json
    assert summary["classes"] == ["bus", "train"]
    assert summary["counts"] == {"labeled": 4, "unlabeled": 6, "test": 2}


def test_unlabeled_inside_train_is_the_pool_and_not_a_class(run_cli, tmp_path):
    root = tmp_path / "pets"
    write_image_directory(root / "train", ["cat", "dog", "Unlabeled"], 8)
    inside = run_cli(SPLIT, root).json
    (root / "train" / "Unlabeled").rename(root / "unlabeled")
    assert inside["classes"] == ["cat", "dog"]
    assert inside == run_cli(SPLIT, root).json


def test_wrapper_directory_is_refused_with_path_of_inner_directory(run_cli, tmp_path):
    inner_directory = write_image_directory(tmp_path / "unzipped/archive/pets", ["cat", "dog"], 4)
    refused = run_cli(SPLIT, "unzipped")
    assert refused.code == 2
    assert (
        f"only one class, 'archive', with 8 images. If the classes are in {inner_directory.resolve()}," in refused.err
    )
    assert run_cli(SPLIT, inner_directory).json["classes"] == ["cat", "dog"]


def test_same_files_under_two_roots_have_separate_cache_entries(run_cli, tmp_path):
    write_image_directory(tmp_path / "outer/train", ["train/cat", "train/dog", "val/cat", "val/dog"], 4)
    assert run_cli(SPLIT, "outer").json["classes"] == ["train", "val"]
    assert run_cli(SPLIT, "outer/train").json["classes"] == ["cat", "dog"]


def test_hidden_and_system_files_are_ignored(run_cli, pets):
    expected = run_cli(SPLIT, pets).json
    for name in (".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"):
        save_image(make_photo(8, 8), pets / name)
    for name in ("cat/._a.jpg", ".DS_Store", "dog/.DS_Store", "dog/Thumbs.db", "README.txt", "cat/README.txt"):
        (pets / name).write_bytes(b"\0\5\26\7")
    outcome = run_cli(SPLIT, pets)
    assert outcome.json == expected
    assert "Warning" not in outcome.err


def test_all_formats_subdirectories_and_symlinks_are_read(run_cli, tmp_path, pets):
    names = ["a.JPG", "b.jpeg", "c.png", "d.webp", "e.bmp", "f.tif", "g.gif", "2024/june/h.png"]
    for seed, name in enumerate(names):
        save_image(make_photo(20, 12, seed), pets / "cat" / name)
    save_image(make_photo(8, 8, 20), pets / "cat/really-png.jpg", "PNG")
    (pets / "cat/link.png").symlink_to(save_image(make_photo(8, 8, 21), tmp_path / "far/one.png"))
    (pets / "cat/loop").symlink_to(pets)
    (pets / "emu").symlink_to(write_image_directory(tmp_path / "far", ["emu"], 4, seed=1) / "emu")
    summary = run_cli(SPLIT, pets).json
    assert np.sum(list(summary["per_class"].values()), 0).tolist() == [18, 8, 4]


def test_file_names_and_lossless_formats_do_not_change_fingerprint(run_cli, pets):
    before = run_cli(SPLIT, pets).json["fingerprint"]
    for file in list(pets.glob("*/*.png")):
        Image.open(file).save(file.with_name(f"{99 - int(file.stem)}.bmp"))
        file.unlink()
    assert run_cli(SPLIT, pets).json["fingerprint"] == before
    save_image(make_photo(8, 8), pets / "cat/99.bmp")
    assert run_cli(SPLIT, pets).json["fingerprint"] != before


def test_heic_without_its_plugin_is_counted_and_named_once(run_cli, pets, monkeypatch):
    monkeypatch.setattr(directory, "SUPPORTS_HEIC", False)
    for name in ("cat/IMG_1.HEIC", "dog/IMG_2.heic"):
        (pets / name).write_bytes(b"\0\0\0\x18ftypheic")
    outcome = run_cli(SPLIT, pets)
    [warning] = [line for line in outcome.err.splitlines() if "HEIC images" in line]
    assert all(text in warning for text in ("2 HEIC", "IMG_1.HEIC", "IMG_2.heic", "pip install pillow-heif"))
    assert sum(outcome.json["counts"].values()) == 16


def test_heic_is_read_with_its_plugin(run_cli, pets):
    pytest.importorskip("pillow_heif")
    save_image(make_photo(64, 48), pets / "cat/small.heic")
    save_image(make_photo(256, 192), pets / "cat/large.HEIC")
    assert sum(run_cli(SPLIT, pets).json["counts"].values()) == 18


def load_added_image(pets, image, name, **options):
    """Add `image` to `pets`, and return its uncropped pixels as a method receives them."""
    save_image(image, pets / "unlabeled" / name, **options)
    data = load_test_dataset(harness.Folder(pets))
    pixels, [(height, width)] = select_images(data, data.catalog.extra).uncropped()
    return pixels[:1][0, :, :height, :width].permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize("size", [(40, 24), (200, 120)])
@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.jpg")])
def test_color_modes_are_converted_to_rgb(pets, mode, name, size):
    image = make_photo(*size).convert(mode)
    expected = np.asarray(image.convert("RGB"))
    assert np.abs(load_added_image(pets, image, name, quality=98) - expected).mean() < (2 if name == "a.jpg" else 1e-9)


def build_gray_cmyk_profile():
    """A minimal CMYK profile: one lookup table that maps every ink except black to mid-gray."""
    ramps = bytes(range(256))
    corners = bytes([255, 128, 128, 0, 128, 128] + [128, 128, 128, 0, 128, 128] * 7)
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramps * 4 + corners + ramps * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("size", [(40, 24), (200, 120)])
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
@pytest.mark.parametrize(
    ("profile", "color"),
    [(build_gray_cmyk_profile(), 119), (b"damaged", (0, 255, 255))],
    ids=["profile", "damaged profile"],
)
def test_cmyk_is_converted_with_its_icc_profile(pets, name, size, profile, color):
    cyan = Image.new("CMYK", size, (255, 0, 0, 0))
    assert np.abs(load_added_image(pets, cyan, name, icc_profile=profile) - color).max() <= 2


@pytest.mark.parametrize(
    ("mode", "value", "name", "options"),
    [
        ("RGBA", (200, 0, 0, 0), "a.png", {}),
        ("LA", (20, 0), "a.png", {}),
        ("P", 0, "a.gif", {"transparency": 0}),
        ("RGBA", (200, 0, 0, 0), "a.webp", {}),
    ],
)
def test_transparent_pixels_are_white(pets, mode, value, name, options):
    assert (load_added_image(pets, Image.new(mode, (9, 9), value), name, **options) == 255).all()


@pytest.mark.parametrize("name", ["ramp.png", "ramp.tif", "ramp.pgm"])
def test_16_bit_ramp_has_mean_one_half(pets, name):
    ramp = Image.fromarray(np.linspace(0, 65535, 64 * 64).reshape(64, 64).astype(np.uint16))
    assert load_added_image(pets, ramp, name).mean() / 255 == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize("size", [(40, 24), (200, 120)])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_rotation_is_applied(pets, size, name):
    upright, exif = make_photo(*size), Image.Exif()
    exif[0x0112] = 6
    options = {"a.jpg": {"quality": 98, "subsampling": 0}, "a.webp": {"lossless": True}}.get(name, {})
    pixels = load_added_image(pets, upright.rotate(90, expand=True), name, exif=exif, **options)
    assert np.abs(pixels - np.asarray(upright)).mean() < 2


@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_matches_pillow_exif_transpose(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save_image(make_photo(40, 24), tmp_path / "a.png", exif=exif)
    assert np.array_equal(decode.open_rgb(file), ImageOps.exif_transpose(Image.open(file)))


# Orientation 6, then a resolution that is stored as text.
MALFORMED_EXIF = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(("exif", "angle"), [(MALFORMED_EXIF, 90), (b"not EXIF", 0)], ids=["odd tag", "unreadable"])
def test_malformed_exif_does_not_fail_decoding(pets, name, exif, angle):
    upright, options = make_photo(200, 120), {"quality": 98, "subsampling": 0, "dpi": (72, 72)}
    pixels = load_added_image(pets, upright.rotate(angle, expand=True), name, exif=b"Exif\0\0" + exif, **options)
    assert np.abs(pixels - np.asarray(upright)).mean() < 2


def test_center_crop_preserves_aspect_ratio(tmp_path):
    for number, (width, height) in enumerate([(10, 10), (90, 30), (200, 600), (30_000, 2)]):
        image, size = Image.new("RGB", (width, height), "red"), min(width, height) + 8
        image.paste("blue", ((width - size) // 2, (height - size) // 2, (width + size) // 2, (height + size) // 2))
        save_image(image, tmp_path / "ab"[number % 2] / f"{number}.png")
    pixels = select_images(load_test_dataset(harness.Folder(tmp_path))).pixels()
    assert pixels.shape == (4, 3, 224, 224)
    assert pixels[:, 0].max() <= 16 and pixels[:, 2].min() >= 239  # noqa: PT018


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_special_characters_in_class_names_are_preserved(run_cli, tmp_path):
    classes = sorted(["sea lion", "polar_bear", "crème brûlée", "猫", "a|b", "*x*", "<b>", "=1+1"])
    root = write_image_directory(tmp_path / "odd", [unicodedata.normalize("NFD", name) for name in classes], 4)
    assert run_cli(SPLIT, root).json["classes"] == classes
    table = run_cli("split --protocol ssl --shots 2 --data", root).out
    assert all(name in table for name in classes)
    [record] = harness.evaluate("ssl", NameRecorder, data=root, shots=2, seed=0, results=tmp_path / "results")
    assert record.split.classes == classes
    assert record.notes["class_names"] == [name.replace("_", " ") for name in classes]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_class_name_that_is_not_utf8_is_named(run_cli, pets):
    (pets / "cat").rename(pets / os.fsdecode(b"caf\xe9"))
    outcome = run_cli(SPLIT, pets)
    assert (outcome.code, "not UTF-8" in outcome.err) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such a name")
def test_root_directory_name_need_not_be_utf8(tmp_path, pets):
    root = pets.rename(tmp_path / "caf\udce9")
    [record] = harness.evaluate("ssl", NearestMean, data=root, seed=0, results=tmp_path / "results")
    assert record.benchmark == "data:caf?"


def test_meaningless_names_get_a_warning_and_can_be_supplied(tmp_path, capsys):
    root = write_image_directory(tmp_path / "coded", ["0", "n01440764"], 4)
    harness.evaluate("ssl", NameRecorder, data=root, shots=2, seed=0, results=tmp_path / "results")
    warnings = capsys.readouterr().err
    assert all(text in warnings for text in ("'0'", "'n01440764'", "--names"))
    named = harness.Folder(root, names={"0": "zebra", "n01440764": "tench"})
    [record] = harness.evaluate("ssl", NameRecorder, data=named, shots=2, seed=0, results=tmp_path / "results")
    assert "--names" not in capsys.readouterr().err
    assert record.notes["class_names"] == ["zebra", "tench"]


def test_every_unreadable_file_is_named_at_once_and_can_be_skipped(run_cli, pets):
    expected = run_cli(SPLIT, pets).json["fingerprint"]
    for name, size in (("small.jpg", (100, 100)), ("large.jpg", (600, 400))):
        file = save_image(make_photo(*size), pets / "cat" / name)
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    (pets / "dog/empty.png").touch()
    (pets / "dog/gone.png").symlink_to(pets / "nowhere")
    names = ("small.jpg", "large.jpg", "empty.png", "gone.png")
    refused = run_cli(SPLIT, pets)
    assert refused.code == 2
    assert all(text in refused.err for text in (*names, "--skip-unreadable"))
    for _ in ("decoded", "cached"):
        skipped_outcome = run_cli(SPLIT, pets, "--skip-unreadable")
        assert skipped_outcome.json["fingerprint"] == expected
        assert all(name in skipped_outcome.err for name in names)


def test_unreadable_file_is_reported_before_fit(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(NearestMean, "fit", lambda *_: pytest.fail("fit was reached"))
    (pets / "dog/empty.png").touch()
    with pytest.raises(harness.InputError, match=r"empty\.png"):
        harness.evaluate("ssl", NearestMean, data=pets, shots=2, results=tmp_path / "results")


@pytest.mark.parametrize(
    ("parts", "expected_text"),
    [
        ({"": {"cat": 8, "dog": 0}}, ["'dog'", "0 images"]),
        ({"train": {"cat": 8, "dog": 1}, "test": {"cat": 2, "dog": 2}}, ["'dog'", "has 1 training", "needs 2"]),
        ({"train": {"cat": 4, "dog": 4}, "test": {"cat": 2, "emu": 3}}, ["'emu'", "3 images"]),
        ({"": {"cat": 8}}, ["'cat'", "8 images"]),
        ({"": {}}, ["no class directories"]),
    ],
    ids=["empty", "under the budget", "only in test", "one class", "no class"],
)
def test_unusable_classes_are_named_with_their_counts(run_cli, tmp_path, parts, expected_text):
    (tmp_path / "pets").mkdir()
    for seed, (part, counts) in enumerate(parts.items()):
        write_image_directory(tmp_path / "pets" / part, list(counts), list(counts.values()), seed=seed)
    outcome = run_cli(SPLIT, "pets")
    assert outcome.code == 2
    assert all(text in outcome.err for text in expected_text)


def test_class_missing_from_test_keeps_the_ids_aligned(run_cli, tmp_path):
    write_image_directory(tmp_path / "pets/train", ["ant", "bee", "cow"], 4)
    write_image_directory(tmp_path / "pets/test", ["ant", "bee", "cow"], [1, 2, 3], seed=1)
    shutil.rmtree(tmp_path / "pets/test/bee")
    outcome = run_cli(SPLIT, "pets")
    assert outcome.json["per_class"]["test"] == [1, 0, 3]
    assert "'bee' has no test images" in outcome.err
    [record] = harness.evaluate("ssl", NearestMean, data="pets", shots=2, seed=0)
    assert record.metrics["accuracy"] == 100


@pytest.mark.parametrize("protocol", ["ssl", "ossl", "owssl", "ltssl"])
def test_unequal_classes_account_for_every_image(run_cli, tmp_path, protocol):
    write_image_directory(tmp_path / "pets", ["ant", "bee", "cow", "dog"], [30, 7, 12, 9])
    summary = run_cli(f"split --protocol {protocol} --shots 2 --json --data pets").json
    assert sum(summary["counts"].values()) + summary["left_out"] == 58
    assert (summary["left_out"] == 0) == (protocol in ("ssl", "owssl"))
    assert f"{summary['left_out']} images left out" in run_cli(f"split --protocol {protocol} --shots 2 --data pets").out


def test_duplicate_of_test_image_is_excluded(run_cli, tmp_path):
    root = tmp_path / "pets"
    write_image_directory(root / "train", ["cat", "dog"], 4)
    write_image_directory(root / "test", ["cat", "dog"], 2, seed=1)
    expected = run_cli(SPLIT, root).json["fingerprint"]
    for target in ("train/cat/again.bmp", "unlabeled/again.png"):
        save_image(Image.open(root / "test/cat/0.png"), root / target)
    outcome = run_cli(SPLIT, root)
    assert (outcome.json["fingerprint"], outcome.json["left_out"]) == (expected, 2)
    assert "2 duplicate images" in outcome.err


def test_copies_are_dropped_before_a_test_part_is_held_out(run_cli, pets):
    expected = run_cli(SPLIT, pets).json["fingerprint"]
    for file in list(pets.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    assert run_cli(SPLIT, pets).json["fingerprint"] == expected


@pytest.mark.parametrize("suffix", ["", "@jpeg75"])
def test_duplicates_with_conflicting_labels_are_reported_and_excluded(run_cli, pets, suffix):
    shutil.copy(pets / "cat/3.png", pets / "dog/stray.png")
    outcome = run_cli(SPLIT, f"pets{suffix}")
    assert all(str(pets / name) in outcome.err for name in ("cat/3.png", "dog/stray.png"))
    assert outcome.json["left_out"] == 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [13_000, 60_000])
def test_image_over_pixel_limit_is_refused_by_header(run_cli, pets, size):
    content = bytearray((pets / "cat/0.png").read_bytes())
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (pets / "cat/huge.png").write_bytes(content)
    outcome = run_cli(SPLIT, pets)
    assert outcome.code == 2
    assert f"huge.png has more pixels than the limit of {decode.MAX_PIXELS:,}" in outcome.err


def test_file_over_size_limit_is_refused_without_reading(run_cli, pets):
    with (pets / "cat/huge.png").open("wb") as file:
        file.truncate(decode.MAX_FILE_BYTES + 1)
    outcome = run_cli(SPLIT, pets)
    assert (outcome.code, "huge.png is larger than the limit of 1 GiB" in outcome.err) == (2, True)


def test_too_many_classes_are_refused_before_any_decoding(run_cli, pets):
    for number in range(directory.MAX_CLASSES - 1):
        (pets / str(number)).mkdir()
    outcome = run_cli(SPLIT, pets)
    assert (outcome.code, outcome.err) == (2, f"Error: {pets} has 10,001 classes; the limit is 10,000.\n")


@pytest.mark.parametrize("suffix", ["", "@4px"])
def test_diagnostics_list_skipped_files_duplicates_and_conflicts(pets, monkeypatch, suffix):
    monkeypatch.setattr(directory, "SUPPORTS_HEIC", False)
    save_image(make_photo(300, 200), pets / "cat/wide.png")
    for source, target in [("cat/0", "cat/again"), ("cat/1", "dog/stray"), ("cat/2", "loose")]:
        shutil.copy(pets / f"{source}.png", pets / f"{target}.png")
    for name in ("dog/empty.png", "dog/a.heic"):
        (pets / name).touch()
    for _ in ("decoded", "cached"):
        data = load_test_dataset(harness.Folder(pets, skip_unreadable=True), suffix)
        names, diagnostics = [Path(path).relative_to(pets).as_posix() for path in data.paths], data.diagnostics
        assert {Path(skipped.path).name for skipped in diagnostics.skipped} == {"loose.png", "empty.png", "a.heic"}
        [(retained_index, [dropped_index])], [conflict] = diagnostics.duplicates, diagnostics.conflicts
        assert {names[retained_index], names[dropped_index]} == {"cat/0.png", "cat/again.png"}
        assert [names[index] for index in conflict.indices] == ["cat/1.png", "dog/stray.png"]
        assert sorted([*diagnostics.dropped_indices, *data.catalog.train, *data.catalog.test]) == list(range(19))
        wide_index = names.index("cat/wide.png")
        assert data.sizes[wide_index].tolist() == [300, 200]
        assert np.array_equal(data.load_image(wide_index), make_photo(300, 200))
        assert data.held_out


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [("nowhere", "not a directory"), ("pets@jpeg50", "@jpeg75"), ("gone.parquet", "does not exist"), ("hf:x", "OWNER")],
)
def test_invalid_data_argument_is_refused_before_decoding(run_cli, pets, data, expected_text):
    outcome = run_cli(SPLIT, data)
    assert (outcome.code, expected_text in outcome.err, outcome.err.count("\n")) == (2, True, 1)
