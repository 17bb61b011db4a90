"""FreeMatch's step, against FixMatch's baseline with FreeMatch's objective."""

from torch import nn

import harness
from benchmarks.step_job import StepJob
from benchmarks.steps import FixMatchBaseline
from harness_methods.freematch import FreeMatchLoss


class FreeMatchBaseline(FixMatchBaseline):
    def build_loss(self, task: harness.Task) -> nn.Module:
        return FreeMatchLoss(self.config, task.num_outputs).to(task.device)


class FreeMatch(StepJob):
    method, baseline = "freematch", FreeMatchBaseline
