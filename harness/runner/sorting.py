"""Copying or linking classified images into a directory for each class: what `predict --sort-into` does."""

import os
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

from pathvalidate import sanitize_filename

from harness.runner import predict
from harness.runner.prediction import Prediction
from harness.runner.saved_model import Model, load
from harness.utils import hardware
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_file, hash_json, report_write_errors
from harness.utils.logging import logger, show_progress

LOW_CONFIDENCE_DIRECTORY = "_low_confidence"
REJECTED_DIRECTORY = "_rejected"
DEFAULT_MIN_CONFIDENCE = 0.7
MAX_DIRECTORY_NAME_BYTES = 100
MAX_FILE_NAME_BYTES = 255


def sort_images(
    model: Model | str | Path,
    images: str | Path | Iterable[str | Path],
    output_directory: str | Path,
    *,
    link: bool = False,
    min_confidence: float = DEFAULT_MIN_CONFIDENCE,
    always_classify: bool = False,
    skip_unreadable: bool = False,
) -> dict[str, Path]:
    """Classify files and directories, and copy or link each image into its class's directory.

    Returns each file's path under `output_directory`.
    """
    sorter = ImageSorter(expand_user(output_directory), link, min_confidence)
    paths = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    files = sorter.find_images([expand_user(path) for path in paths])
    model = model if isinstance(model, Model) else load(model)
    with hardware.configure_device(model.device):
        predictions = predict.predict(model, files, skip_unreadable=skip_unreadable, always_classify=always_classify)
    return sorter.sort_predictions(predictions, model.classes)


@dataclass(frozen=True)
class ImageSorter:
    """It only adds files: none is moved, replaced or deleted."""

    output_directory: Path
    link: bool = False
    min_confidence: float = DEFAULT_MIN_CONFIDENCE

    def __post_init__(self) -> None:
        if not (isinstance(self.min_confidence, int | float) and 0 <= self.min_confidence <= 1):
            raise InputError(f"min_confidence={self.min_confidence!r}, expected a number from 0 to 1.")
        _check_directory(self.output_directory)

    def find_images(self, paths: Sequence[Path]) -> list[str]:
        """`predict.find_images`, without the output directory's images if it lies in one of `paths`."""
        files, root = predict.find_images(paths), self.output_directory.resolve()
        if not any(root.is_relative_to(expand_user(path).resolve()) for path in paths):
            return files
        is_in_output = cache(lambda directory: Path(directory).resolve().is_relative_to(root))
        outside_files = [file for file in files if not is_in_output(os.path.dirname(file))]
        if not outside_files:
            raise InputError(
                f"All the images are in the output directory {self.output_directory}, which is not searched. Sort "
                f"them into another, such as {self.output_directory / 'sorted'}."
            )
        if skipped_count := len(files) - len(outside_files):
            logger.info(f"Skipped {skipped_count:,} image(s) in the output directory {self.output_directory}.")
        return outside_files

    def sort_predictions(self, predictions: Mapping[str, Prediction], classes: Sequence[str]) -> dict[str, Path]:
        """Returns each file's path in the output directory, where an earlier run may have put it."""
        # An open-world model also predicts clusters, which are not among its classes.
        directory_names = _name_directories([*classes, *(item.nearest_class for item in predictions.values())])
        names = [*directory_names.values(), LOW_CONFIDENCE_DIRECTORY, REJECTED_DIRECTORY]
        for name in names:
            _check_directory(self.output_directory / name)
        targets: dict[str, Path] = {}
        added_counts: Counter[str] = Counter()
        elsewhere_count = 0
        with report_write_errors(self.output_directory, "--sort-into"):
            directories = {name: _TargetDirectory(self.output_directory / name) for name in names}
            existing_files = _ContentIndex(file for directory in directories.values() for file in directory.files)
            with show_progress("sorting", len(predictions)) as advance:
                for file, prediction in predictions.items():
                    name = self._select_directory(prediction, directory_names)
                    if target := existing_files.pop_equal_file(Path(file)):
                        elsewhere_count += target.parent.name != name
                    else:
                        target = directories[name].add_file(Path(file), self.link)
                        added_counts[name] += 1
                    targets[file] = target
                    advance(1)
        self._log_summary(added_counts, len(targets) - added_counts.total(), elsewhere_count)
        return targets

    def _select_directory(self, prediction: Prediction, directory_names: Mapping[str, str]) -> str:
        if prediction.name is None:
            return REJECTED_DIRECTORY
        # Rounded, so that the directory agrees with the confidence in the CSV.
        if round(prediction.confidence, predict.DECIMAL_COUNT) < self.min_confidence:
            return LOW_CONFIDENCE_DIRECTORY
        return directory_names[prediction.name]

    def _log_summary(self, added_counts: Counter[str], existing_count: int, elsewhere_count: int) -> None:
        total = added_counts.total()
        low_count, rejected_count = added_counts[LOW_CONFIDENCE_DIRECTORY], added_counts[REJECTED_DIRECTORY]
        logger.info(
            f"{'Linked' if self.link else 'Copied'} {total:,} image(s) into {self.output_directory}: "
            f"{total - low_count - rejected_count:,} by class, {low_count:,} in {LOW_CONFIDENCE_DIRECTORY} and "
            f"{rejected_count:,} in {REJECTED_DIRECTORY}."
            + (f" {existing_count:,} were there already." if existing_count else "")
        )
        if elsewhere_count:
            logger.warning(
                f"{elsewhere_count:,} image(s) stay in another directory than this model gives them. To sort them "
                "again, use a new output directory."
            )


