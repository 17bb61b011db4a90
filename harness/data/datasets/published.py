"""The base class of published data sets: download them, verify them, and refuse an incomplete copy."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.api.dataset import Dataset, Listing, Part
from harness.data.download import download, extract_verified_files, get_file_name
from harness.data.readers.directory import list_entries, read_tree
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import get_data_directory, hash_json


class PublishedDataset(Dataset):
    """A data set that is downloaded on first use. Set `name` and `downloads`.

    Override `read_files` unless the downloads contain class directories.
    """

    curated = True
    downloads: Mapping[str, str] = {}
    """Each URL's SHA-256. Zip and tar archives are unpacked, and other files are used as they are."""
    expected_counts: Mapping[Part, int] = {}
    """The published image count of each part. A copy with other counts is refused."""

    def read_files(self, root: Path) -> Listing:
        """`root` has the content of all downloads, without a top-level directory that encloses everything."""
        return read_tree(root)

    @property
    def download_directory(self) -> Path:
        return get_data_directory() / self.name

    @property
    def error_hint(self) -> str:
        if not self.downloads:
            return f"Set {type(self).__name__}.downloads to a dict of each URL's SHA-256."
        return f"Delete {self._content_directory} to unpack it again."

    @property
    def cache_version(self) -> str:
        """A published set always has files, so they need not be listed again."""
        return self.version

    def is_available(self) -> bool:
        paths = self._list_download_paths()
        return self._content_directory.is_dir() or (bool(paths) and all(path.is_file() for path in paths))

    def files(self) -> Iterable[str | Path]:
        return sorted(path for path in self._locate_files().rglob("*") if path.is_file())

    def read(self) -> Listing:
        location = self._locate_files()
        try:
            listing = self._read_local_copy()
            samples = list(listing.samples)
        except HarnessError, MemoryError:
            raise
        except Exception as error:  # Each format's reader raises different exception types.
            raise InputError(f"{location} is damaged ({type(error).__name__}: {error}). {self.error_hint}") from error
        counts = Counter(sample.part for sample in samples)
        for part, expected_count in self.expected_counts.items():
            if counts[part] != expected_count:
                raise InputError(
                    f"{location} has {counts[part]:,} {part} images, and {self.name} has {expected_count:,}. "
                    f"{self.error_hint}"
                )
        train_labels = {sample.label for sample in samples if sample.part == "train"}
        if missing_classes := [name for label, name in enumerate(listing.classes) if label not in train_labels]:
            raise InputError(
                f"{location} lacks {len(missing_classes)} classes, such as {missing_classes[0]!r}. {self.error_hint}"
            )
        return Listing(listing.classes, samples, listing.names)

    @property
    def _content_directory(self) -> Path:
        """Named after the checksums, so that a new release is never confused with an earlier one."""
        return self.download_directory / f"content-{hash_json(sorted(map(str.lower, self.downloads.values())))[:8]}"

    def _locate_files(self) -> Path:
        if not (root := self._content_directory).is_dir():
            extract_verified_files(dict(zip(self._download_files(), self.downloads.values(), strict=True)), root)
        entries = list_entries(root)
        return Path(entries[0]) if len(entries) == 1 and entries[0].is_dir() else root

    def _read_local_copy(self) -> Listing:
        return self.read_files(self._locate_files())

    def _list_download_paths(self) -> list[Path]:
        return [self.download_directory / get_file_name(url) for url in self.downloads]

    def _download_files(self) -> list[Path]:
        paths, urls = self._list_download_paths(), list(self.downloads)
        if not paths:
            raise InputError(
                f"{self.name} is not in {get_data_directory()}, and has no automatic download. {self.error_hint}"
            )
        if len(set(paths)) < len(paths):
            raise InputError(f"The URLs in {type(self).__name__}.downloads must end in distinct file names.")
        for number, (url, path) in enumerate(zip(urls, paths, strict=True), 1):
            try:
                download(url, path, self.downloads[url])
            except InputError:
                raise
            except HarnessError as error:
                remaining_urls = "".join(f", and likewise {other_url}" for other_url in urls[number:])
                raise HarnessError(f"{error}{remaining_urls}") from None
        return paths
