"""CUB-200-2011 (Wah et al.), Stanford Cars (Krause et al.) and Flowers102 (Nilsback and Zisserman)."""

from pathlib import Path
from typing import Any

lazy from scipy.io import loadmat

from harness.api.dataset import Listing, Part, Sample
from harness.data.datasets.official import OfficialDataset, index_classes, read_class_list, relabel_samples
from harness.utils.errors import InputError


class Cub(OfficialDataset):
    name = "cub"
    template = "a photo of a {}, a type of bird."
    downloads = {
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz": "97eceeb196236b17998738112f37df78"
    }
    official_directory_name = "CUB_200_2011"
    required_entries = ("classes.txt", "images.txt", "image_class_labels.txt", "train_test_split.txt")
    expected_counts = {"train": 5994, "test": 5794}

    def read_files(self, root: Path) -> Listing:
        classes, files, labels, train_flags = (
            dict(line.split(maxsplit=1) for line in (root / name).read_text().splitlines())
            for name in self.required_entries
        )
        samples = [
            Sample(root / "images" / file, int(labels[key]) - 1, "train" if train_flags[key] == "1" else "test")
            for key, file in files.items()
        ]
        return self.remap_classes(Listing(list(classes.values()), samples))

    def remap_classes(self, tree: Listing) -> Listing:
        numbers, _, names = zip(*(name.partition(".") for name in tree.classes), strict=True)
        if list(numbers) != [f"{number:03}" for number in range(1, len(numbers) + 1)]:
            raise InputError("CUB's class directories must keep their numbers, as in 001.Black_footed_Albatross.")
        return Listing(tree.classes, tree.samples, names)


class Cars(OfficialDataset):
    name = "cars"
    official_directory_name = "stanford_cars"
    required_entries = ("devkit/cars_meta.mat", "devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat")
    expected_counts = {"train": 8144, "test": 8041}
    download_instructions = (
        "Its original address is dead: get a mirror in torchvision's layout (Kaggle has several), and put cars_train/, "
        "cars_test/, devkit/ and cars_test_annos_withlabels.mat in {}"
    )

    def read_files(self, root: Path) -> Listing:
        metadata, train, test = (_read_matlab_file(root / name) for name in self.required_entries)
        parts: dict[Part, Any] = {"train": train, "test": test}
        samples = [
            Sample(root / f"cars_{part}" / str(row["fname"]), int(row["class"]) - 1, part)
            for part, table in parts.items()
            for row in table["annotations"]
        ]
        classes = [str(name) for name in metadata["class_names"]]
        # The year moves to the front, as in CoOp's prompts.
        names = [f"{year} {model}" for model, _, year in (name.rpartition(" ") for name in classes)]
        return Listing(classes, samples, names)

    def remap_classes(self, tree: Listing) -> Listing:
        raise InputError(
            f"Class directories lose the order of Stanford Cars' classes, which splits need. {self.error_hint}"
        )


class Flowers102(OfficialDataset):
    """As in CSC-OWSSL, the large official test split is the training part. The two small splits are the test part."""

    name = "flowers102"
    template = "a photo of a {}, a type of flower."
    downloads = {
        "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/102flowers.tgz": "52808999861908f626f3c1f4e79d11fa",
        "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/imagelabels.mat": "e0620be6f572b9609742df49c70aed4d",
        "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/setid.mat": "a5357ecc9cb78c4bef273ce3793fc85c",
    }
    official_directory_name = download_directory_name = "flowers-102"
    required_entries = ("jpg", "imagelabels.mat", "setid.mat")
    expected_counts = {"train": 6149, "test": 2040}

    def read_files(self, root: Path) -> Listing:
        labels, splits = (
            _read_matlab_file(root / "imagelabels.mat")["labels"].tolist(),
            _read_matlab_file(root / "setid.mat"),
        )
        parts: dict[str, Part] = {"tstid": "train", "trnid": "test", "valid": "test"}
        samples = [
            Sample(root / "jpg" / f"image_{number:05}.jpg", labels[number - 1] - 1, part)
            for split, part in parts.items()
            for number in splits[split].tolist()
        ]
        return Listing(read_class_list("flowers102.txt"), samples)

    def remap_classes(self, tree: Listing) -> Listing:
        classes = read_class_list("flowers102.txt")
        labels = index_classes(classes) | index_classes(str(number) for number in range(1, 103))
        swapped_parts: dict[Part, Part] = {"train": "test", "test": "train"}
        samples = [
            sample._replace(part=swapped_parts[sample.part])
            for sample in relabel_samples(tree, labels)
            if sample.part in swapped_parts
        ]
        return Listing(classes, samples)


def _read_matlab_file(path: Path) -> dict[str, Any]:
    return loadmat(path, squeeze_me=True)
