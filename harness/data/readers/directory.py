"""Read trees of class directories, with or without part directories."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from pathlib import Path

from harness.api.dataset import Listing, Sample, Skipped
from harness.data.decode import SUPPORTS_HEIC
from harness.data.readers.labels import merge_spellings
from harness.data.readers.parts import ROLES, parse_role, parse_sibling_roles, parse_subdirectory_roles
from harness.utils.errors import InputError
from harness.utils.logging import logger

MAX_CLASSES = 10_000
HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (*".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif".split(), *HEIC_SUFFIXES)  # noqa: SIM905
# Lowercase. Thumbnails, trash and snapshots of NAS systems, photo managers and operating systems.
SYSTEM_DIRECTORIES = frozenset(
    {
        *("__macosx", "__pycache__", "$recycle.bin", "system volume information", "lost+found", "_vti_cnf"),
        *("@eadir", "@__thumb", "@recycle", "@recently-snapshot", "@transcode", "#recycle", "#snapshot", "~snapshot"),
    }
)
_THUMBNAIL_DIRECTORY = re.compile(r"[\W_]*(?:thumb(?:nail)?|preview)s?[\W_\d]*", re.IGNORECASE)

ClassFiles = dict[str, list[str]]


def read_tree(root: Path, listed_elsewhere: Container[str] = ()) -> Listing:
    """Read `<class>/…`, `<part>/<class>/…` or `<class>/<part>/…`; `unlabeled/` is never a class.

    Files in `listed_elsewhere` are not reported for being outside the class directories.
    """
    roles = _find_part_directories(root)
    loose_files: list[str] = []
    pool_directories = [roles["unlabeled"]] if "unlabeled" in roles else []
    if "train" in roles:
        pool_directories += [
            Path(entry.path) for entry in list_entries(roles["train"]) if entry.is_dir() and is_pool_name(entry.name)
        ]
    train_directory = roles.get("train", root)
    parts = {"train": _list_class_files(train_directory, loose_files, excluded=[*roles.values(), *pool_directories])}
    parts |= {role: _list_class_files(roles[role], loose_files) for role in ("val", "test") if role in roles}
    check_class_count(root, len(parts["train"]))
    if not parts["train"]:
        if "train" not in roles and (held_out := roles.get("test") or roles.get("val")):
            raise InputError(f"{root} has {held_out.name}/, but train/ is missing. Add it, or give {held_out} itself.")
        raise InputError(
            f"{root} has no class directories. Put each class's images in a directory named after it, or add a "
            "table with the columns `file` and `label`."
        )
    if not parts.get("val") and not parts.get("test"):
        parts = _split_by_subdirectory(train_directory, parts["train"])
    parts = _merge_class_spellings(parts)
    unlabeled = [file for directory in pool_directories for file in list_image_files(directory)]
    skipped = _skip_loose_files([file for file in loose_files if file not in listed_elsewhere])
    skipped += skip_unsupported_heic([unlabeled, *(files for part in parts.values() for files in part.values())])

    train = parts["train"]
    for role, part in parts.items():
        if unknown_classes := [f"{name!r} ({len(files)} images)" for name, files in part.items() if name not in train]:
            location = roles[role].name if role in roles else role
            raise InputError(f"Only {location}/ has the class {', '.join(unknown_classes)}; training has 0 of it.")
    classes = sorted(train)
    if empty_classes := [repr(name) for name in classes if not train[name]]:
        raise InputError(
            f"These classes have 0 images to train on: {', '.join(empty_classes)}. Add images or remove them."
        )

    labels = {name: label for label, name in enumerate(classes)}
    test_role = "test" if any(parts.get("test", {}).values()) else "val"
    samples = [
        Sample(file, labels[name], "test" if role == test_role else "train")
        for role, part in parts.items()
        for name, files in part.items()
        for file in files
    ]
    return Listing(classes, samples + [Sample(file, None, "unlabeled") for file in unlabeled], skipped=skipped)


def is_pool_name(name: str) -> bool:
    return parse_role(name) == "unlabeled"


def find_first_role(name: str) -> str | None:
    """The role of the first word of `name` that has one, as in `test-00000` or `training_set`."""
    return next((ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in ROLES), None)


def has_class_directories(root: Path) -> bool:
    """Whether at least two directories of images are where `read_tree` expects classes."""
    directories = [entry for entry in list_entries(root) if entry.is_dir() and any(list_image_files(entry.path))]
    role_by_name = parse_sibling_roles(entry.name for entry in directories)
    roles = [role_by_name.get(entry.name) for entry in directories]
    if roles.count(None) + bool(None in roles and "train" in roles) >= 2:
        return True
    return "train" in roles and has_class_directories(Path(directories[roles.index("train")].path))


def check_class_count(source: Path, count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{source} has {count:,} classes; the limit is {MAX_CLASSES:,}.")


def list_image_files(directory: str | Path, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Every image at any depth. Symbolic links are followed, except in a cycle."""
    if (real_path := os.path.realpath(directory)) in _ancestors:
        return
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from list_image_files(entry.path, (*_ancestors, real_path))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.path


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """A directory's entries, without hidden files, system directories and thumbnails."""
    with os.scandir(directory) as iterator:
        visible_entries = [
            entry for entry in iterator if entry.name[0] != "." and entry.name.lower() not in SYSTEM_DIRECTORIES
        ]
    return sorted(
        (entry for entry in visible_entries if not _is_thumbnail_directory(entry, visible_entries)),
        key=lambda entry: entry.name,
    )


