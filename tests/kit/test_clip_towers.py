"""Every optimized code path against stock open_clip, which pads text and computes all tokens in every block."""

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import harness
import tiny_clip
from harness.kit import clip
from harness.training_loop import serialization

TEXTS = [f"{name}." for name in tiny_clip.CLASS_NAMES] + [
    "cat.",
    "cat. and more",
    "",
    "very " * 90 + "long",
    "猫 & café",
]


def load_model_pair(model, path):
    stock = open_clip.create_model(model, str(path)).eval().requires_grad_(False)
    return clip.load(f"{model}:{path}", "cpu", dtype=torch.float32), stock


@pytest.fixture(scope="module", params=["tiny-clip", "tiny-clip-gelu"])
def models(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    return load_model_pair(request.param, tiny_clip.write_weights(path, request.param))


def encode_reference_text(stock, texts, prompts):
    context = prompts.shape[1]
    tokens = open_clip.tokenize(["x " * context + text for text in texts])
    hidden = stock.token_embedding(tokens)
    hidden[:, 1 : 1 + context] = prompts[0]
    hidden = hidden + stock.positional_embedding
    for depth, block in enumerate(stock.transformer.resblocks):
        if 0 < depth < len(prompts):
            hidden[:, 1 : 1 + context] = prompts[depth]
        hidden = block(hidden, attn_mask=stock.attn_mask)
    return stock.ln_final(hidden)[range(len(hidden)), tokens.argmax(1)] @ stock.text_projection


def encode_reference_image(stock, inputs, prompts):
    visual = stock.visual
    hidden = torch.cat([visual._embeds(inputs), visual.ln_pre(prompts[0]).expand(len(inputs), -1, -1)], 1)
    for depth, block in enumerate(visual.transformer.resblocks):
        if 0 < depth < len(prompts):
            hidden[:, -prompts.shape[1] :] = prompts[depth]
        hidden = block(hidden)
    return visual.ln_post(hidden[:, 0]) @ visual.proj


def create_random_tensor(*shape):
    return (0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).requires_grad_()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


def assert_outputs_and_gradients_close(actual, expected, actual_inputs, expected_inputs=None):
    """Compare the outputs, and the gradients of a random linear function of them."""
    assert_close(actual, expected)
    direction = create_random_tensor(*expected.shape).detach()
    expected_gradients = torch.autograd.grad(expected, expected_inputs or actual_inputs, direction)
    for gradient, expected_gradient in zip(
        torch.autograd.grad(actual, actual_inputs, direction), expected_gradients, strict=True
    ):
        assert expected_gradient.abs().max() > 0
        assert_close(gradient, expected_gradient)


@pytest.mark.parametrize("architecture", ["tiny-clip", "tiny-clip-gelu", "tiny-clip-resnet", "tiny-clip-unusual"])
def test_features_match_open_clip(architecture, tmp_path):
    model, stock = load_model_pair(architecture, tiny_clip.write_weights(tmp_path / "tiny.safetensors", architecture))
    images = tiny_clip.generate_images(6)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (model.description.mean, model.description.std))
    assert_close(model.image_features(images), stock.encode_image((images.pixels() / 255 - mean) / std, normalize=True))
    assert_close(model.text_features(TEXTS), stock.encode_text(open_clip.tokenize(TEXTS), normalize=True))
    assert model.image_features(images[:0]).shape == model.text_features([]).shape == (0, 24)


@pytest.mark.parametrize(("depth", "context"), [(1, 16), (2, 4), (3, 1)])
@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1], [f"{name}." for name in open_clip.IMAGENET_CLASSNAMES[:90]]])
def test_prompted_text_matches_open_clip(models, texts, depth, context):
    model, stock = models
    tower, prompts = model.text_tower, create_random_tensor(depth, context, 32)
    assert_outputs_and_gradients_close(
        tower(tower.pack(texts, context), prompts), encode_reference_text(stock, texts, prompts), [prompts]
    )


def test_packing_deduplicates_the_prefix_and_balances_group_sizes(models):
    tower = models[0].text_tower
    assert tower.pack([f"{digit}." for digit in range(10)], 16).tokens.shape == (1, 17 + 10 * 3)
    letters_and_digits = "abcdefghijklmnopqrstuvwxyz0123456789"
    assert tower.pack([f"{character} ok." for character in letters_and_digits], 16).tokens.shape == (2, 17 + 18 * 4)
    with pytest.raises(harness.InputError, match="75 prompt tokens leave no room"):
        tower.pack(["cat."], 75)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_prompted_images_match_open_clip(models, depth):
    model, stock = models
    tower, inputs = model.image_tower, model.normalize(tiny_clip.generate_images(3).pixels())
    prompts = create_random_tensor(depth, 4, tower.width)
    assert_outputs_and_gradients_close(
        tower(inputs, prompts), encode_reference_image(stock, inputs, prompts), [prompts]
    )


