"""simgcd, textgcd and cscowssl."""

import json
import math
import tomllib
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F

import harness
import tiny_clip
from discovery_support import fit_method, make_task, trace_deterministic_training, write_lexicon
from harness.api import registry
from harness.api.settings import validate_settings
from harness.kit import clip
from harness.kit.backbones import load_backbone
from harness.kit.discovery import heads, losses
from harness.kit.pretrained.description import WeightsFile
from harness.training_loop.run_metadata import RunMetadata
from harness_methods.cscowssl import CscOwssl, MarginLoss, compute_margin_loss, compute_margins
from harness_methods.cscowssl_texts import ClassTexts
from harness_methods.simgcd import SimGCD
from harness_methods.textgcd import TextGCD, select_pseudo_labels
from support import SimulatedInterrupt, interrupt_training, patch_steps, record_predictions

every_method = pytest.mark.parametrize("cls", [SimGCD, TextGCD, CscOwssl])
TWO_BACKBONES = {"backbone": tiny_clip.TIMM_VIT, "text_backbone": "tiny-clip:random"}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return f"tiny-clip:{tiny_clip.write_weights(tmp_path_factory.mktemp('weights') / 'tiny.safetensors')}"


def get_tiny_settings(cls, **changes):
    tiny_settings = tomllib.loads((Path(__file__).parents[1] / "tiny_settings" / f"{cls.name}.toml").read_text())
    return cls.preset_settings("quick", "owssl", "digits") | tiny_settings | changes


def assert_trace_matches(trace, expected):
    """`expected` maps steps to the loss and gradient norm of the authors' code."""
    actual = [(trace.losses[step], trace.gradient_norms[step]) for step in expected]
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(list(expected.values())), atol=1e-3, rtol=0)


def test_simgcd_matches_the_reference_implementation(backbone):
    with trace_deterministic_training() as trace:
        fit_method(SimGCD, make_task(), backbone=backbone, epochs=32, projector_width=16)
    assert_trace_matches(
        trace, {0: (4.86154, 5.42168), 1: (4.0175, 4.09662), 20: (2.11606, 0.51944), 31: (2.08684, 0.18699)}
    )


def test_cscowssl_matches_the_reference_implementation(backbone):
    with trace_deterministic_training() as trace:
        fit_method(CscOwssl, make_task(), backbone=backbone, auxiliary_model="backbone", epochs=32, projector_width=16)
    warmup = {0: (2.53561, 1.82816), 1: (2.28325, 1.22363), 20: (1.82518, 0.13503)}
    assert_trace_matches(trace, warmup | {21: (4.44074, 5.61729), 31: (0.98747, 1.64424)})


def test_textgcd_matches_the_reference_implementation(backbone, tmp_path):
    settings = {"backbone": backbone, "auxiliary_model": "backbone", "epochs": 32, "typo_chance": 0}
    with trace_deterministic_training() as trace:
        fit_method(TextGCD, make_task(names=()), **settings, **write_lexicon(tmp_path))
    before_teaching = {0: (8.41535, 11.81684), 1: (8.87906, 11.69037), 10: (5.83556, 6.97249)}
    text_teaches = {11: (7.96711, 12.46078), 15: (6.42006, 9.81327)}
    assert_trace_matches(trace, before_teaching | text_teaches | {16: (9.62578, 12.52348), 31: (6.729, 3.99823)})


def test_instance_contrast_of_two_orthogonal_images():
    assert losses.compute_instance_contrast(torch.eye(2).repeat(2, 1)) == pytest.approx(0.5514, abs=1e-4)


@pytest.mark.parametrize(("beta", "expected"), [(0.3, 4.2156), (0, 3.6270)])
def test_margin_loss_matches_hand_computed_values(beta, expected):
    vectors, features = torch.tensor([[1, 0, 0], [0.8, 0.6, 0], [0, 0, 1]]), torch.tensor([[0.6, 0.8, 0]] * 2)
    margins = compute_margins(vectors, beta)
    assert margins[0].tolist() == pytest.approx([0, 0.2 * beta, beta])
    loss = compute_margin_loss(features, vectors, margins, torch.tensor([0]), 0.1)
    assert loss == pytest.approx(expected, abs=1e-4)
    reference_loss = F.cross_entropy((features - beta * vectors[0]) @ vectors.T / 0.1, torch.tensor([0, 0]))
    torch.testing.assert_close(loss, reference_loss)


