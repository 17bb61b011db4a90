"""The steps of `harness suggest`: read the labels, sample and encode images, select, and write the round's files."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.data.readers.partial_labels import PartialLabels, read_partial_labels
from harness.data.readers.user_data import Folder, Table
from harness.kit.backbones import BackboneConfig, QuantizationConfig, check_backbone_name, load_backbone
from harness.runner.arguments import build_type_error, check_integer
from harness.suggestion import rounds
from harness.suggestion.contact_sheet import render_contact_sheet
from harness.suggestion.defaults import DEFAULT_BACKBONE, DEFAULT_COUNT, MAX_COUNT
from harness.suggestion.herding import select_by_coverage
from harness.suggestion.result import Suggestions
from harness.suggestion.sampling import ImageSample, get_table_name, sample_images
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from harness.utils.errors import InputError
from harness.utils.files import expand_user
from harness.utils.logging import logger

MAX_LISTED_DIRECTORY_COUNT = 3


class _EncoderConfig(BackboneConfig, QuantizationConfig):
    """Chooses the quantization as a method does, so that both share the feature cache."""


def suggest(
    directory: str | Path | Folder,
    count: int = DEFAULT_COUNT,
    *,
    backbone: str = DEFAULT_BACKBONE,
    ignore_directories: bool = False,
    seed: int = 0,
    device: str | None = None,
) -> Suggestions:
    """Choose `count` images to label next, and write a table and a contact sheet of them into `directory`.

    `ignore_directories` reads the images in sub-directories as unlabeled. `seed` chooses the sample of a large pool.
    Invalid input raises `InputError` before the backbone loads. See `harness suggest --help`.
    """
    count, seed = check_integer("count", count), check_integer("seed", seed)
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT:,}, not {count:,}.")
    if not isinstance(backbone, str):
        raise build_type_error("backbone", backbone, "a backbone's name")
    folder = open_directory(directory)
    check_backbone_name(backbone)
    torch_device = hardware.choose_device(device)

    labels = read_partial_labels(folder.path, folder.layout, folder.skip_unreadable, ignore_directories)
    unlabeled = [file for file in labels.unlabeled if file not in labels.held_out]
    _check_pool(labels, len(unlabeled))
    skipped_files = rounds.list_skipped_files(labels.tables, unlabeled)
    sample = sample_images(folder, labels, skipped_files, count, seed)
    if len(sample.pool_rows) == 0:
        raise InputError(
            f"No image in {folder.path} is left to suggest: each of its {len(unlabeled):,} unlabeled images has an "
            "empty row in an earlier table, or is a copy of a labeled, skipped or test image. If similar images are "
            "not copies, pass --layout exact_copies=true."
        )
    if len(sample.pool_rows) < count:
        logger.warning(f"--count is {count:,}, but only {len(sample.pool_rows):,} distinct images can be suggested.")
    pool_features, labeled_features = _encode_sample(sample, backbone, torch_device)
    class_indices = sample.image_store.labels[sample.labeled_rows]
    rows = sample.pool_rows[select_by_coverage(pool_features, labeled_features, class_indices, count)].tolist()

    files = [sample.image_store.paths[row] for row in rows]
    names = [get_table_name(folder.path, file) for file in files]
    label_counts = dict(sorted(Counter(name for name, part in labels.labeled.values() if part == "train").items()))
    table_path, sheet_path = rounds.get_round_paths(folder.path, rounds.choose_round_number(folder.path))
    replaces_table = table_path.exists()
    contact_sheet = render_contact_sheet(folder.title, table_path.name, names, sample.image_store, rows, label_counts)
    rounds.write_round(table_path, sheet_path, names, contact_sheet)
    return Suggestions(
        files=[Path(file) for file in files],
        table=table_path,
        contact_sheet=sheet_path,
        label_counts=label_counts,
        unlabeled_count=len(unlabeled),
        sampled_count=sample.sampled_count,
        skipped_count=len(skipped_files),
        replaces_table=replaces_table,
    )


def open_directory(directory: str | Path | Folder, **options: Any) -> Folder:
    """`options` are those of `Folder`, for a path."""
    if isinstance(directory, Table):
        directory = directory.table
    if not isinstance(directory, Folder):
        if not expand_user(directory).is_dir():
            raise InputError(f"{directory} is not a directory. Give the directory that holds the images.")
        directory = Folder(directory, **options)
    if not os.access(directory.path, os.W_OK):
        raise InputError(
            f"{directory.path} is read-only, and the table must be written there. Give a writable directory that "
            "holds a symbolic link to it named `unlabeled`."
        )
    return directory


def _check_pool(labels: PartialLabels, unlabeled_count: int) -> None:
    names = [f"{name}/" for name in labels.class_directories]
    directories = ", ".join(names[:MAX_LISTED_DIRECTORY_COUNT] + ["…"] * (len(names) > MAX_LISTED_DIRECTORY_COUNT))
    hint = f"Directories are read as classes: {directories}. If they are not classes, pass --ignore-directories."
    if unlabeled_count:
        if names:
            logger.info(hint)
    elif not labels.labeled:
        raise InputError(f"{labels.root} has no images{' outside its test part' * bool(labels.unlabeled)}.")
    else:
        raise InputError(
            f"{labels.root} has no unlabeled training images. Add some to unlabeled/.{f' {hint}' * bool(names)}"
        )


def _encode_sample(sample: ImageSample, name: str, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """The features of the pool and of the labeled images."""
    quantization = _EncoderConfig(backbone=name).choose_device_settings(device).get("quantization", "none")
    images = sample.select_images(np.r_[sample.pool_rows, sample.labeled_rows], device)
    logger.info(f"Comparing {len(images):,} images with {name}. Their features are cached for later rounds.")
    with RunMetadata().activate(), hardware.configure_device(device):
        features = load_backbone(name, device, quantization=quantization).image_features(images).cpu().numpy()
    return features[: len(sample.pool_rows)], features[len(sample.pool_rows) :]
