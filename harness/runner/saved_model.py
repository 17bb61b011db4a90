"""A fitted method, saved with its class names. Loading one runs no code from the file."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, overload

import torch
from PIL import Image
from pydantic import Field, FiniteFloat
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from harness import kit
from harness.api import registry
from harness.api.images import Images
from harness.api.method import Method
from harness.api.settings import Config, added_setting, validate_settings
from harness.data import new_images
from harness.data.readers.containers import is_container
from harness.data.transform import ImageTransform, Resize
from harness.data.variants import Variant
from harness.runner.calibration import Calibration
from harness.runner.code_hashes import compute_code_hashes
from harness.runner.failures import convert_system_exit
from harness.runner.method_loading import find_method
from harness.runner.prediction import Prediction
from harness.runner.probabilities import convert_to_probabilities
from harness.runner.rejection import FeatureSpace, Rejector
from harness.training_loop import serialization
from harness.training_loop.resumable_loader import LoaderIterator
from harness.training_loop.run_metadata import RunMetadata, warn
from harness.utils import hardware
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import DISTRIBUTION_NAME, expand_user
from harness.utils.logging import logger, show_progress

_TRAINING_ONLY_TYPES = (
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    DataLoader,
    _BaseDataLoaderIter,
    LoaderIterator,
)
# The rejector's tensors are stored beside the method's attributes, under a key that is not an identifier.
_REJECTOR_KEY = "harness/rejector"


class _Header(Config):
    method: str
    method_version: str
    settings: dict[str, object]
    classes: list[str]
    kit_revision: int
    versions: dict[str, str]
    side: int | None = Field(None, gt=0, lt=1000)
    variant: str = ""
    weights: dict[str, str | None] | None = None
    code_hashes: dict[str, str] | None = None
    resize: Resize = "center_crop"
    intensity_range: tuple[FiniteFloat, FiniteFloat] | None = None
    calibration: Calibration | None = added_setting(None)
    rejection_features: FeatureSpace | None = added_setting(None)


@dataclass(frozen=True)
class Model:
    method: Method
    classes: list[str]
    """The class of each output. Outputs past these are clusters without a name."""
    device: torch.device
    image_size: int | None = None
    """`Images.side` in training. New images are resized to it."""
    variant: str = ""
    """The pixel variant in training, such as `@32px`. New images pass through it."""
    weights: Mapping[str, str | None] | None = None
    """The hash of each pre-trained model that the method loaded, if known."""
    code_hashes: Mapping[str, str] | None = None
    """The hash and name of each source file that the method was fitted with, if known."""
    transform: ImageTransform = field(default_factory=ImageTransform)
    """How the training images became 8-bit squares. New images pass through it."""
    calibration: Calibration | None = None
    """Without it, the confidence is the method's own probability."""
    rejector: Rejector | None = None
    """Without it, every image gets a class."""

    @overload
    def classify(
        self, image: str | Path | Image.Image, *, always_classify: bool = False, probabilities: bool = False
    ) -> Prediction: ...
    @overload
    def classify(
        self, image: Any, *, always_classify: bool = False, probabilities: bool = False
    ) -> Prediction | list[Prediction]: ...
    def classify(
        self, image: Any, *, always_classify: bool = False, probabilities: bool = False
    ) -> Prediction | list[Prediction]:
        """The `Prediction` for one file, Pillow image, array or tensor; or the list for a batch, list or `Dataset`."""
        is_batch = is_container(image)
        predictions = self.classify_all(
            image if is_batch else [image], always_classify=always_classify, probabilities=probabilities
        )
        return predictions if is_batch else predictions[0]

    def classify_all(
        self, images: Any, *, always_classify: bool = False, probabilities: bool = False
    ) -> list[Prediction]:
        """Classify `images` in batches, in order. Unreadable files are all reported before any is classified.

        With `always_classify`, no image is rejected. With `probabilities`, each prediction has those of all classes.
        """
        readable, unreadable = new_images.validate_images(images, self.transform)
        if unreadable:
            raise InputError("\n".join(map(str, unreadable)))
        return self.classify_validated(readable, always_classify=always_classify, probabilities=probabilities)

    def classify_validated(
        self, images: list[new_images.ValidatedImage], *, always_classify: bool = False, probabilities: bool = False
    ) -> list[Prediction]:
        """Holds the pixels of one batch at a time."""
        predictions: list[Prediction] = []
        variant = Variant(self.variant, self.transform.resize)
        with show_progress("classifying", len(images)) as advance:
            for batch in new_images.iterate_batches(images, self.image_size, variant, self.transform, self.device):
                predictions += self._classify_batch(batch, always_classify, probabilities)
                advance(len(batch))
        return predictions

    def _classify_batch(self, images: Images, always_classify: bool, with_probabilities: bool) -> list[Prediction]:
        probabilities = self.compute_probabilities(images)
        names = [self.get_output_name(output) for output in range(probabilities.shape[1])]
        confidences, outputs = probabilities.max(1)
        is_rejected = [False] * len(images)
        if self.rejector and not always_classify:
            is_rejected = self.rejector.mark_rejected(images).tolist()
        return [
            Prediction(
                None if is_rejected[index] else names[output],
                confidence,
                names[output],
                dict(zip(names, probabilities[index].tolist(), strict=True)) if with_probabilities else None,
            )
            for index, (output, confidence) in enumerate(zip(outputs.tolist(), confidences.tolist(), strict=True))
        ]

    def get_output_name(self, output: int) -> str:
        return (
            self.classes[output] if output < len(self.classes) else f"unnamed cluster {output - len(self.classes) + 1}"
        )

    def scores(self, images: Images) -> torch.Tensor:
        with self._metadata.activate(), convert_system_exit(f"{self.method.name}.predict"):
            scores = self.method.predict(images.to(self.device))
            if self.weights is None and self._metadata.weights:
                warn("The model does not record its pre-trained weights, so a change to them cannot be detected.")
        return scores

    def compute_probabilities(self, images: Images) -> torch.Tensor:
        """float64 `[len(images), outputs]` on the CPU, calibrated if the model has a `calibration`."""
        scores = torch.as_tensor(self.scores(images)).detach()
        if scores.ndim != 2 or len(scores) != len(images) or scores.shape[1] < max(1, len(self.classes)):
            expected = f"[{len(images)}, {len(self.classes)} or more]"
            raise HarnessError(f"{self.method.name} gave scores of shape {list(scores.shape)}; expected {expected}")
        probabilities, log_probabilities = convert_to_probabilities(self.method, scores)
        return self.calibration.compute_probabilities(log_probabilities) if self.calibration else probabilities

    @cached_property
    def _metadata(self) -> RunMetadata:
        return RunMetadata(check_weights=self._check_weights)

    def _check_weights(self, name: str, sha256: str | None) -> None:
        if self.weights and sha256 not in self.weights.values():
            expected = ", ".join(f"{key} (SHA-256 {value})" for key, value in self.weights.items())
            raise InputError(
                f"The weights {name} (SHA-256 {sha256}) are not those that the model was fitted with: {expected}. "
                "Restore that file, or fit the model again."
            )

    def save(self, path: str | Path) -> None:
        header = _Header(
            method=self.method.name,
            method_version=str(self.method.version),
            settings=self.method.config.model_dump(mode="json"),
            classes=self.classes,
            kit_revision=kit.REVISION,
            versions={package: version(package) for package in (DISTRIBUTION_NAME, "torch")},
            side=self.image_size,
            variant=self.variant,
            weights=None if self.weights is None else dict(self.weights),
            code_hashes=dict(self.code_hashes) if self.code_hashes else None,
            resize=self.transform.resize,
            intensity_range=self.transform.intensity_range,
            calibration=self.calibration,
            rejection_features=self.rejector.feature_space if self.rejector else None,
        )
        state = _collect_state(self.method)
        if rejector := self.rejector:
            state[_REJECTOR_KEY] = rejector.center, rejector.projection, rejector.threshold
        serialization.write_state(expand_user(path), state, self.device, header.model_dump(), self.method.config)


