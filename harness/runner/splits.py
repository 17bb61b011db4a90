"""A benchmark under its protocol: from the user's options to each seed's split, task and scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch

from harness.api import registry
from harness.api.benchmark import Benchmark
from harness.api.dataset import Dataset
from harness.api.method import Task
from harness.api.protocol import Protocol, Role, Split, SplitSummary
from harness.api.settings import Advantages, validate_settings
from harness.data.loaded_dataset import LoadedDataset, load_dataset
from harness.data.readers.layout import Layout
from harness.data.readers.user_data import UserData
from harness.data.transform import ImageTransform, Resize
from harness.data.variants import Variant
from harness.results.record import Confusion, Definition
from harness.runner import benchmark_lookup
from harness.runner.scoring import TopScores
from harness.runner.validation_split import create_validation_split
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import expand_user, hash_json
lazy from harness.api.images import Images

DEFAULT_SHOTS = 4


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"A seed must lie between 0 and {2**32 - 1}, and {seed} does not.")


def _make_relative(text: str, root: Path) -> str | None:
    """`None` for an absolute path outside `root`, which a record must not disclose."""
    if not (path := expand_user(text)).is_absolute():
        return text
    # The last component may be a symbolic link that leads out of `root`.
    path = path.parent.resolve() / path.name
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else None


@dataclass(frozen=True, eq=False)
class LoadedBenchmark:
    protocol: Protocol
    benchmark: Benchmark
    suffix: str
    variant: Variant
    dataset: Dataset
    preloaded_data: LoadedDataset | None = None
    """If set, it is used instead of loading `dataset`."""
    validation: bool = False
    """Whether the splits are scored on images held out of the training part."""
    base: Benchmark | None = None
    """The benchmark as it is defined, if `benchmark` has other settings or is validated, and so is not pinned."""

    @classmethod
    def resolve(
        cls,
        protocol: str | type[Protocol],
        benchmark: str | Benchmark | None = None,
        data: Any = None,
        shots: int | None = None,
        split: Mapping[str, Any] | None = None,
        validate: bool = False,
    ) -> LoadedBenchmark:
        """Check the options. No image is read until `data` is needed."""
        protocol_class, base = benchmark_lookup.find_protocol(protocol), None
        owner = f"the protocol {protocol_class.name}"
        if data is None:
            resolved, suffix = benchmark_lookup.find_benchmark(benchmark, protocol_class)
            dataset = registry.find_entry("datasets", resolved.data).load()()
            base_config = validate_settings(protocol_class.Config, resolved.settings, owner)
            settings = benchmark_lookup.override_settings(resolved.settings, shots, split)
            config = validate_settings(protocol_class.Config, settings, owner)
            if validate or config != base_config:
                settings = config.model_dump(exclude_unset=True)
                base, resolved = resolved, resolved.model_copy(update={"settings": settings, "fingerprints": ()})
        else:
            if benchmark is not None:
                raise InputError("Give --benchmark or --data, not both.")
            default_settings = {"shots": DEFAULT_SHOTS} if "shots" in protocol_class.Config.model_fields else {}
            settings = benchmark_lookup.override_settings(default_settings, shots, split)
            config = validate_settings(protocol_class.Config, settings, owner)
            dataset = benchmark_lookup.open_dataset(data)
            name, suffix = f"data:{dataset.title}", dataset.suffix
            resolved = Benchmark(name=name, protocol=protocol_class.name, data=dataset.name, settings=settings)
        resize: Resize = "center_crop" if data is None and dataset.curated else dataset.resize
        variant = Variant(resolved.pixels + suffix, resize)
        return cls(protocol_class(config), resolved, suffix, variant, dataset, validation=bool(validate), base=base)

    @property
    def name(self) -> str:
        return self.benchmark.name + self.suffix

    @property
    def changed_settings(self) -> dict[str, Any]:
        """The protocol's settings that differ from those of a named benchmark. None differ on `--data`."""
        base_settings = dict(self._base_protocol.config)
        return {key: value for key, value in self.protocol.config if value != base_settings[key]}

    @property
    def is_published(self) -> bool:
        """Whether this is a registered benchmark on a curated data set, which is used without data checks."""
        return self.dataset.curated and not self.benchmark.name.startswith("data:")

    @property
    def headline(self) -> str:
        return self.benchmark.headline or self.protocol.headline

    @cached_property
    def data(self) -> LoadedDataset:
        if self.preloaded_data:
            return self.preloaded_data
        pool_name = self.benchmark.pool_data
        return load_dataset(
            self.dataset, self.variant, registry.find_entry("datasets", pool_name).load()() if pool_name else None
        )

    @property
    def transform(self) -> ImageTransform:
        return self.data.stores[0].transform

    @property
    def layout_options(self) -> dict[str, Any] | None:
        """The user's `--layout` and `--group` options, as `Record.layout` stores them."""
        if not isinstance(self.dataset, UserData):
            return None
        defaults, root = asdict(Layout()), getattr(self.dataset, "path", Path())
        options = {key: value for key, value in asdict(self.dataset.layout).items() if value != defaults[key]}
        if "label" in options:
            options["label"] = list(options["label"])
        if "table" in options:
            options["table"] = [_make_relative(path, root) for path in options["table"]]
        if "images" in options:
            options["images"] = _make_relative(options["images"], root)
        return options

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The benchmark's fields of a record's `Identity` that are known without reading the data."""
        definition = {
            "version": self.benchmark.version,
            "protocol_version": benchmark_lookup.get_protocol_version(type(self.protocol)),
            "data": self.benchmark.data,
            "pool_data": self.benchmark.pool_data,
            "settings": self.protocol.config.model_dump(mode="json", exclude_defaults=True),
            "template": self.dataset.template,
            "mirror": self.dataset.mirror,
        }
        if self.variant.resize == "stretch":
            definition["resize"] = "stretch"
        if self.validation:
            definition["validation"] = True
        pixels = self.variant.suffix[1:] or "original"
        return {"protocol": self.protocol.name, "benchmark": self.name, "definition": definition, "pixels": pixels}

    @cached_property
    def definition(self) -> Definition:
        return Definition(**self.identity["definition"], names_hash=hash_json(self.data.names))

    @cached_property
    def data_fingerprint(self) -> str:
        catalog = self.data.catalog
        test = catalog.test[:0] if self.validation else catalog.test
        return catalog.compute_fingerprint(catalog.classes, catalog.labels, [catalog.train, catalog.extra, test])

    def create_split(self, seed: int) -> SeedSplit:
        check_seed(seed)
        seed_split = self._run_protocol(self.protocol, seed)
        if len(seed_split.split.test) == 0:
            raise InputError("The split has no test images of the classes that it scores.")
        self._check_published_copy(seed_split)
        if self.changed_settings:
            self._check_headline(seed_split)
        if not self.validation:
            return seed_split
        split, is_balanced = seed_split.split, self.data.held_out and isinstance(self.dataset.holdout, int)
        validation_split = create_validation_split(self.data.catalog, split, seed, is_balanced=is_balanced)
        return SeedSplit(self, seed, validation_split, scores_test_as_pool=split.score_pool)

    def _run_protocol(self, protocol: Protocol, seed: int) -> SeedSplit:
        catalog = self.data.catalog
        try:
            split = protocol.split(catalog, seed)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise HarnessError(
                f"{protocol.name}.split writes to a read-only array ({error}), as all of the catalog's are. "
                "Edit a copy. To give a method other labels than the true ones, return them as Split.labels."
            ) from error
        return SeedSplit(self, seed, split)

    def _check_headline(self, seed_split: SeedSplit) -> None:
        """Refuse changed settings that do not score the pool, if the benchmark is ranked on it."""
        if not self.benchmark.headline or seed_split.split.score_pool or not self._base_split.split.score_pool:
            return
        summary = seed_split.summary
        if self.headline not in self.protocol.metrics({"test": np.diag(summary.per_class["test"])}, summary):
            raise InputError(f"{self.name} is ranked by {self.headline}, which needs settings that score the pool.")

    def _check_published_copy(self, seed_split: SeedSplit) -> None:
        """Compare a split of the benchmark as it is defined with its pinned fingerprint, if it has one."""
        base = self.base or self.benchmark
        if base.fingerprints and self.changed_settings:
            seed_split = self._base_split
        pinned_fingerprint = base.get_pinned_fingerprint(seed_split.seed)
        if pinned_fingerprint not in (None, seed_split.summary.fingerprint):
            dataset_names = " or ".join(filter(None, [base.data, base.pool_data]))
            raise InputError(
                f"This copy of {dataset_names} is not the published one: seed {seed_split.seed} of {self.name} has the "
                f"fingerprint {seed_split.summary.fingerprint}, not {pinned_fingerprint}. "
                "Replace it, or run it through --data."
            )

    @cached_property
    def _base_protocol(self) -> Protocol:
        cls = type(self.protocol)
        return cls(cls.Config.model_validate(self.base.settings)) if self.base else self.protocol

    @cached_property
    def _base_split(self) -> SeedSplit:
        return self._run_protocol(self._base_protocol, next(iter(self.benchmark.seeds), 0))


class SeedSplit:
    """One seed's split. It holds the hidden labels, so it is never passed to a method."""

    def __init__(
        self, loaded_benchmark: LoadedBenchmark, seed: int, split: Split, *, scores_test_as_pool: bool = False
    ) -> None:
        """With `scores_test_as_pool`, the `pool` matrix counts the test images, and the pool's labels stay unused."""
        self.loaded_benchmark, self.seed, self.split = loaded_benchmark, seed, split
        self.scores_test_as_pool = scores_test_as_pool
        catalog = loaded_benchmark.data.catalog
        outputs = [*split.known, *split.novel]
        self.class_order = outputs + sorted(set(range(len(catalog.classes))) - set(outputs))
        # The appended entry maps the unknown class, −1, to itself.
        class_outputs = np.append(np.argsort(self.class_order), -1)
        self.labels = class_outputs[catalog.labels]
        # `labels` are true and are scored. `given_labels` have `Split.labels` in their place, and train the method.
        self.given_labels = self.labels
        if split.labels is not None:
            self.given_labels = self.labels.copy()
            self.given_labels[split.labeled] = class_outputs[self._check_given_labels()]
        self.role_indices: dict[Role, np.ndarray] = {
            "labeled": split.labeled,
            "unlabeled": split.unlabeled,
            "test": split.test,
        }
        used_indices = np.concatenate(list(self.role_indices.values()))
        labeled_classes = self.given_labels[split.labeled]
        if (
            len(np.unique(used_indices)) < len(used_indices)
            or ((labeled_classes < 0) | (labeled_classes >= len(split.known))).any()
        ):
            raise HarnessError(
                f"{loaded_benchmark.protocol.name} gave an image two roles, or labeled an unknown class."
            )
        classes = [catalog.classes[label] for label in self.class_order]
        header = [len(split.known), len(outputs), *classes]
        if self.mislabeled_count:
            header.append(catalog.compute_fingerprint([], self.given_labels, [split.labeled]))
        self.summary = SplitSummary(
            fingerprint=catalog.compute_fingerprint(header, self.labels, list(self.role_indices.values())),
            data_fingerprint=loaded_benchmark.data_fingerprint,
            counts={role: len(indices) for role, indices in self.role_indices.items()},
            classes=classes,
            num_known=len(split.known),
            per_class={
                role: np.bincount(self.given_labels[indices] + 1, minlength=len(classes) + 1)[1:].tolist()
                for role, indices in self.role_indices.items()
            },
            left_out=len(catalog.ids) - len(used_indices),
        )

    def _check_given_labels(self) -> np.ndarray:
        labels, split = np.asarray(self.split.labels), self.split
        prefix = f"{self.loaded_benchmark.protocol.name} gave Split.labels"
        if labels.shape != (len(split.labeled),) or labels.dtype.kind not in "iu":
            raise HarnessError(
                f"{prefix} of type {labels.dtype} and shape {labels.shape}, "
                f"expected an integer for each of the {len(split.labeled)} labeled images."
            )
        if len(unknown_labels := np.setdiff1d(labels, split.known)):
            raise HarnessError(f"{prefix} with the class {unknown_labels[0]}, which is not in Split.known.")
        if len(missing_labels := np.setdiff1d(split.known, labels)):
            name = self.loaded_benchmark.data.catalog.classes[missing_labels[0]]
            raise HarnessError(f"{prefix} without the known class {name!r} on seed {self.seed}. Increase --shots.")
        return labels

    @property
    def mislabeled_count(self) -> int:
        return int(np.sum(self.given_labels != self.labels))

    @cached_property
    def shuffled_indices(self) -> dict[Role, np.ndarray]:
        """Shuffled with a separate key, since the sampling order would leak the rare classes of a long tail."""
        shuffled = self.loaded_benchmark.data.catalog.shuffle_indices
        return {role: shuffled(indices, f"order {self.seed}") for role, indices in self.role_indices.items()}

    @property
    def num_outputs(self) -> int:
        return len(self.split.known) + len(self.split.novel)

    def load_images(self, role: Role, device: torch.device) -> Images:
        return self.loaded_benchmark.data.select_images(self.shuffled_indices[role], device)

    def build_task(self, advantages: Advantages, device: torch.device) -> Task:
        data = self.loaded_benchmark.data
        return Task(
            labeled=self.load_images("labeled", device),
            labels=torch.tensor(self.given_labels[self.shuffled_indices["labeled"]], device=device),
            unlabeled=self.load_images("unlabeled", device),
            num_known=len(self.split.known),
            num_outputs=self.num_outputs,
            class_names=tuple(data.names[label] for label in self.class_order[: self.num_outputs]),
            template=data.dataset.template,
            mirror=data.dataset.mirror,
            seed=self.seed,
        ).limited_to(advantages)

    def compute_confusions(
        self, top_scores: Mapping[Role, TopScores], named_scores: np.ndarray | None = None
    ) -> dict[str, Confusion]:
        """`named_scores` are the test scores of a method that was given every class's name."""
        test_labels = self.labels[self.shuffled_indices["test"]]
        pairs = {"test": (test_labels, top_scores["test"].outputs)}
        if self.scores_test_as_pool:
            pairs["pool"] = pairs["test"]
        elif "unlabeled" in top_scores:
            pool_labels = self.labels[self.shuffled_indices["unlabeled"]]
            pairs["pool"] = pool_labels[pool_labels >= 0], top_scores["unlabeled"].outputs[pool_labels >= 0]
        if named_scores is not None:
            named_predictions = self.loaded_benchmark.protocol.named_predictions(
                named_scores, test_labels, len(self.split.known)
            )
            pairs |= {name: (test_labels, predictions) for name, predictions in named_predictions.items()}
        shape = (len(self.class_order), max(self.num_outputs, *(top.output_count for top in top_scores.values())))
        return {name: Confusion.from_predictions(*pair, shape) for name, pair in pairs.items()}
