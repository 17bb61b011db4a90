"""`--log tensorboard`."""

from collections.abc import Mapping
from importlib.util import find_spec

lazy from torch.utils.tensorboard import SummaryWriter

import harness


class TensorBoardTracker(harness.Tracker):
    name = "tensorboard"

    def __init__(self, run: harness.TrackedRun) -> None:
        super().__init__(run)
        self.writer = SummaryWriter(str(run.directory))

    @classmethod
    def check_available(cls) -> None:
        if not find_spec("tensorboard"):
            raise harness.InputError(
                "--log tensorboard needs the extra `tensorboard`. Install it with: pip install tensorboard"
            )

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{stage}/{name}", value, step)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        self.log("metrics", 0, metrics)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