def test_each_class_selects_its_most_confident_images_and_the_higher_index_wins():
    cosines = 0.01 * torch.tensor([[3.0, 0, 0], [0, 2, 2], [1, 0, 0], [0, 0, 0], [2, 0, 0], [0, 0, 0]])
    assert select_pseudo_labels(cosines, 0.6).tolist() == [0, 2, -1, -1, -1, -1]
    assert select_pseudo_labels(cosines, 0.4).tolist() == [-1] * 6


def test_cscowssl_without_its_additions_equals_simgcd(backbone):
    shared = {"backbone": backbone, "epochs": 3, "batch_size": 8, "projector_width": 16, "weight_decay": 5e-5}
    baseline = fit_method(SimGCD, make_task(names=()), **shared)
    changes = {"warmup_epochs": 0, "keep_contrast": True, "without": ["auxiliary", "margin"]}
    reduced = fit_method(CscOwssl, make_task(names=()), **shared, **changes)
    assert reduced.advantages == baseline.advantages
    assert torch.equal(reduced.predict(make_task().unlabeled), baseline.predict(make_task().unlabeled))


WARMUP_TERMS = {"instance_contrast", "class_contrast"}
TRAIN_TERMS = {"supervised", "auxiliary", "distillation", "entropy", "margin"}


@pytest.mark.parametrize("term", sorted(WARMUP_TERMS | TRAIN_TERMS))
def test_without_omits_the_term_from_the_curves(run_cli, term):
    settings = [f"--set {key}={value}" for key, value in get_tiny_settings(CscOwssl).items()]
    outcome = run_cli(
        "evaluate --protocol ssl --method cscowssl --seed 0 --json", *settings, f'--set without=["{term}"]'
    )
    [record] = outcome.json
    assert set(record["curves"]["warmup"]) == {"loss", *WARMUP_TERMS} - {term}
    assert set(record["curves"]["train"]) == {"loss", *TRAIN_TERMS} - {term}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 21}, "must be less than epochs=21"),
        ({"without": sorted(WARMUP_TERMS)}, "set warmup_epochs=0"),
        ({"without": sorted(TRAIN_TERMS - {"margin"})}, "the classifier needs one of the terms"),
        ({"without": ["margins"]}, "Input should be"),
        ({"train_text": True, "margin_weight": 0}, "train_text needs the margin loss"),
        ({"descriptions": "a.json", "without": ["margin", "auxiliary"]}, "descriptions is unused"),
    ],
)
def test_contradictory_settings_are_rejected(settings, message):
    with pytest.raises(harness.InputError, match=message):
        validate_settings(CscOwssl.Config, settings, "cscowssl")


def test_known_only_needs_neither_novel_names_nor_an_auxiliary_model(backbone):
    settings = get_tiny_settings(CscOwssl, backbone=backbone, known_only=True, auxiliary_model="no-such-model")
    with RunMetadata().activate() as metadata:
        method = fit_method(CscOwssl, make_task(names=tiny_clip.CLASS_NAMES[:3]), **settings)
    assert method.advantages == harness.Advantages(pretrained=True, class_names=True)
    assert set(metadata.curves["train"]) == {"loss", *TRAIN_TERMS} - {"auxiliary"}
    assert method.predict(make_task().unlabeled).shape == (18, 5)


def test_train_text_starts_from_the_frozen_tower_and_lowers_the_loss(backbone):
    traces, settings = [], get_tiny_settings(CscOwssl, backbone=backbone, warmup_epochs=0, view_bank=None)
    for train_text in (False, True):
        with trace_deterministic_training() as trace:
            fit_method(CscOwssl, make_task(), **settings, train_text=train_text)
        traces.append(trace)
    frozen, tuned = traces
    assert tuned.losses[0] == pytest.approx(frozen.losses[0], abs=1e-4)
    assert tuned.gradient_norms[0] > frozen.gradient_norms[0] + 0.01
    assert tuned.losses[1] < frozen.losses[1] - 1e-3


