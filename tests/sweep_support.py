"""A suite with a small test method, which can be made to block, raise or be killed."""

import time

METHOD = """
import hashlib
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import torch

import harness


class Config(harness.Config):
    steps: int = 20
    learning_rate: float = 0.1
    limit: int | None = 5
    text: str = ""
    action: str = "train"


class Linear(harness.Method):
    name = "linear"
    Config = Config
    presets = {"paper": {"steps": 1000}}

    def fit(self, task):
        config = self.config
        harness.note(text=config.text, pid=os.getpid(), started=time.time())
        Path(f"started-{config.action}-{task.seed}").write_text(str(os.getpid()))
        if config.action == "raise":
            raise ValueError("simulated failure")
        if config.action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if config.action == "hang":
            # Like a DataLoader worker, the child inherits the process group. It holds a pipe open until it ends.
            with open("pipe", "wb", buffering=0) as pipe:
                subprocess.Popen(["sleep", "3600"], stdout=pipe)
                pipe.write(b"!")
                sum(range(10**15))  # It never releases the GIL.
        if config.action == "fetch":
            urllib.request.urlopen(config.text)
        while config.action == "block" and not Path("started-train-0").exists():
            time.sleep(0.05)
        pixels = task.labeled.pixels(8).flatten(1) / 255
        self.layer = torch.nn.Linear(pixels.shape[1], task.num_outputs)
        optimizer = torch.optim.SGD(self.layer.parameters(), config.learning_rate, momentum=0.9)
        for step in harness.steps(config.steps, keep=[optimizer]):
            if config.action == "sleep" and Path("sleep-enabled").exists():
                time.sleep(0.2)
            optimizer.zero_grad()
            noisy = torch.nn.functional.dropout(pixels)
            torch.nn.functional.cross_entropy(self.layer(noisy), task.labels).backward()
            optimizer.step()
        harness.note(ended=time.time())

    def predict(self, images):
        scores = self.layer(images.pixels(8).flatten(1) / 255).detach()
        harness.note(scores=hashlib.sha256(scores.numpy().tobytes()).hexdigest())
        return scores
"""


def write_suite(directory, *lines, methods='"linear.py"', seeds="0"):
    directory.mkdir(exist_ok=True)
    (directory / "linear.py").write_text(METHOD)
    header = ['protocols = "ssl"', 'benchmarks = "digits"', f"methods = {methods}", f"seeds = {seeds}"]
    (directory / "suite.toml").write_text("\n".join([*header, *lines]), "utf-8")
    return directory / "suite.toml"


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.1)
    return value
