"""Look up the image file that a table's cell names."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from harness.data.readers import directory
from harness.data.readers.parts import parse_role, parse_sibling_roles

# Annotation tools store an upload as `/data/upload/<project>/<8 hex digits>-<name>`.
_UPLOAD_DIRECTORY = re.compile(r".*/upload/\d+/")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
# No file name contains a slash, so these keys match only uploads.
_UPLOAD_KEY = "upload/"


class ImageIndex:
    """The images under `root`. The directory is scanned only when a name is not an existing path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.loose_pool_files: set[str] = set()
        """Images that are known to be unlabeled, although they are outside `unlabeled/`."""

    @cached_property
    def files(self) -> list[str]:
        return list(directory.list_image_files(self.root))

    def find_files(self, name: str, base_directory: Path) -> list[str]:
        """The best matches: by path from `base_directory`, else by file name, else by stem."""
        name = name.replace("\\", "/")
        path = os.path.normpath(os.path.join(base_directory, name))
        if os.path.isfile(path):
            return [path]
        name, is_upload = _UPLOAD_DIRECTORY.subn("", name)
        if re.fullmatch(r"\d+\.0", name):  # An integer id that pandas wrote as a float.
            name = name.removesuffix(".0")
        url_path = unquote(name.replace("?d=", "/").partition("?")[0])
        for spelling in dict.fromkeys([name, url_path, _UPLOAD_PREFIX.sub("", url_path)]):
            *directories, file_name = _normalize_name(spelling).split("/")
            matches = self._files_by_key.get(file_name, [])
            if not matches and is_upload:
                matches = self._files_by_key.get(_UPLOAD_KEY + file_name, [])
            if not matches and file_name.endswith(directory.IMAGE_SUFFIXES):
                matches = self._files_by_key.get(os.path.splitext(file_name)[0], [])
            directories = [component for component in directories if component not in ("", ".", "..")]
            if directories and (directories[-1] in self._directory_names or os.path.isdir(os.path.dirname(path))):
                # A missing `cat/1.png` must not match `dog/1.png`.
                matches = [file for file in matches if directories[-1] in _split_directories(file)]
            if matches:
                return _select_closest(matches, directories, spelling.rpartition("/")[2])
        return []

    def list_directories(self, file: str) -> list[str]:
        """The names of the directories between `root` and `file`; none for a file outside `root`."""
        prefix = os.path.join(self.root, "")
        return file[len(prefix) :].split(os.sep)[:-1] if file.startswith(prefix) else []

    def get_role(self, directory_name: str) -> str | None:
        return self._top_level_roles.get(directory_name) or parse_role(directory_name)

    def is_in_pool(self, file: str) -> bool:
        return "unlabeled" in map(self.get_role, self.list_directories(file))

    @cached_property
    def _top_level_roles(self) -> dict[str, str]:
        return parse_sibling_roles(entry.name for entry in directory.list_entries(self.root) if entry.is_dir())

    @cached_property
    def _files_by_key(self) -> dict[str, list[str]]:
        files_by_key = defaultdict(list)
        for file in self.files:
            name = _normalize_name(os.path.basename(file))
            for key in (name, os.path.splitext(name)[0]):
                files_by_key[key].append(file)
            if (upload_name := _sanitize_upload_name(name)) != name:
                files_by_key[_UPLOAD_KEY + upload_name].append(file)
        return files_by_key

    @cached_property
    def _directory_names(self) -> set[str]:
        return {_normalize_name(name) for file in self.files for name in self.list_directories(file)}


def _select_closest(files: list[str], directories: list[str], file_name: str) -> list[str]:
    """The files that share the most trailing directories with the cell, and then its letter case."""
    if len(files) == 1:
        return files

    def compute_similarity(file: str) -> tuple[int, bool]:
        pairs = zip(reversed(_split_directories(file)), reversed(directories), strict=False)
        is_equal = [first == second for first, second in pairs]
        stem = os.path.splitext(directory.normalize_unicode(os.path.basename(file)))[0]
        return [*is_equal, False].index(False), directory.normalize_unicode(file_name).startswith(stem)

    similarities = [compute_similarity(file) for file in files]
    best = max(similarities)
    return [file for file, similarity in zip(files, similarities, strict=True) if similarity == best]


def _split_directories(file: str) -> list[str]:
    return _normalize_name(file).split(os.sep)[:-1]


def _sanitize_upload_name(name: str) -> str:
    """Label Studio stores `my photo (1).jpg` as `my_photo_1.jpg`."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _normalize_name(name: str) -> str:
    return directory.normalize_unicode(name).lower()
