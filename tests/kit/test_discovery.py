"""The components of simgcd, textgcd and cscowssl."""

import json
import math
import random
from dataclasses import replace

import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

import harness
import tiny_clip
from discovery_support import make_task
from harness.api.images import StreamedPixels
from harness.kit import clip
from harness.kit.backbones import load_backbone
from harness.kit.discovery import heads, losses, token_cache
from harness.kit.discovery.config import DiscoveryConfig
from harness.kit.discovery.losses import UNLABELED
from harness.kit.discovery.training_set import TrainingSet
from harness.utils import hardware
from harness_methods.cscowssl_texts import ClassTexts, TextSpaceProjection
from harness_methods.textgcd_captions import add_typos, encode_text_tokens, read_lexicon
from support import generate_noise

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return tiny_clip.write_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture(scope="module")
def model(weights_path):
    return clip.load(f"tiny-clip:{weights_path}", CPU, dtype=torch.float32)


@pytest.fixture(scope="module")
def open_clip_model(weights_path):
    return open_clip.create_model("tiny-clip", str(weights_path)).eval().requires_grad_(False)


def test_distillation_loss_and_entropy_regularizer_match_hand_computed_values():
    cosines = torch.tensor([[0.2, 0.1], [0.1, 0.1]])
    assert losses.compute_distillation_loss(cosines, 0.1, 0.05) == pytest.approx(0.7532, abs=1e-4)
    assert losses.compute_entropy_regularizer(cosines / 0.1) == pytest.approx(0.0269, abs=1e-4)


def test_entropy_regularizer_ranges_from_zero_to_log_c_with_finite_gradients():
    assert losses.compute_entropy_regularizer(torch.eye(4) * 500) == pytest.approx(0, abs=1e-6)
    collapsed = torch.tensor([[500.0, 0, 0, 0]] * 2, requires_grad=True)
    loss = losses.compute_entropy_regularizer(collapsed)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4))
    assert collapsed.grad.isfinite().all()


def test_class_contrast_ignores_unlabeled_images():
    # Two orthogonal classes: each anchor has a positive at cosine 1 and two negatives at 0. Image 3 is unlabeled.
    embeddings = torch.tensor([[2.0, 0], [0, 1], [1, 0]]).repeat(2, 1)
    loss = losses.compute_class_contrast(embeddings, torch.tensor([0, 1, UNLABELED]), 0.5)
    assert loss == pytest.approx(math.log(1 + 2 / math.exp(2)))


def test_labeled_terms_are_zero_in_a_batch_without_labels():
    values, labels = torch.randn(6, 4, requires_grad=True), torch.full((3,), UNLABELED)
    loss = losses.compute_class_contrast(values, labels, 0.07) + losses.compute_cross_entropy(values, labels)
    loss.backward()
    assert loss == 0
    assert not values.grad.any()


def test_schedules_match_the_reference_values():
    config = DiscoveryConfig()
    temperatures = [config.compute_teacher_temperature(epoch) for epoch in (0, 10, 21, 29, 100)]
    assert temperatures == pytest.approx([0.07, 0.059655, 0.048276, 0.04, 0.04], abs=1e-6)
    assert config.learning_rate * config.compute_rate_factor(100) == pytest.approx(0.05005)


@pytest.mark.parametrize(("pool_size", "labeled_fraction"), [(18, 0.5), (2, 0.5), (0, 1)])
def test_half_of_a_batch_is_labeled_for_any_nonempty_pool(pool_size, labeled_fraction):
    torch.manual_seed(0)
    training_set = TrainingSet(make_task(pool_size=pool_size), DiscoveryConfig(batch_size=20_000))
    indices = training_set.sample_indices()
    assert (training_set.labels[indices] != UNLABELED).float().mean() == pytest.approx(labeled_fraction, abs=0.02)
    assert len(indices.unique()) == 6 + pool_size


@pytest.mark.parametrize(("batch_size", "steps"), [(5, 4), (128, 1)])
def test_steps_per_epoch_counts_full_batches_and_is_at_least_one(batch_size, steps):
    assert TrainingSet(make_task(), DiscoveryConfig(batch_size=batch_size)).steps_per_epoch == steps


