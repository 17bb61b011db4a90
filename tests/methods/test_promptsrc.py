import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import harness
import tiny_clip
from harness.kit import clip
from harness.utils import hardware
from harness_methods.promptsrc import (
    Config,
    PromptSRC,
    compute_gaussian_weights,
    compute_logit_divergence,
    compute_self_regulated_losses,
    initialize_prompts,
)
from harness_methods.zsclip import ZeroShotClip


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)


def fit_promptsrc(task=None, **settings):
    return tiny_clip.fit_tiny_method(
        PromptSRC, task or tiny_clip.create_task(), **{"text_depth": 2, "image_depth": 2, **settings}
    )


def test_five_epochs_match_the_reference(tmp_path):
    """The values are those of muzairkhattak/PromptSRC's trainer in fp32, from the same weights, prompts and batches."""
    backbone = f"tiny-clip:{tiny_clip.write_weights(tmp_path / 'tiny.safetensors')}"
    with tiny_clip.record_gradients() as step_gradients:
        method, metadata = fit_promptsrc(backbone=backbone, epochs=5, smallest_crop=1)
    assert metadata.curves["train"]["loss"] == pytest.approx([3.17682, 3.17208, 2.19352, 2.14795, 2.05062], abs=6e-4)
    image, text = ([float(gradient.norm()) for gradient in tower] for tower in zip(*step_gradients, strict=True))
    assert image == pytest.approx([14.54975, 14.52487, 5.46221, 6.34639, 4.78588], abs=5e-4)
    assert text == pytest.approx([16.22467, 16.19594, 9.16752, 11.27392, 9.77320], abs=5e-4)
    expected = torch.tensor([[0.2486, 0.9308, 0.4517, 3.0851, -1.0991], [-2.8064, -1.3809, -1.1490, 1.9068, -3.0468]])
    torch.testing.assert_close(method.predict(tiny_clip.generate_images(2, seed=1)), expected, atol=2e-4, rtol=0)


def test_gaussian_weights_match_the_published_values():
    def compute_published_weights(protocol):
        config = Config(**PromptSRC.preset_settings("paper", protocol, "cifar10"))
        return compute_gaussian_weights(config.epochs, config.average_center, config.average_width)

    assert compute_gaussian_weights(3, 2 / 3, 1 / 3) == pytest.approx([0.27407, 0.45186, 0.27407], abs=1e-5)
    assert compute_published_weights("owssl")[14] == pytest.approx(0.39894, abs=1e-5)
    assert [compute_published_weights("ssl")[0], compute_published_weights("ssl")[29]] == pytest.approx(
        [0.01412, 0.02254], abs=1e-5
    )
    assert compute_gaussian_weights(2, 0.6, 1e-6) == [1, 0]


def test_final_prompts_average_the_end_of_epoch_snapshots():
    snapshots = []

    def record_snapshot(optimizer, *_):
        snapshots.append(optimizer.param_groups[0]["params"][0].detach().clone())

    with register_optimizer_step_post_hook(record_snapshot):
        method = fit_promptsrc(epochs=3, batch_size=2, average_center=2 / 3, average_width=1 / 3)[0]
    expected = 0.274069 * snapshots[1] + 0.451863 * snapshots[3] + 0.274069 * snapshots[5]
    torch.testing.assert_close(method.prompts["image"], expected, atol=1e-6, rtol=0)


def test_feature_losses_match_hand_computed_values():
    model, label = clip.load("tiny-clip:random", "cpu"), torch.tensor([0])
    student, teacher = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.6, 0.8]])
    image = compute_self_regulated_losses(Config(), model, (student, student), (teacher, student), label)
    assert (float(image["image"]), float(image["loss"])) == pytest.approx((0.6, 6.0))
    text = compute_self_regulated_losses(Config(), model, (student, student), (student, teacher), label)
    assert float(text["loss"]) == pytest.approx(15)


def test_logit_divergence_matches_a_hand_computed_value():
    student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.75, 0.25]]).log()
    assert float(compute_logit_divergence(student, teacher)) == pytest.approx(0.065406, abs=1e-6)


def test_only_shallow_untrained_prompts_equal_zero_shot_clip():
    images, untrained = tiny_clip.generate_images(3, seed=1), {"epochs": 1, "warmup_rate": 0}
    zero_shot = tiny_clip.fit_tiny_method(ZeroShotClip, tiny_clip.create_task())[0].predict(images)
    shallow, metadata = fit_promptsrc(text_depth=1, image_depth=0, **untrained)
    torch.testing.assert_close(shallow.predict(images), zero_shot)
    assert metadata.curves["train"]["image"] == [0]
    assert not torch.allclose(fit_promptsrc(**untrained)[0].predict(images), zero_shot, atol=1e-2)


def test_every_prompt_gets_a_gradient():
    with tiny_clip.record_gradients() as step_gradients:
        fit_promptsrc(text_depth=3, image_depth=3, epochs=1)
    assert [gradient.any(2).sum().item() for gradient in step_gradients[0]] == [3 * 4, 3 * 4]


def test_novel_names_do_not_affect_training():
    with_novel, without_novel = (
        fit_promptsrc(tiny_clip.create_task(names=tiny_clip.CLASS_NAMES[:count]), epochs=3)[0] for count in (5, 3)
    )
    assert torch.equal(with_novel.prompts["text"], without_novel.prompts["text"])


@pytest.mark.parametrize("preset", ["paper", "short", "quick"])
def test_long_tailed_labels_are_balanced(preset):
    settings = {**PromptSRC.preset_settings(preset, "ltssl", "digits"), "max_steps": 2}
    assert fit_promptsrc(tiny_clip.create_task([0] * 5 + [1] * 2), **settings)[1].notes == {"labels_used": 4}


def test_max_steps_below_one_epoch_records_labels_used():
    assert fit_promptsrc(tiny_clip.create_task([0, 1] * 10), max_steps=2)[1].notes == {"labels_used": 8}


def test_incompatible_backbones_are_rejected():
    with pytest.raises(harness.InputError, match="tiny-clip-resnet:random has another kind of image tower"):
        fit_promptsrc(backbone="tiny-clip-resnet:random")
    with pytest.raises(harness.InputError, match="text_depth is 9, but that tower of tiny-clip:random has 3 blocks"):
        fit_promptsrc(text_depth=9)


def test_default_prompts_have_the_published_size_and_templates(clip_weights_path):
    prompts = initialize_prompts(Config(), clip.load("ViT-B-16", "cpu"))
    assert sum(values.numel() for values in prompts.values()) == 46_080
    assert clip.imagenet_templates()[Config().teacher_templates - 1] == "itap of the {}."
