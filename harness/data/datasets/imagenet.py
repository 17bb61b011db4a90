"""ImageNet (Russakovsky et al.), and the sets made from it. Classes are WordNet ids, except in ImageNet-30."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

lazy from open_clip import IMAGENET_CLASSNAMES
lazy from torchvision.datasets import imagenet

from harness.api.dataset import Listing, Part, Sample
from harness.data.datasets.official import OfficialDataset, index_classes, read_class_list, relabel_samples
from harness.data.download import DATA_VARIABLE, stage_directory
from harness.data.readers.directory import list_image_files
from harness.utils.errors import InputError
from harness.utils.files import acquire_lock, get_data_directory
from harness.utils.logging import logger

ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz")


class _ClassDirectoryDataset(OfficialDataset):
    """A set whose official layout is a training and a test directory of class directories."""

    def list_classes(self) -> Sequence[str]:
        return read_class_list(f"{self.name}.txt")

    def get_labels(self) -> Mapping[str, int]:
        """The label of each class directory."""
        return index_classes(self.list_classes())

    def list_names(self) -> Sequence[str]:
        """OpenAI's class names for CLIP, which disambiguate homonyms such as the two kinds of crane."""
        names = dict(zip(_list_wordnet_ids(), IMAGENET_CLASSNAMES, strict=True))
        return [names[wordnet_id] for wordnet_id in self.list_classes()]

    def list_official_files(self, root: Path) -> Iterable[str | Path]:
        # A directory's mtime changes when a file is added or removed, and a million `stat` calls are slow.
        return [root / part / directory for part in self.required_entries for directory in self.get_labels()]

    def read_files(self, root: Path) -> Listing:
        samples = self.list_samples(root / self.required_entries[0], "train") + self.list_samples(
            root / self.required_entries[1], "test"
        )
        return Listing(self.list_classes(), samples, self.list_names())

    def remap_classes(self, tree: Listing) -> Listing:
        return Listing(self.list_classes(), relabel_samples(tree, self.get_labels()), self.list_names())

    def list_samples(self, directory: Path, part: Part) -> list[Sample]:
        labels = self.get_labels()
        if missing_classes := [name for name in labels if not (directory / name).is_dir()]:
            raise InputError(
                f"{directory} lacks {len(missing_classes)} class directories, such as {missing_classes[0]}/. "
                f"{self.error_hint}"
            )
        return [
            Sample(file, label, part) for name, label in labels.items() for file in list_image_files(directory / name)
        ]


class ImageNet(_ClassDirectoryDataset):
    name = "imagenet"
    official_directory_name = "imagenet"
    required_entries = ("train", "val")
    expected_counts: Mapping[Part, int] = {"train": 1_281_167, "test": 50_000}
    download_instructions = (
        f"Log in at https://image-net.org and put {', '.join(ARCHIVES)} in {{}}, "
        "or else train/<WordNet id>/ and val/<WordNet id>/."
    )

    def list_classes(self) -> Sequence[str]:
        return _list_wordnet_ids()

    def find_archive(self) -> Path | None:
        root = get_data_directory() / self.official_directory_name
        return root / ARCHIVES[0] if all((root / name).is_file() for name in ARCHIVES) else None

    def unpack(self, archive: Path) -> None:
        root = archive.parent
        with acquire_lock(root / ".unpacking.lock", DATA_VARIABLE, activity="unpacking ImageNet"):
            logger.info(f"Unpacking the archives in {root}")
            try:
                imagenet.parse_devkit_archive(root)
                for name, parse in (("train", imagenet.parse_train_archive), ("val", imagenet.parse_val_archive)):
                    if not (root / name).exists():
                        with stage_directory(root / name) as temporary_path:
                            parse(root, folder=f"{temporary_path.name}/{name}")
            except RuntimeError as error:  # A wrong checksum.
                raise InputError(str(error)) from None


class ImageNet100(ImageNet):
    name = "imagenet100"
    expected_counts = {"test": 5000}

    def list_classes(self) -> Sequence[str]:
        return read_class_list(f"{self.name}.txt")


class ImageNet100Gcd(ImageNet100):
    name = "imagenet100-gcd"


class ImageNet127(ImageNet):
    name = "imagenet127"

    def list_classes(self) -> Sequence[str]:
        return [merged for merged, _, _ in _read_merged_classes()]

    def get_labels(self) -> Mapping[str, int]:
        return {
            wordnet_id: label
            for label, (_, _, members) in enumerate(_read_merged_classes())
            for wordnet_id in members.split()
        }

    def list_names(self) -> Sequence[str]:
        return [name for _, name, _ in _read_merged_classes()]


class ImageNet30(_ClassDirectoryDataset):
    """Hendrycks et al.'s set. Its test images are not in ImageNet, so it is not a subset."""

    name = "imagenet30"
    official_directory_name = "imagenet30"
    required_entries = ("one_class_train", "one_class_test")
    expected_counts = {"train": 39_000, "test": 3000}
    download_instructions = (
        "Get the two archives linked from https://github.com/alinlab/CSI "
        "and unpack them in {} as one_class_train/ and one_class_test/."
    )

    def list_names(self) -> Sequence[str]:
        return self.list_classes()

    def list_official_files(self, root: Path) -> Iterable[str | Path]:
        return list_image_files(root)


class TinyImageNet(_ClassDirectoryDataset):
    """The validation images are the test part, since the official test images have no labels."""

    name = "tiny-imagenet"
    downloads = {"http://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"}
    official_directory_name = "tiny-imagenet-200"
    required_entries = ("train", "val/images", "val/val_annotations.txt")
    expected_counts = {"train": 100_000, "test": 10_000}

    def list_official_files(self, root: Path) -> Iterable[str | Path]:
        return [root / self.required_entries[2], *list_image_files(root / "train"), *list_image_files(root / "val")]

    def read_files(self, root: Path) -> Listing:
        labels, rows = self.get_labels(), map(str.split, (root / self.required_entries[2]).read_text().splitlines())
        test_samples = [
            Sample(root / "val/images" / file, labels[name], "test") for file, name, *_ in rows if name in labels
        ]
        return Listing(
            self.list_classes(), self.list_samples(root / "train", "train") + test_samples, self.list_names()
        )


def _read_merged_classes() -> list[list[str]]:
    return [line.split("\t") for line in read_class_list("imagenet127.tsv")]


def _list_wordnet_ids() -> list[str]:
    return sorted(wordnet_id for _, _, members in _read_merged_classes() for wordnet_id in members.split())