@pytest.mark.parametrize(
    ("limit", "expected_indices"), [(1, [0, 3, 5]), (5, [0, 1, 3, 4, 5]), (99, [0, 1, 2, 3, 4, 5])]
)
def test_max_labeled_keeps_every_known_class(limit, expected_indices):
    task = replace(make_task(), labels=torch.tensor([1, 1, 1, 0, 0, 2]))
    training_set = TrainingSet(task, DiscoveryConfig(max_labeled=limit, max_unlabeled=4))
    assert training_set.labels.tolist() == task.labels[expected_indices].tolist() + [UNLABELED] * 4
    assert torch.equal(training_set.images.pixels(), (task.labeled[expected_indices] + task.unlabeled[:4]).pixels())


def test_center_crop_matches_torchvision_and_open_clip(model, open_clip_model):
    pixels = generate_noise(5, 50)
    transform = transforms.Compose(
        [
            transforms.Resize(36, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(32),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    inputs = torch.stack([transform(Image.fromarray(image.permute(1, 2, 0).numpy())) for image in pixels])
    tokens = token_cache.build_center_crop_loader(model, harness.Images.from_tensor(pixels))(torch.arange(5))
    torch.testing.assert_close(
        heads.build_last_block(model)(tokens), open_clip_model.encode_image(inputs), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(("mirror", "count"), [(False, 25), (True, 50)])
def test_random_views_cover_every_crop_and_are_mirrored_only_if_allowed(model, mirror, count):
    torch.manual_seed(0)
    sample_views = token_cache.build_view_sampler(model, harness.Images.from_tensor(generate_noise(1, 36)), mirror)
    pooled = sample_views(torch.zeros(400, dtype=torch.int64), 1)[:, 0].double()
    is_duplicate = (torch.cdist(pooled, pooled) < 1e-3).tril(-1).any(1)
    assert (~is_duplicate).sum() == count


def test_streamed_images_are_read_once_for_both_views(model, monkeypatch):
    images, indices = harness.Images.from_tensor(generate_noise(4, 36)), torch.tensor([3, 0, 2])

    def load_pairs():
        torch.manual_seed(0)
        return token_cache.build_pair_loader(token_cache.build_view_sampler(model, images, True), 4, CPU, None)(indices)

    expected, read_indices, read_batch = load_pairs(), [], StreamedPixels.read_batch
    monkeypatch.setattr(hardware, "fits_on", lambda *_: False)
    monkeypatch.setattr(
        StreamedPixels, "read_batch", lambda self, rows: read_indices.append(rows) or read_batch(self, rows)
    )
    assert torch.equal(load_pairs(), expected)
    assert torch.equal(torch.cat(read_indices), indices)
    assert not torch.equal(*expected.chunk(2))


@pytest.mark.parametrize(
    ("name", "block_name"),
    [("tiny-clip:random", "last"), ("tiny-siglip:random", "block"), (tiny_clip.TIMM_VIT, "block")],
)
def test_only_the_last_transformer_block_is_trainable(name, block_name):
    layers = heads.build_last_block(load_backbone(name, CPU))
    trainable = {parameter for parameter in layers.parameters() if parameter.requires_grad}
    assert trainable == set(layers.get_submodule(block_name).parameters())
    assert trainable < set(layers.parameters())


@pytest.mark.parametrize("name", ["tiny-siglip:random", tiny_clip.TIMM_VIT])
def test_backbones_other_than_clip_keep_their_own_normalization(name, monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)
    backbone, pixels = load_backbone(name, CPU), generate_noise(3, 36)
    tokens = token_cache.build_center_crop_loader(backbone, harness.Images.from_tensor(pixels))(torch.arange(3))
    expected = backbone.encode_frozen(pixels[..., 2:34, 2:34], "head")
    torch.testing.assert_close(heads.build_last_block(backbone)(tokens), expected, atol=1e-4, rtol=0)


def test_text_space_projection_recovers_an_affine_map_for_unseen_features_of_any_norm():
    torch.manual_seed(0)
    features = F.normalize(torch.randn(60, 6))
    target_features = features @ torch.randn(6, 4) + 1
    projection = TextSpaceProjection(features[:50], target_features[:50])
    torch.testing.assert_close(projection(7 * features[50:]), target_features[50:], atol=2e-3, rtol=0)


def test_text_tokens_reproduce_open_clip_features(model, open_clip_model):
    texts = [
        "a cat",
        "a cat on a mat",
        "a cat",
        "",
        "very " * 100,
        *(f"the {n}th long text about {n}" for n in range(30)),
    ]
    features = heads.TunedTop(model.text_tower)(encode_text_tokens(model, texts))
    expected = open_clip_model.encode_text(open_clip.get_tokenizer("tiny-clip")(texts))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


def test_view_cache_returns_two_distinct_views_of_each_index():
    torch.manual_seed(0)
    view_ids = iter(range(250))
    load_pairs = token_cache.build_pair_loader(
        lambda indices, _: torch.tensor([[index, next(view_ids)] for index in indices]), 20, CPU, 3
    )
    indices = torch.arange(20).repeat(30)
    first, second = load_pairs(indices).long().chunk(2)
    assert first[:, 0].tolist() == second[:, 0].tolist() == indices.tolist()
    assert (first[:, 1] != second[:, 1]).all()
    assert len(first[:, 1].unique()) == 60


def test_oversized_view_cache_is_rejected():
    with pytest.raises(harness.InputError, match="view_bank=4 on 50000 images would take 56 GiB"):
        token_cache.build_pair_loader(lambda indices, _: torch.zeros(len(indices), 197, 768), 50_000, CPU, 4)


@pytest.mark.parametrize("fits", [True, False])
def test_cache_tokens_recomputes_rows_only_if_they_do_not_fit(monkeypatch, fits):
    monkeypatch.setattr(hardware, "fits_on", lambda *_: fits)
    calls = []
    load_tokens = token_cache.cache_tokens(lambda indices: calls.append(indices) or indices * 2, 70, CPU)
    calls.clear()
    assert load_tokens(torch.tensor([69, 3])).tolist() == [138, 6]
    assert bool(calls) != fits


def test_reorder_novel_outputs_leaves_known_outputs_unchanged():
    classifier = heads.CosineClassifier(5, 5)
    classifier.directions.data = torch.eye(5)[[1, 0, 3, 4, 2]]
    classifier.gains.data = torch.tensor([1.0, 2, 3, 4, 5])
    heads.reorder_novel_outputs([classifier], classifier(torch.eye(5)), num_known=2)
    assert classifier.directions.argmax(1).tolist() == [1, 0, 2, 3, 4]
    assert classifier.gains.tolist() == [1, 2, 5, 3, 4]


def test_class_vectors_average_the_80_templates_by_default(model):
    expected = model.ensemble_features(tiny_clip.CLASS_NAMES, clip.imagenet_templates())
    torch.testing.assert_close(ClassTexts(tiny_clip.CLASS_NAMES).compute_class_vectors(model), expected)


def test_descriptions_are_matched_by_name_and_may_differ_in_count(model, tmp_path):
    (path := tmp_path / "texts.json").write_text(
        json.dumps({"Maple_Tree": ["tall", "red"], "x": ["y"], "cat": ["furry"]})
    )
    furry, tall, red = model.text_features(["furry", "tall", "red"])
    expected = F.normalize(torch.stack([furry, tall + red]))
    torch.testing.assert_close(ClassTexts(["cat", "maple tree"], path).compute_class_vectors(model), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read descriptions="),
        (b"\xff\xfe", "not UTF-8"),
        (b"cat: furry", "must be a JSON object"),
        (b'{"cat": "furry"}', "'cat': Input should be a valid array"),
        (b'{"cat": []}', "'cat': List should have at least 1"),
        (b'{"dog": ["furry"]}', "no descriptions of 1 of the classes, such as 'cat'"),
    ],
)
def test_invalid_descriptions_are_rejected(tmp_path, content, message):
    path = tmp_path / "texts.json"
    if content:
        path.write_bytes(content)
    with pytest.raises(harness.InputError, match=message):
        ClassTexts(["cat"], path)


def test_lexicon_is_read_from_lines_or_the_first_csv_column(tmp_path):
    (text_path := tmp_path / "tags.txt").write_text("oak, old\n\n fern \n")
    (csv_path := tmp_path / "tags.csv").write_text('"oak, old",1\n\nfern,2\n')
    assert read_lexicon(text_path, "lexicon") == read_lexicon(csv_path, "lexicon") == ["oak, old", "fern"]
    text_path.write_text("\n \n")
    with pytest.raises(harness.InputError, match="has no entries"):
        read_lexicon(text_path, "lexicon")


def test_typos_change_one_inner_letter_of_some_words():
    random.seed(0)
    words = add_typos("of ABCD " * 3000, 0.1).split()
    assert set(words[::2]) == {"of"}
    changed = [word for word in words[1::2] if word != "ABCD"]
    assert len(changed) == pytest.approx(300, abs=50)
    shapes = {"".join("?" if letter.islower() else letter for letter in word) for word in changed}
    assert shapes == {"A?CD", "AB?D", "ACD", "ABD", "A?BCD", "AB?CD"}
