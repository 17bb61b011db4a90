"""A method on frozen features, as a user would write one."""

import torch
import torch.nn.functional as F

import harness
from harness.kit import clip


class Probe(harness.Method):
    """Class means of the labeled features, refined by ten iterations of soft k-means over the pool."""

    name = "probe"
    Config = clip.ClipConfig
    advantages = harness.Advantages(pretrained=True)

    def fit(self, task: harness.Task) -> None:
        model = clip.load(self.config.backbone, task.device)
        labeled, pool = model.image_features(task.labeled), model.image_features(task.unlabeled)
        self.means = sums = F.one_hot(task.labels, task.num_outputs).float().T @ labeled
        for _ in range(10):
            self.means = sums + model.logits(pool, self.means).softmax(1).T @ pool

    def predict(self, images: harness.Images) -> torch.Tensor:
        model = clip.load(self.config.backbone, images.device)
        return model.logits(model.image_features(images), self.means)