def test_pool_learns_the_auxiliary_labels_computed_from_descriptions(backbone, tmp_path):
    auxiliary = f"tiny-clip:{tiny_clip.write_weights(tmp_path / 'other.safetensors', seed=1)}"
    descriptions = {name: f"something like {name}" for name in tiny_clip.CLASS_NAMES}
    (path := tmp_path / "texts.json").write_text(json.dumps({name: [text] for name, text in descriptions.items()}))
    pool = make_task().unlabeled

    def predict_zero_shot(name):
        model = clip.load(name, "cpu")
        return model.logits(model.image_features(pool), model.text_features(list(descriptions.values()))).argmax(1)

    changes = {"auxiliary_model": auxiliary, "descriptions": path, "without": ["distillation", "entropy", "margin"]}
    method = fit_method(
        CscOwssl, make_task(), **get_tiny_settings(CscOwssl, backbone=backbone, epochs=30, batch_size=32, **changes)
    )
    predictions = method.predict(pool).argmax(1)
    assert (predictions == predict_zero_shot(auxiliary)).sum() >= 16
    assert (predictions == predict_zero_shot(backbone)).sum() <= 9


@pytest.mark.parametrize(
    ("cls", "changes"),
    [(TextGCD, {}), (CscOwssl, {"without": ["auxiliary"]}), (CscOwssl, {"without": ["auxiliary"], **TWO_BACKBONES})],
)
def test_novel_outputs_are_ordered_like_the_class_names(backbone, monkeypatch, cls, changes):
    settings = get_tiny_settings(cls, backbone=backbone) | changes
    expected = fit_method(cls, make_task(), **settings).predict(make_task().unlabeled)
    run_steps, classifiers, classifier_class = harness.steps, [], heads.CosineClassifier

    def record_classifier(*arguments):
        classifiers.append(classifier_class(*arguments))
        return classifiers[-1]

    def swap_novel_outputs_after_training(total, *, stage="train", **options):
        yield from run_steps(total, stage=stage, **options)
        if stage == "train":
            for parameter in torch.nn.ModuleList(classifiers).parameters():
                parameter.data = parameter.data[[0, 1, 2, 4, 3]]

    monkeypatch.setattr(heads, "CosineClassifier", record_classifier)
    patch_steps(monkeypatch, swap_novel_outputs_after_training)
    assert torch.equal(fit_method(cls, make_task(), **settings).predict(make_task().unlabeled), expected)
    assert classifiers


def test_textgcd_captions_use_the_nearest_class_names_by_default(backbone):
    method = fit_method(
        TextGCD, make_task(), **get_tiny_settings(TextGCD, backbone=backbone, caption_opening="A thing", num_tags=3)
    )
    model, images = clip.load(backbone, "cpu"), make_task().unlabeled
    ranked = model.logits(model.image_features(images), model.text_features(make_task().prompts)).argsort(
        descending=True
    )
    names = [[tiny_clip.CLASS_NAMES[label] for label in row[:3]] for row in ranked]
    assert method.retrieve_captions(images) == [
        f"A thing, most likely {a}, probably {b}, perhaps {c}." for a, b, c in names
    ]


def test_textgcd_with_a_lexicon_declares_no_names_and_saves_the_entries(tmp_path, monkeypatch):
    scores, files = record_predictions(TextGCD, monkeypatch), write_lexicon(tmp_path)
    results = tmp_path / "results"
    [record] = harness.evaluate(
        "ssl", "textgcd", seed=0, settings=get_tiny_settings(TextGCD, **files), results=results, save_models=True
    )
    assert record.advantages == harness.Advantages(pretrained=True, auxiliary_models=("tiny-clip:random",))
    assert (record.notes["lexicon_tags"], record.notes["lexicon_attributes"]) == (100, 100)
    for path in files.values():
        path.unlink()
    images, expected = scores[0]
    assert torch.equal(harness.load(next(results.glob("*.safetensors")), device="cpu").scores(images), expected)


@pytest.mark.parametrize("cls", [TextGCD, CscOwssl])
def test_record_names_the_auxiliary_model_without_its_directory(cls, backbone, tmp_path):
    [record] = harness.evaluate(
        "ssl", cls.name, seed=0, settings=get_tiny_settings(cls, backbone=backbone), results=tmp_path
    )
    assert record.settings["auxiliary_model"] == "backbone"
    assert record.advantages.auxiliary_models == ("tiny-clip:tiny.safetensors",)
    assert (record.labels_used, record.notes["unlabeled_used"]) == (16, 32)
    assert str(Path(backbone.partition(":")[2]).parent) not in record.model_dump_json()


