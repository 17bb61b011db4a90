"""PromptSRC (Khattak et al., 2023): deep prompts in both towers of CLIP, held close to what CLIP gives without them.

Departures from the reference code: the prompts are fp32, not fp16, and CLIP's matrices are bf16, fp16 or fp32. Only
the prompts are averaged over epochs, where the reference also averages, and so rounds, the frozen weights. The
Gaussian's centre and width are fractions of the run, so they scale with its length. `max_steps` is off in `paper`.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import harness
from harness.kit import clip, training

INITIAL_STD = 0.02


class Config(clip.PromptConfig):
    required_towers = ("image", "text")

    epochs: int = Field(50, ge=1)
    batch_size: int = Field(4, ge=1)
    learning_rate: float = Field(0.0025, gt=0)
    initial_words: str = Field("a photo of a", pattern=r"\w")
    """The first block's text prompts start as these words, which also sets how many every block has."""
    image_tokens: int = Field(4, ge=1)
    text_depth: int = Field(9, ge=1)
    """How many blocks, from the first, have prompts of their own."""
    image_depth: int = Field(9, ge=0)
    teacher_templates: int = Field(60, ge=1, le=80)
    """How many of OpenAI's ImageNet templates the teacher averages."""
    text_weight: float = Field(25.0, ge=0)
    image_weight: float = Field(10.0, ge=0)
    logit_weight: float = Field(1.0, ge=0)
    average_center: float = Field(0.6, ge=0, le=1)
    """The mean of the Gaussian that weights the epochs' prompts, as a fraction of the epochs: 30 of 50."""
    average_width: float = Field(0.6, ge=1e-6)
    """Its standard deviation, likewise."""


def compute_logit_divergence(logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
    """KL(teacher ‖ student), averaged over the classes as well as the images."""
    return F.kl_div(logits.log_softmax(1), teacher_logits.log_softmax(1), reduction="none", log_target=True).mean()


def compute_self_regulated_losses(
    config: Config,
    model: clip.Clip,
    student: tuple[torch.Tensor, torch.Tensor],
    teacher: tuple[torch.Tensor, torch.Tensor],
    labels: torch.Tensor,
) -> training.Losses:
    """`student` and `teacher` are each (image features, class features), of unit length."""
    logits = model.logits(*student)
    supervised = F.cross_entropy(logits, labels)
    image, text = F.l1_loss(student[0], teacher[0]), F.l1_loss(student[1], teacher[1])
    logit = compute_logit_divergence(logits, model.logits(*teacher))
    loss = supervised + config.text_weight * text + config.image_weight * image + config.logit_weight * logit
    return {"loss": loss, "supervised": supervised, "text": text, "image": image, "logit": logit}


def compute_gaussian_weights(epochs: int, center: float, width: float) -> list[float]:
    """The weight of each epoch, counted from 1, in the final prompts."""
    progress = torch.arange(1, epochs + 1, dtype=torch.float64) / epochs
    return (-(((progress - center) / width) ** 2) / 2).softmax(0).tolist()


def initialize_prompts(config: Config, model: clip.Clip) -> nn.ParameterDict:
    image, text = model.image_tower, model.text_tower
    for setting, depth, blocks in ("image", config.image_depth, image.depth), ("text", config.text_depth, text.depth):
        if depth > blocks:
            raise harness.InputError(f"{setting}_depth is {depth}, but that tower of {model.name} has {blocks} blocks")
    words = text.word_embeddings(config.initial_words).cpu()
    prompts = {"text": torch.cat([words[None], INITIAL_STD * torch.randn(config.text_depth - 1, *words.shape)])}
    if config.image_depth:
        prompts["image"] = INITIAL_STD * torch.randn(config.image_depth, config.image_tokens, image.width)
    return nn.ParameterDict(prompts).to(model.device)


PAPER = harness.Preset(
    protocols={
        "owssl": {"epochs": 20, "average_center": 0.75, "average_width": 0.05},
        "ltssl": {"balance_labels": True},
    }
)


class PromptSRC(harness.Method):
    name = "promptsrc"
    Config = Config
    advantages = harness.Advantages(pretrained=True, class_names=True, novel_class_names=True, unlabeled=False)
    presets = {
        "paper": PAPER,
        "short": harness.Preset({"max_steps": 12_000}, base=PAPER),
        "quick": harness.Preset({"max_steps": 150, "smallest_crop": 0.7}, base=PAPER),
    }

    def fit(self, task: harness.Task) -> None:
        config = self.config
        task = training.balanced(task) if config.balance_labels else task
        model = clip.load(config.backbone, task.device)
        prompts = self.prompts = initialize_prompts(config, model)
        text, context = model.text_tower, prompts["text"].shape[1]
        known_names = task.class_names[: task.num_known]
        known_texts = text.pack(clip.name_texts(known_names), context)
        templates = clip.imagenet_templates()[: config.teacher_templates]
        teacher_classes = model.ensemble_features(known_names, templates, normalize_each=False)

        def compute_losses(pixels: torch.Tensor, labels: torch.Tensor) -> training.Losses:
            student = model.encode_images(pixels, prompts.get("image")), F.normalize(text(known_texts, prompts["text"]))
            return compute_self_regulated_losses(
                config, model, student, (model.encode_images(pixels), teacher_classes), labels
            )

        schedule = clip.Schedule.of(config, task, config.epochs)
        load_views = clip.Views(task, config, model.size).create_loader(schedule.batches)
        weights = compute_gaussian_weights(schedule.epochs, config.average_center, config.average_width)
        mean_prompts = {tower: torch.zeros_like(values) for tower, values in prompts.items()}
        train_step = training.Descent(compute_losses, config.optimizer(prompts.values()))
        for step in harness.steps(schedule.steps, keep=[train_step, mean_prompts]):
            labels = task.labels[schedule.batches[step]]
            step.log(train_step(load_views(step), labels, rate_factor=schedule.rate_factor(step.index)))
            if schedule.ends_epoch(step.index):
                for tower, values in prompts.items():
                    mean_prompts[tower].add_(values.detach(), alpha=weights[schedule.epoch(step.index)])

        prompts.requires_grad_(False).load_state_dict(mean_prompts)
        self.class_features = text(text.pack(clip.name_texts(task.class_names), context), prompts["text"])

    def predict(self, images: harness.Images) -> torch.Tensor:
        model = clip.load(self.config.backbone, images.device)
        return model.logits(model.image_features(images, self.prompts.get("image")), self.class_features)