class _TargetDirectory:
    """Creates a directory, and gives each added file a name that is unused on any file system."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        entries = sorted(path.iterdir())
        self.path, self.files = path, [entry for entry in entries if entry.is_file()]
        self._used_names = {_fold_name(entry.name) for entry in entries}
        # A counter for each name, so that many files of one name take linear time.
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))

    def add_file(self, source: Path, link: bool) -> Path:
        name = source.name
        while _fold_name(name) in self._used_names:
            name = _add_number(source, next(self._numbers[source.name]))
        self._used_names.add(_fold_name(name))
        target = self.path / name
        if link:
            target.symlink_to(source.resolve())
        else:
            _copy_exclusively(source, target)
        return target


class _ContentIndex:
    """Finds files by content. Only files of equal size are read."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files_by_size: defaultdict[int, list[Path]] = defaultdict(list)
        self._files_by_hash: defaultdict[str, list[Path]] = defaultdict(list)
        for file in files:
            self._files_by_size[file.stat().st_size].append(file)

    def pop_equal_file(self, source: Path) -> Path | None:
        """Each file is returned once, so that two equal sources keep a file each."""
        if (unread_files := self._files_by_size.get(source.stat().st_size)) is None:
            return None
        while unread_files:
            file = unread_files.pop()
            self._files_by_hash[hash_file(file)].append(file)
        if not (matches := self._files_by_hash[hash_file(source)]):
            return None
        match = next((file for file in matches if file.name == source.name), matches[-1])
        matches.remove(match)
        return match


def _check_directory(path: Path) -> None:
    existing_path = next(candidate for candidate in (path, *path.absolute().parents) if os.path.lexists(candidate))
    if not existing_path.is_dir():
        raise InputError(f"Cannot sort images into {path}: {existing_path} exists, and is not a directory.")


def _name_directories(classes: Iterable[str]) -> dict[str, str]:
    """A directory name for each class that is valid, visible and distinct on Linux, macOS and Windows."""
    names = {name: _sanitize_name(name) for name in classes}
    while True:
        counts = Counter(map(_fold_name, [*names.values(), LOW_CONFIDENCE_DIRECTORY, REJECTED_DIRECTORY]))
        if not (collisions := [name for name, directory in names.items() if counts[_fold_name(directory)] > 1]):
            return names
        for name in collisions:
            names[name] += f"-{hash_json(name)[:6]}"


def _sanitize_name(name: str) -> str:
    # A leading dot would hide the directory, and Windows drops trailing dots and spaces.
    text = name.encode(errors="replace")[:MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore").strip(". ")
    return sanitize_filename(text, "_", platform="universal", fs_encoding="utf-8") or "_"


def _fold_name(name: str) -> str:
    """Equal for names that a file system may treat as one."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold())


def _add_number(source: Path, number: int) -> str:
    stem, ending = source.stem, f"-{number}{source.suffix}"
    while stem and len(os.fsencode(stem + ending)) > MAX_FILE_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def _copy_exclusively(source: Path, target: Path) -> None:
    """Raises `FileExistsError` if another process has created `target`. A failed copy is removed."""
    target.touch(exist_ok=False)
    try:
        shutil.copy2(source, target)
    except BaseException:
        target.unlink()
        raise
