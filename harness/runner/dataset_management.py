"""What `harness data` does with a registered data set."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from harness.api import registry
from harness.api.dataset import Dataset
from harness.data import pack
from harness.data.loaded_dataset import find_pack, load_dataset, open_stores
from harness.data.variants import Variant
from harness.runner.splits import LoadedBenchmark
from harness.utils.files import get_data_directory, write_atomically


@dataclass(frozen=True)
class DatasetVariant:
    dataset: Dataset
    variant: Variant

    @classmethod
    def parse(cls, text: str) -> DatasetVariant:
        name, separator, suffix = text.partition("@")
        return cls(registry.find_entry("datasets", name).load()(), Variant(separator + suffix))

    def __str__(self) -> str:
        return self.dataset.name + self.variant.suffix

    def is_available(self) -> bool:
        return bool(find_pack(self.dataset, self.variant)) or self.dataset.is_available()

    def verify(self) -> str:
        """Create every pinned split and return a summary. Raises `InputError` if a fingerprint differs."""
        catalog, suffix, checked_count = load_dataset(self.dataset, self.variant).catalog, self.variant.suffix, 0
        for benchmark in (entry.item for entry in registry.list_entries("benchmarks")):
            # A benchmark with `pool_data` would also download and verify that other data set.
            if benchmark.data != self.dataset.name or benchmark.pool_data or not benchmark.fingerprints:
                continue
            if suffix and not suffix.startswith(benchmark.pixels):
                continue
            loaded_benchmark = LoadedBenchmark.resolve(
                benchmark.protocol, benchmark.name + suffix.removeprefix(benchmark.pixels)
            )
            for seed in benchmark.seeds:
                if benchmark.get_pinned_fingerprint(seed):
                    loaded_benchmark.create_split(seed)
                    checked_count += 1
        counts = f"{len(catalog.train):,} training, {len(catalog.test):,} test and {len(catalog.extra):,} unlabeled"
        status = (
            f"all {checked_count} pinned fingerprints match"
            if checked_count
            else "unpinned, so its content is not checked"
        )
        return f"{self}: {len(catalog.classes)} classes; {counts} images; {status}."

    def write_pack(self, directory: Path) -> Path:
        path = directory / pack.get_file_name(self.dataset, self.variant)
        if existing_pack := pack.Pack.find(self.dataset, self.variant):
            with write_atomically(path, "--out") as temporary:
                shutil.copyfile(existing_pack.path, temporary)
        elif self.variant.suffix:
            source, _ = open_stores(self.dataset, self.variant)
            pack.write_pack(path, self.dataset, self.variant, self.variant.build_listing(source))
        else:
            pack.write_pack(path, self.dataset, self.variant, self.dataset.read())
        return path


def list_local_datasets() -> list[DatasetVariant]:
    """Every data set and pack that needs no download."""
    names = [entry.name for entry in registry.list_entries("datasets")]
    packs = [path.stem for path in sorted(get_data_directory().glob("*.pack")) if path.stem.partition("@")[0] in names]
    return list(filter(DatasetVariant.is_available, map(DatasetVariant.parse, dict.fromkeys([*names, *packs]))))
