"""Methods as a third party writes them pass `harness check`, resume, and are saved or rejected before training."""

import copy
import itertools
import json
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import skops.io
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

import harness
from harness.kit.training import ResumableLoader
from harness.runner import contract_checks
from harness.runner.splits import LoadedBenchmark
from harness.training_loop import serialization
from support import NearestMean, SimulatedInterrupt, interrupt_training, record_predictions

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning", "ignore:Stochastic Optimizer")


def flatten(images):
    return images.pixels().flatten(1) / 255


class PcaNeighbors(harness.Method):
    name = "pca_neighbors"
    advantages = harness.Advantages(class_count=False)

    def fit(self, task):
        self.pipeline = make_pipeline(PCA(30), KNeighborsClassifier(10))
        self.pipeline.fit(flatten(task.labeled).double().numpy(), task.labels.numpy())

    def predict(self, images):
        return self.pipeline.predict_proba(flatten(images).double().numpy())


class UsualLoop(harness.Method):
    name = "usual_loop"

    class Config(harness.Config):
        loader: str = "resumable"
        iterator: str = "local"

    def fit(self, task):
        network = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(192, task.num_outputs)))
        optimizer = torch.optim.SGD(network.parameters(), 0.5)
        loader_class = ResumableLoader if self.config.loader == "resumable" else DataLoader
        dataset = TensorDataset(flatten(task.labeled), task.labels)
        loader = loader_class(dataset, batch_size=min(64, len(dataset) // 2), shuffle=True, drop_last=True)
        iterator = iter(loader)
        if self.config.iterator == "attribute":
            self.iterator = iterator
        for step in harness.steps(9, keep=[network, optimizer, iterator if self.config.iterator == "keep" else None]):
            try:
                inputs, labels = next(iterator)
            except StopIteration:
                iterator = iter(loader)
                inputs, labels = next(iterator)
            if self.config.iterator == "attribute":
                self.iterator = iterator
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs + torch.rand(())), labels).backward()
            optimizer.step()
            if step.index == 1:
                self.ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.7))
            if step.index >= 1:
                self.ema.update_parameters(network)

    def predict(self, images):
        return self.ema(flatten(images)).detach()


class PartialFit(harness.Method):
    name = "partial_fit"

    def fit(self, task):
        classifier = self.classifier = SGDClassifier("log_loss")
        generator, inputs, labels = np.random.default_rng(0), flatten(task.labeled).numpy(), task.labels.numpy()
        queue = deque(maxlen=3)
        for _ in harness.steps(7, keep=[generator, queue]):
            queue.append(generator.choice(len(labels), 8))
            indices = np.concatenate(queue)
            classifier.partial_fit(inputs[indices], labels[indices], classes=range(task.num_outputs))

    def predict(self, images):
        return torch.tensor(self.classifier.decision_function(flatten(images).numpy()))


@pytest.mark.parametrize("cls", [PcaNeighbors, UsualLoop])
def test_ordinary_method_passes_harness_check(run_cli, tmp_path, cls):
    (tmp_path / "method.py").write_text(f"from {__name__} import {cls.__name__} as Base\nclass Method(Base): pass")
    outcome = run_cli("check --method method.py:Method")
    assert outcome.code == 0, outcome.out
    assert "10 classes, 330 labeled, 1280 unlabeled" in outcome.err


@pytest.mark.parametrize("protocol", ["ssl", "ossl", "owssl", "ltssl"])
def test_check_task_is_as_large_as_digits(protocol):
    counts = LoadedBenchmark.resolve(protocol).create_split(0).summary.counts
    assert contract_checks.FULL_TASK.labeled_count >= counts["labeled"]
    assert contract_checks.FULL_TASK.unlabeled_count >= counts["unlabeled"]


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(UsualLoop, {}), (UsualLoop, {"iterator": "keep"}), (UsualLoop, {"iterator": "attribute"}), (PartialFit, {})],
)
def test_resumed_run_and_saved_model_give_the_same_scores(cls, settings, tmp_path, monkeypatch, capsys):
    calls = record_predictions(cls, monkeypatch)
    options = {"seed": 0, "settings": settings, "device": "cpu"}
    harness.evaluate("ssl", cls, results=tmp_path / "uninterrupted", **options)
    images, expected = calls[0]
    for step_index in (3, 6):  # In mid-epoch, and at an epoch's end.
        with interrupt_training("train", at=step_index), pytest.raises(SimulatedInterrupt):
            harness.evaluate("ssl", cls, results=tmp_path, checkpoint_seconds=0, **options)
    harness.evaluate("ssl", cls, results=tmp_path, save_models=True, **options)
    assert "resuming at step 6" in capsys.readouterr().err
    assert torch.equal(calls[-1][1], expected)
    [path] = tmp_path.glob("*.safetensors")
    assert torch.equal(harness.load(path, method=cls, device="cpu").scores(images), expected)