def test_wrong_image_size_is_rejected(models):
    with pytest.raises(ValueError, match="Expected images of 32 by 32 pixels"):
        models[0].encode_images(tiny_clip.generate_images(1).pixels(64))


def list_block_parameters(block, reference_block):
    layers = ["attention_norm", "qkv", "out", "mlp_norm", "expand", "contract"]
    weights = [weight for layer in layers for weight in getattr(block, layer).parameters()]
    assert len(weights) == len(list(block.parameters()))
    return weights, list(reference_block.requires_grad_().parameters())


def test_trainable_last_blocks_match_open_clip(models):
    model, stock = models
    image, text, inputs = model.image_tower, model.text_tower, model.normalize(tiny_clip.generate_images(3).pixels())
    block = image.trainable_last_block()
    weights = list_block_parameters(block, stock.visual.transformer.resblocks[-1])
    assert_outputs_and_gradients_close(
        image.head(image.pool(image.trunk(inputs), block)), stock.encode_image(inputs), *weights
    )

    block, packed = text.trainable_last_block(), text.pack(TEXTS)
    weights = list_block_parameters(block, stock.transformer.resblocks[-1])
    actual = text.head(text.pool(text.trunk(packed), packed, block))
    assert_outputs_and_gradients_close(actual, stock.encode_text(open_clip.tokenize(TEXTS)), *weights)
    stock.requires_grad_(False)
    assert not any(weight.requires_grad for tower in (image, text) for weight in tower.parameters())


def test_trainable_block_is_a_serializable_copy(models, tmp_path):
    tower = models[0].image_tower
    tokens, block = create_random_tensor(2, 17, tower.width), tower.trainable_last_block()
    before = tower.pool(tokens)
    block.out.bias.data += 1
    serialization.write_state(tmp_path / "block", block)
    loaded = serialization.read_state(tmp_path / "block", torch.device("cpu"))
    assert torch.equal(tower.pool(tokens, loaded), tower.pool(tokens, block))
    assert not torch.equal(tower.pool(tokens, loaded), before)
    assert torch.equal(tower.pool(tokens), before)


def test_logits_do_not_depend_on_autocast_and_compile_to_one_graph(models):
    model = models[0]
    text, pixels = model.text_tower, tiny_clip.generate_images(2).pixels()
    prompts = create_random_tensor(2, 4, model.image_tower.width)
    packed, context = text.pack(TEXTS, 4), create_random_tensor(2, 4, 32)

    def compute_logits():
        return model.logits(model.encode_images(pixels, prompts), text(packed, context))

    expected = compute_logits()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compute_logits(), expected)
        assert torch.equal(torch.compile(compute_logits, fullgraph=True, backend="eager")(), expected)


def test_ensemble_features_average_after_or_before_normalization(models, monkeypatch):
    model = models[0]
    raw_features = {"a x": [3.0, 0.0], "the x": [0.0, 1.0], "a y": [0.0, 2.0], "the y": [0.0, 5.0]}

    def get_features(texts, normalize):
        values = torch.tensor([raw_features[text] for text in texts])
        return F.normalize(values) if normalize else values

    monkeypatch.setattr(model, "text_features", get_features)
    arguments = ["x", "y"], ["a {}", "the {}"]
    assert_close(model.ensemble_features(*arguments), torch.tensor([[0.7071, 0.7071], [0, 1]]))
    assert_close(model.ensemble_features(*arguments, normalize_each=False), torch.tensor([[0.9487, 0.3162], [0, 1]]))


@pytest.mark.slow
def test_real_weights_match_open_clip(clip_weights_path, samples_directory):
    model, stock = load_model_pair("ViT-B-16-quickgelu", clip_weights_path)
    photos = [
        Image.open(next(directory.iterdir()))
        for directory in sorted(samples_directory.glob("cifar10-sample/test/*"))[:4]
    ]
    images = harness.Images.from_tensor(torch.tensor(np.stack(photos)).permute(0, 3, 1, 2))
    transform = open_clip.image_transform(224, is_train=False)
    expected = stock.encode_image(torch.stack([transform(photo) for photo in photos]), normalize=True)
    assert (model.image_features(images) - expected).norm(dim=1).max() < 2e-3

    inputs, prompts = model.normalize(images[:1].pixels(224)), create_random_tensor(9, 4, 768)
    assert_outputs_and_gradients_close(
        model.image_tower(inputs, prompts), encode_reference_image(stock, inputs, prompts), [prompts]
    )
    tower, prompts = model.text_tower, create_random_tensor(9, 4, 512)
    assert_outputs_and_gradients_close(
        tower(tower.pack(TEXTS, 4), prompts), encode_reference_text(stock, TEXTS, prompts), [prompts]
    )

    bf16_model = clip.load(f"ViT-B-16:{clip_weights_path}", "cpu", dtype=torch.bfloat16)
    assert (bf16_model.image_features(images) * expected).sum(1).min() > 0.999