def check_savable(method: Method, device: torch.device, ignored_names: Container[str] = ()) -> None:
    """Raise the `UnserializableStateError` that `Model.save` would, except for the attributes `ignored_names`."""
    state = {name: value for name, value in _collect_state(method).items() if name not in ignored_names}
    serialization.check_state(state, device, method.config)


def _collect_state(method: Method) -> dict[str, object]:
    return {key: item for key, item in method.state_dict().items() if not isinstance(item, _TRAINING_ONLY_TYPES)}


def load(
    path: str | Path,
    *,
    method: str | type[Method] | None = None,
    device: str | None = None,
    allow_changed_code: bool = False,
) -> Model:
    """Open a saved model. Its method must be installed, or be given as a class or as `file.py:Class`."""
    path, torch_device = expand_user(path), hardware.choose_device(device)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if not isinstance(header_fields := serialization.read_header(path), dict):
        raise InputError(f"{path.name} is not a saved model.")
    header = validate_settings(_Header, header_fields, path.name)
    # The file may name an installed method, never a file to run.
    if not method and header.method not in {entry.name for entry in registry.list_entries("methods")}:
        raise InputError(
            f"Unknown method {header.method!r} in {path.name}. Install its package, or give its class, as in "
            "--method file.py:Class."
        )
    cls = (find_method(method) if method else find_method(header.method, allow_files=False)).cls
    settings = header.settings
    for earlier_class in cls.earlier_versions:
        if str(earlier_class.version) == header.method_version:
            cls = earlier_class
            settings = {key: value for key, value in settings.items() if key in cls.Config.model_fields}
    if (cls.name, str(cls.version)) != (header.method, header.method_version):
        raise InputError(
            f"{path.name} holds version {header.method_version} of {header.method}, not version {cls.version} of "
            f"{cls.name}."
        )
    if header.code_hashes and not allow_changed_code:
        hashes = compute_code_hashes(cls)
        if changed_files := [name for code_hash, name in hashes.items() if code_hash not in header.code_hashes]:
            raise InputError(
                f"The code in {', '.join(changed_files)} has changed since {path.name} was fitted. Restore it, or fit "
                "the model again. If the change cannot affect predictions, pass --allow-changed-code."
            )
    if header.kit_revision != kit.REVISION:
        logger.warning(
            f"{path.name} was saved with revision {header.kit_revision} of harness.kit, and this is {kit.REVISION}. "
            "Its scores may differ from those measured then."
        )
    fitted_method = cls(validate_settings(cls.Config, settings, cls.name))
    state, rejector = serialization.read_state(path, torch_device, fitted_method.config), None
    if header.rejection_features:
        rejector = Rejector(header.rejection_features, *state.pop(_REJECTOR_KEY))
    fitted_method.load_state_dict(state)
    transform = ImageTransform(header.resize, header.intensity_range)
    return Model(
        fitted_method,
        header.classes,
        torch_device,
        header.side,
        header.variant,
        header.weights,
        header.code_hashes,
        transform,
        header.calibration,
        rejector,
    )