@pytest.mark.parametrize("iterator", ["local", "keep", "attribute"])
def test_errors_about_a_plain_iterator_name_the_resumable_loader(iterator, run_cli, tmp_path):
    (tmp_path / "method.py").write_text(f"from {__name__} import UsualLoop\nclass Method(UsualLoop): pass")
    results = run_cli(f"check --small --json --method method.py:Method --set loader=plain --set iterator={iterator}")
    [detail] = [result["detail"] for result in results.json if not result["passed"]]
    assert "harness.kit.training.ResumableLoader" in detail


class HiddenIterator(NearestMean):
    class Config(harness.Config):
        iterator: str = "generator"

    def fit(self, task):
        super().fit(task)
        loader = self.loader = DataLoader(range(50), shuffle=True)
        generator = (batch for _ in range(9) for batch in loader)
        batches = itertools.cycle(loader) if self.config.iterator == "cycle" else generator
        for _ in harness.steps(4):
            if self.config.iterator == "per_step":
                batches = iter(loader)
            self.means += next(batches)


@pytest.mark.parametrize(("iterator", "can_resume"), [("generator", False), ("cycle", False), ("per_step", True)])
def test_run_resumes_only_if_no_iterator_spans_its_steps(iterator, can_resume, tmp_path, monkeypatch, capsys):
    calls = record_predictions(HiddenIterator, monkeypatch)
    options = {"seed": 0, "settings": {"iterator": iterator}, "results": tmp_path}
    with interrupt_training("train", at=3), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", HiddenIterator, checkpoint_seconds=0, **options)
    assert ("ResumableLoader" not in capsys.readouterr().err) == can_resume
    for _ in range(2):
        harness.evaluate("ssl", HiddenIterator, again=True, **options)
    assert ("resuming" in capsys.readouterr().err) == can_resume
    assert torch.equal(calls[0][1], calls[len(calls) // 2][1])


class RandomSamples(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 3


@pytest.mark.parametrize("uses_generator", [False, True])
def test_loader_resumes_its_order_and_augmentations(uses_generator):
    def build_loader():
        generator = torch.Generator().manual_seed(0) if uses_generator else None
        return ResumableLoader(RandomSamples(), batch_size=2, shuffle=True, generator=generator)

    loader, restored_loader = build_loader(), build_loader()
    first_epoch = torch.cat([next(loader) for _ in range(3)])
    assert sorted(first_epoch.long().tolist()) == list(range(6))
    assert not torch.equal(next(loader), first_epoch[:2])
    restored_loader.load_state_dict(loader.state_dict())
    for _ in range(5):
        assert torch.equal(next(restored_loader), next(loader))
    with pytest.raises(harness.HarnessError, match="no batch: batch_size=7"):
        next(ResumableLoader(RandomSamples(), batch_size=7, drop_last=True))


def save_and_load(tmp_path, build_value):
    method = NearestMean()
    method.value = build_value(method)
    harness.Model(method, [], CPU).save(tmp_path / "model")
    return method.value, harness.load(tmp_path / "model", method=NearestMean, device="cpu").method.value


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(FunctionTransformer(np.log1p), StandardScaler(), PCA(2), SVC()),
        MLPClassifier([4], max_iter=2),
        KNeighborsClassifier(),
        RandomForestClassifier(2),
        HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_round_trips(estimator, tmp_path):
    inputs = np.random.default_rng(0).random((30, 4))
    _, loaded = save_and_load(tmp_path, lambda _: estimator.fit(inputs, np.arange(30) % 3))
    function = "decision_function" if hasattr(estimator, "decision_function") else "predict_proba"
    assert np.array_equal(getattr(loaded, function)(inputs), getattr(estimator, function)(inputs))


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: torch.compile(layer, backend="eager"),
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: AveragedModel(layer, avg_fn=lambda average, *_: average),
        lambda layer: nn.Sequential(transforms.Resize(3, transforms.InterpolationMode.NEAREST), layer),
    ],
)
def test_wrapped_layer_round_trips_and_follows_its_parameters(wrap, tmp_path):
    layers, inputs = save_and_load(tmp_path, lambda _: wrap(nn.Linear(3, 2)).eval()), torch.rand(1, 3, 3)
    for _ in range(2):
        assert torch.equal(layers[0](inputs), layers[1](inputs))
        for parameter in (*layers[0].parameters(), *layers[1].parameters()):
            parameter.detach().add_(1)


def test_transforms_generators_and_config_round_trip(tmp_path):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 2)])
    generator, image = torch.Generator().manual_seed(1), np.ones((2, 2), np.uint8)
    original, loaded = save_and_load(tmp_path, lambda method: [transform, generator, np.array(["é"]), method.config])
    assert torch.equal(loaded[0](image), transform(image))
    assert torch.equal(loaded[1].get_state(), generator.get_state())
    assert (loaded[2].tolist(), loaded[3]) == (["é"], original[3])