@pytest.mark.parametrize("cls", [TextGCD, CscOwssl])
def test_unloadable_auxiliary_model_raises_input_error(cls):
    with pytest.raises(harness.InputError, match=r"auxiliary model cannot be loaded.*auxiliary_model=ViT-H-14:W"):
        fit_method(cls, make_task(), **get_tiny_settings(cls, auxiliary_model="ViT-H-14"))


@pytest.mark.parametrize("method", ["textgcd", "cscowssl"])
def test_misspelled_auxiliary_model_is_rejected_before_any_run(run_cli, tmp_path, method):
    outcome = run_cli(
        f"evaluate --protocol owssl --method supervised --method {method} --set auxiliary_model=ViT-H-15:x"
    )
    assert (outcome.code, "auxiliary model cannot be loaded" in " ".join(outcome.err.split())) == (2, True)
    assert not list(tmp_path.glob("results/*.json"))


@every_method
def test_backbone_without_a_last_block_is_rejected_by_name(cls):
    with pytest.raises(harness.InputError, match=r"vision transformer.*tiny-clip-resnet"):
        fit_method(cls, make_task(), **get_tiny_settings(cls, backbone="tiny-clip-resnet:random"))


@every_method
def test_fit_accepts_an_empty_pool(cls):
    scores = fit_method(cls, make_task(pool_size=0), **get_tiny_settings(cls)).predict(make_task().labeled)
    assert scores.shape == (6, 5)
    assert scores.isfinite().all()


@every_method
def test_training_leaves_the_shared_backbone_unchanged(cls, backbone):
    model = clip.load(backbone, "cpu")
    towers = torch.nn.ModuleList([model.image_tower, model.text_tower])
    before = {name: value.clone() for name, value in towers.state_dict().items()}
    fit_method(
        cls,
        make_task(),
        **get_tiny_settings(cls, backbone=backbone, **({"train_text": True} if cls is CscOwssl else {})),
    )
    torch.testing.assert_close(towers.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("cls", "changes"), [(TextGCD, {}), (CscOwssl, {"train_text": True})])
def test_resumed_run_without_a_view_cache_equals_an_uninterrupted_run(cls, changes, tmp_path, monkeypatch):
    scores = record_predictions(cls, monkeypatch)
    options = {"seed": 0, "settings": get_tiny_settings(cls, view_bank=None, **changes), "device": "cpu"}
    harness.evaluate("ssl", cls.name, results=tmp_path / "uninterrupted", **options)
    with interrupt_training("train", at=4), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", cls.name, results=tmp_path / "resumed", checkpoint_seconds=0, **options)
    with interrupt_training("train", at=0):
        harness.evaluate("ssl", cls.name, results=tmp_path / "resumed", **options)
    assert torch.equal(scores[0][1], scores[1][1])


@pytest.mark.parametrize(
    ("cls", "changes", "expected_auxiliary_models"),
    [
        (SimGCD, {"backbone": tiny_clip.TIMM_VIT}, ()),
        (CscOwssl, TWO_BACKBONES, ("tiny-clip:random",)),
        (CscOwssl, TWO_BACKBONES | {"known_only": True, "train_text": True}, ("tiny-clip:random",)),
        (CscOwssl, TWO_BACKBONES | {"without": ["auxiliary", "margin"]}, ()),
    ],
)
def test_backbone_without_a_text_encoder_trains_and_declares_every_model(
    cls, changes, expected_auxiliary_models, tmp_path, monkeypatch
):
    scores, settings = record_predictions(cls, monkeypatch), get_tiny_settings(cls, **changes)
    [record] = harness.evaluate("owssl", cls.name, seed=0, settings=settings, results=tmp_path, save_models=True)
    assert record.advantages.auxiliary_models == expected_auxiliary_models
    assert set(record.weights) == {tiny_clip.TIMM_VIT, *expected_auxiliary_models}
    images, expected = scores[0]
    assert torch.equal(harness.load(next(tmp_path.glob("*.safetensors")), device="cpu").scores(images), expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("ViT-H-14:laion2b_s32b_b79k", "ViT-B-32-quickgelu:openai")),
        ({"margin_weight": 0}, ("ViT-H-14:laion2b_s32b_b79k",)),
        ({"auxiliary_model": "backbone", "text_backbone": "siglip2-base"}, ("ViT-B-16-SigLIP2:webli",)),
    ],
)
def test_cscowssl_on_dinov2_declares_its_auxiliary_model_and_text_backbone(changes, expected):
    assert CscOwssl(CscOwssl.Config(backbone="dinov2-small", **changes)).advantages.auxiliary_models == expected


