"""The base class of the shipped sets, which users may already have in their official layout or as class directories."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from harness.api.dataset import Listing, Sample
from harness.data.datasets.published import PublishedDataset
from harness.data.download import get_file_name, unpack
from harness.data.readers.directory import list_image_files, read_tree
from harness.utils.errors import InputError
from harness.utils.files import get_data_directory


class OfficialDataset(PublishedDataset):
    """The search order is: the official layout, its archives, class directories, then a download.

    The first of `downloads` is an archive, and the checksums are the published MD5s.
    """

    mirror = True
    official_directory_name: str
    """The directory of the official layout, in HARNESS_DATA."""
    required_entries: tuple[str, ...]
    """The files and directories that the official layout must contain."""
    download_directory_name: str = ""
    """The directory in HARNESS_DATA that downloads are saved in."""
    download_instructions: str = ""
    """For a set without `downloads`. `{}` is replaced by the target directory."""

    @abstractmethod
    def read_files(self, root: Path) -> Listing: ...

    def remap_classes(self, tree: Listing) -> Listing:
        """Map a listing of class directories to the official classes and label order."""
        return tree

    def list_official_files(self, root: Path) -> Iterable[str | Path]:
        return [*(root / name for name in self.required_entries), *list_image_files(root)]

    @property
    def download_directory(self) -> Path:
        return get_data_directory() / self.download_directory_name

    @property
    def directory(self) -> Path:
        """The parent of `train/` and `test/` with class directories. It may also contain the official layout."""
        return get_data_directory() / self.name

    @property
    def error_hint(self) -> str:
        if not self.downloads:
            return self.download_instructions.format(get_data_directory() / self.official_directory_name)
        return f"Get {', '.join(self.downloads)} and put the download in {self.download_directory}"

    def is_available(self) -> bool:
        return bool(self._find_official_directory() or self.find_archive()) or (self.directory / "train").is_dir()

    def files(self) -> Iterable[str | Path]:
        if isinstance(self._local_copy, Listing):
            return [str(sample.image) for sample in self._local_copy.samples]
        return self.list_official_files(self._local_copy)

    def _read_local_copy(self) -> Listing:
        local_copy = self._local_copy
        return self.remap_classes(local_copy) if isinstance(local_copy, Listing) else self.read_files(local_copy)

    def _locate_files(self) -> Path:
        return self.directory if isinstance(self._local_copy, Listing) else self._local_copy

    def find_archive(self) -> Path | None:
        """The official archive, if it and all other downloads exist."""
        names = [get_file_name(url) for url in self.downloads]
        directories = (self.download_directory, self.directory) if names else ()
        return next(
            (directory / names[0] for directory in directories if all((directory / name).is_file() for name in names)),
            None,
        )

    def unpack(self, archive: Path) -> None:
        unpack(archive)

    @cached_property
    def _local_copy(self) -> Path | Listing:
        if root := self._find_official_directory():
            return root
        archive = self.find_archive()
        if not archive and (self.directory / "train").is_dir():
            return read_tree(self.directory)
        archive = archive or self._download_files()[0]
        self.unpack(archive)
        if root := self._find_official_directory():
            return root
        raise InputError(
            f"After unpacking {archive}, {self.official_directory_name}/ still lacks one of "
            f"{', '.join(self.required_entries)}. Delete that directory. {self.error_hint}"
        )

    def _find_official_directory(self) -> Path | None:
        roots = (
            get_data_directory() / self.official_directory_name,
            self.directory / self.official_directory_name,
            self.directory,
        )
        return next((root for root in roots if all((root / name).exists() for name in self.required_entries)), None)


def read_class_list(file: str) -> list[str]:
    return (Path(__file__).parent / "classes" / file).read_text("utf-8").splitlines()


def index_classes(classes: Iterable[str]) -> dict[str, int]:
    return {name: label for label, name in enumerate(classes)}


def relabel_samples(tree: Listing, labels: Mapping[str, int]) -> list[Sample]:
    """The samples of `tree`, with `labels` by class name. Classes that `labels` lacks are dropped."""
    return [
        sample if sample.label is None else sample._replace(label=labels[tree.classes[sample.label]])
        for sample in tree.samples
        if sample.label is None or tree.classes[sample.label] in labels
    ]