def test_defaultdict_and_counter_keep_their_defaults(tmp_path):
    _, (history, counts) = save_and_load(tmp_path, lambda _: (defaultdict(list, a=[1]), Counter("aa")))
    assert (history["a"], history["b"], counts["a"], counts["b"]) == ([1], [], 2, 0)


@pytest.mark.parametrize(("field", "value"), [("children_left", 0), ("children_right", 999), ("feature", 4)])
@pytest.mark.parametrize("cls", [RandomForestClassifier, GradientBoostingClassifier])
def test_tree_with_an_invalid_index_is_not_loaded(cls, field, value, tmp_path):
    ensemble = cls(n_estimators=1).fit(np.random.default_rng(0).random((30, 4)), np.arange(30) % 2)
    getattr(np.ravel(ensemble.estimators_)[0].tree_, field)[0] = value
    with pytest.raises(harness.InputError, match="out of range"):
        save_and_load(tmp_path, lambda _: ensemble)


def test_recurrent_layer_round_trips(tmp_path):
    (layer, _), (loaded_layer, activation) = save_and_load(tmp_path, lambda _: (nn.GRU(2, 2), torch.relu))
    assert torch.equal(loaded_layer(torch.ones(3, 2))[0], layer(torch.ones(3, 2))[0])
    assert activation is torch.relu


def test_estimator_with_another_function_is_neither_saved_nor_loaded(tmp_path):
    estimator = FunctionTransformer(copy.copy)
    with pytest.raises(harness.HarnessError, match=r"self\.value cannot be saved: it holds copy\.copy"):
        save_and_load(tmp_path, lambda _: estimator)
    tensors = {"0": torch.frombuffer(bytearray(skops.io.dumps(estimator)), dtype=torch.uint8)}
    tree = json.dumps({"header": None, "value": {"skops": {"tensor": [0, None, False, [0]]}}})
    metadata = {"harness_format": "2", "tree": tree, "crc32": serialization._compute_checksum(tree, tensors)}
    safetensors.torch.save_file(tensors, tmp_path / "file", metadata)
    with pytest.raises(harness.InputError, match=r"copy\.copy"):
        serialization.read_state(tmp_path / "file", CPU)


class StoresFunction(NearestMean):
    class Config(harness.Config):
        loop: str = "steps"
        stored: str = "always"

    def fit(self, task):
        super().fit(task)
        self.layer = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(self.layer.parameters(), 0.1)
        if self.config.stored == "always":
            self.scale = lambda value: 2 * value
        for step in harness.steps(5, keep=[optimizer]) if self.config.loop == "steps" else range(5):
            Path("last_step").write_text(str(step_index := step.__index__()))
            self.layer(torch.ones(1)).backward()
            optimizer.step()
        if self.config.stored == "after_training" and step_index == 4:
            self.late_scale = lambda value: 2 * value


@pytest.mark.parametrize("loop", ["steps", "range"])
def test_unsavable_method_is_rejected_before_training(loop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(harness.RunsFailed) as failure:
        harness.evaluate("ssl", StoresFunction, seed=0, settings={"loop": loop}, save_models=True)
    assert "not trained. self.scale is a function" in str(failure.value.__cause__)
    assert (failure.value.exit_code, Path("last_step").read_text(), list(tmp_path.glob("results/*.json"))) == (
        2,
        "0",
        [],
    )


class DeletesFunction(StoresFunction):
    def fit(self, task):
        super().fit(task)
        del self.scale


@pytest.mark.parametrize("loop", ["steps", "range"])
def test_attribute_that_fit_deletes_is_not_rejected(loop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    harness.evaluate("ssl", DeletesFunction, seed=0, settings={"loop": loop}, save_models=True)
    assert len(list(tmp_path.glob("results/*.safetensors"))) == 1


def test_dry_run_limits_the_labeled_images(tmp_path, capsys):
    class PrintsCounts(NearestMean):
        def fit(self, task):
            super().fit(task)
            print(len(task.labeled), set(task.labels.bincount().tolist()))

    harness.evaluate("ssl", PrintsCounts, shots=60, seed=0, save_models=True, results=tmp_path)
    assert capsys.readouterr().out == "510 {51}\n600 {60}\n"


def test_failure_to_save_after_training_keeps_one_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with pytest.raises(harness.RunsFailed) as failure:
            harness.evaluate(
                "ssl", StoresFunction, seed=0, settings={"stored": "after_training", "loop": "range"}, save_models=True
            )
        assert "but its model was not saved: self.late_scale" in str(failure.value.__cause__)
        assert len(harness.read_records("results")) == 1