def test_margin_loss_on_another_backbone_approximates_that_on_the_text_backbone(backbone):
    config = CscOwssl.Config(backbone=tiny_clip.TIMM_VIT, text_backbone=backbone)
    images, text_backbone = tiny_clip.generate_images(128), load_backbone(backbone, "cpu")
    margin_loss = MarginLoss(config, make_task(), images[:96])
    features = load_backbone(config.backbone, "cpu").image_features(images[96:])
    text_space_features = text_backbone.image_features(images[96:])
    class_vectors = ClassTexts(tiny_clip.CLASS_NAMES).compute_class_vectors(text_backbone)
    targets, margins = (text_space_features @ class_vectors.T).argmax(1), compute_margins(class_vectors, config.margin)
    expected = compute_margin_loss(text_space_features.repeat(2, 1), class_vectors, margins, targets, 0.01)
    matched_loss, mismatched_loss = (margin_loss(rows.repeat(2, 1), targets) for rows in (features, features.flip(0)))
    assert abs(matched_loss - expected) < abs(mismatched_loss - expected) / 2


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("textgcd", {"backbone": "dinov2-small"}, "dinov2-small is not a CLIP model"),
        ("textgcd", {"auxiliary_model": "dinov2-small"}, "auxiliary_model=dinov2-small has no text encoder"),
        ("cscowssl", {"text_backbone": "dinov2-small"}, "text_backbone=dinov2-small has no text encoder"),
        ("cscowssl", {"text_backbone": "siglip2-base", "train_text": True}, "train_text=true cannot fine-tune"),
    ],
)
def test_unsupported_model_is_rejected_before_loading(method, settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr(WeightsFile, "from_path", lambda path: pytest.fail("Weights were read."))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("Weights were requested."))
    with pytest.raises(harness.InputError, match=message):
        harness.evaluate("owssl", method, settings=settings, results=tmp_path)


def list_paper_settings(cls):
    """The distinct settings of `paper`, over all data sets."""
    presets = [cls.preset_settings("paper", "owssl", entry.name) for entry in registry.list_entries("datasets")]
    return list({json.dumps(settings): settings for settings in presets}.values())


@every_method
def test_paper_preset_has_no_approximations(cls):
    for settings in list_paper_settings(cls):
        config = cls.Config(**settings)
        assert config.view_bank is config.steps_per_epoch is config.max_labeled is config.max_unlabeled is None
        assert cls is SimGCD or cls(config).advantages.auxiliary_models == ("ViT-H-14:laion2b_s32b_b79k",)


@pytest.mark.slow
@every_method
def test_paper_preset_trains_on_the_real_backbone(cls, clip_weights_path):
    auxiliary = {"auxiliary_model": "tiny-clip:random"}
    overrides = {
        SimGCD: {},
        TextGCD: auxiliary | {"text_teaches_from": 1, "image_teaches_from": 1, "taught_share": 1},
        CscOwssl: auxiliary | {"warmup_epochs": 1},
    }
    for settings in list_paper_settings(cls):
        with RunMetadata().activate() as metadata:
            method = fit_method(
                cls, make_task(pool_size=5), **settings, **overrides[cls], epochs=2, steps_per_epoch=1, batch_size=4
            )
        assert metadata.weights["ViT-B-16-quickgelu:openai"]
        assert all(math.isfinite(loss) for curves in metadata.curves.values() for loss in curves["loss"])
        assert not any("unchanged" in warning for warning in metadata.warnings)
        assert method.predict(make_task().labeled[:2]).isfinite().all()
    layers = method.tops[0].block if cls is TextGCD else method.top
    assert sum(parameter.numel() for parameter in layers.parameters() if parameter.requires_grad) == 7_087_872