def _is_thumbnail_directory(entry: os.DirEntry[str], siblings: Sequence[os.DirEntry[str]]) -> bool:
    """`thumbs/` may be a class, so its files must also be named after the images beside it."""
    if not (entry.is_dir() and _THUMBNAIL_DIRECTORY.fullmatch(entry.name)):
        return False
    stems = [os.path.splitext(sibling.name)[0] for sibling in siblings if sibling.name.lower().endswith(IMAGE_SUFFIXES)]
    names = islice((name for name in sorted(os.listdir(entry.path)) if name[0] != "."), 20)
    pattern = r"(?:(?<![^\W_])|thumb(?:nail)?|tn){}(?![^\W_])"
    return any(re.search(pattern.format(re.escape(stem)), name) for name in names for stem in stems if stem in name)


def _find_part_directories(root: Path) -> dict[str, Path]:
    """The directories that are parts, by role. A `train` of images beside `bus` and `car` is a class."""
    directories = [Path(entry.path) for entry in list_entries(root) if entry.is_dir()]
    role_by_name = parse_sibling_roles(directory.name for directory in directories)
    class_directories = [path for path in directories if path.name not in role_by_name and any(list_image_files(path))]
    roles: dict[str, Path] = {}
    for directory in directories:
        if (role := role_by_name.get(directory.name)) is None:
            continue
        children = [entry for entry in list_entries(directory) if entry.is_dir()]
        if class_directories and role != "unlabeled" and _is_class_directory(directory, children):
            continue
        if role in roles:
            raise InputError(f"{root} has both {roles[role].name}/ and {directory.name}/. Merge them.")
        # Unpacking an archive often gives `training_set/training_set/<class>/`.
        is_wrapper = [child.name for child in children] == [directory.name] and has_class_directories(Path(children[0]))
        roles[role] = directory / directory.name if is_wrapper else directory
    if "train" in roles and class_directories:
        raise InputError(
            f"{roles['train']} has sub-directories, so it may be the training part, but "
            f"{class_directories[0].name}/ beside it has images, so it may be a class. Move one of them, or rename it."
        )
    return roles


