"""The method of ensemble.safetensors, which holds a scikit-learn pipeline, an EMA model and normalized weights."""

import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import harness


class Ensemble(harness.Method):
    name = "ensemble"

    def fit(self, task):
        features = task.labeled.pixels(8).flatten(1) / 255
        self.pipeline = make_pipeline(PCA(12), LogisticRegression()).fit(features.numpy(), task.labels.numpy())
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(features.shape[1], task.num_outputs))
        self.ema = torch.optim.swa_utils.AveragedModel(layer)

    @torch.no_grad()
    def predict(self, images):
        features = images.pixels(8).flatten(1) / 255
        return torch.tensor(self.pipeline.decision_function(features.numpy())) + self.ema(features)
