"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton)."""

import io
import pickle
from pathlib import Path
from typing import Any

from harness.api.dataset import Listing, Sample
from harness.data.datasets.official import OfficialDataset


class Cifar10(OfficialDataset):
    name = "cifar10"
    downloads = {"https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    official_directory_name = "cifar-10-batches-py"
    required_entries: tuple[str, ...] = ("batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6)))
    label_key, names_key = "labels", "label_names"

    def read_files(self, root: Path) -> Listing:
        metadata, *batches = (_unpickle((root / name).read_bytes()) for name in self.required_entries)
        samples = []
        for batch_index, batch in enumerate(batches):
            images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            pairs = zip(images, batch[self.label_key], strict=True)
            samples += [Sample(image, label, "train" if batch_index else "test") for image, label in pairs]
        return Listing(metadata[self.names_key], samples)


class Cifar100(Cifar10):
    name = "cifar100"
    template = "a photo of {}."
    downloads = {"https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
    official_directory_name = "cifar-100-python"
    required_entries = ("meta", "test", "train")
    label_key, names_key = "fine_labels", "fine_label_names"


class _ArrayUnpickler(pickle.Unpickler):
    """The official files are pickles. Allowing only NumPy arrays stops an untrusted copy from running code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("_codecs", "encode"),
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"the pickle calls {module}.{name}")
        return super().find_class(module, name)


def _unpickle(content: bytes) -> dict[str, Any]:
    return _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