def _is_class_directory(directory: Path, children: Sequence[os.DirEntry[str]]) -> bool:
    """For a directory that is named like a part and is beside classes."""
    if children:
        return len(parse_subdirectory_roles([child.name for child in children])) == len(children) > 1
    # `valid` beside `invalid` is a class, as `train` beside `bus` is.
    return parse_role(directory.name) in (None, "train") or directory.name.lower() == "valid"


def _list_class_files(directory: Path, loose_files: list[str], excluded: Sequence[Path] = ()) -> ClassFiles:
    """Images that are in no class directory are appended to `loose`."""
    classes: ClassFiles = {}
    for entry in list_entries(directory):
        if not entry.is_dir():
            if entry.is_file() and entry.name.lower().endswith(IMAGE_SUFFIXES):
                loose_files.append(entry.path)
        elif Path(entry.path) not in excluded:
            if entry.name != entry.name.encode(errors="replace").decode():
                raise InputError(f"The name of the directory {os.fsencode(entry.path)!r} is not UTF-8. Rename it.")
            files = list_image_files(entry.path, (os.path.realpath(directory),))
            classes.setdefault(normalize_unicode(entry.name), []).extend(files)
    return classes


def _split_by_subdirectory(directory: Path, classes: ClassFiles) -> dict[str, ClassFiles]:
    """Class files by role, for `<class>/<part>/…`. A stray `test/` in a minority of the classes is not a split."""
    parts: dict[str, ClassFiles] = {"train": {name: [] for name in classes}, "val": {}, "test": {}}
    split_classes = set()
    prefix_length = len(os.path.join(directory, ""))
    for name, files in classes.items():
        subdirectories = ["".join(file[prefix_length:].split(os.sep)[1:-1][:1]) for file in files]
        role_by_name = parse_subdirectory_roles(set(subdirectories))
        for file, subdirectory in zip(files, subdirectories, strict=True):
            role = role_by_name.get(subdirectory)
            if role in parts:
                split_classes.add(name)
            parts[role if role in parts else "train"].setdefault(name, []).append(file)
    return parts if 2 * len(split_classes) > len(classes) else {"train": classes}


def _merge_class_spellings(parts: dict[str, ClassFiles]) -> dict[str, ClassFiles]:
    """Make `Cat/` and `cat/` one class, spelled as in the training part."""
    counts = Counter({name: 0 for part in parts.values() for name in part})
    counts.update({name: 1 + len(files) for name, files in parts["train"].items()})
    spellings = merge_spellings(counts)
    if renamed := [f"{name}/ as {spelling}/" for name, spelling in spellings.items() if name != spelling]:
        logger.info(f"Reading {', '.join(renamed)}.")
    merged: dict[str, ClassFiles] = {role: {} for role in parts}
    for role, part in parts.items():
        for name, files in part.items():
            merged[role].setdefault(spellings[name], []).extend(files)
    return merged


def _skip_loose_files(files: Sequence[str]) -> list[Skipped]:
    if files:
        logger.warning(
            f"{len(files)} images, such as {files[0]}, are in no class directory and are skipped. "
            "Images without a class belong in unlabeled/."
        )
    return [Skipped(file, "is in no class directory") for file in files]


def skip_unsupported_heic(file_lists: Sequence[list[str]]) -> list[Skipped]:
    """Remove from each list the files that need a missing plugin."""
    heic_files = (
        []
        if SUPPORTS_HEIC
        else [file for files in file_lists for file in files if file.lower().endswith(HEIC_SUFFIXES)]
    )
    if not heic_files:
        return []
    logger.warning(
        f"{len(heic_files)} HEIC images are skipped; `pip install pillow-heif` reads them: {', '.join(heic_files)}"
    )
    for files in file_lists:
        files[:] = [file for file in files if not file.lower().endswith(HEIC_SUFFIXES)]
    return [Skipped(file, "is HEIC, which needs `pip install pillow-heif`") for file in heic_files]


def normalize_unicode(name: str) -> str:
    """Normalize to NFC. macOS stores decomposed accents, and a class must have one name on every system."""
    return unicodedata.normalize("NFC", name)
