"""Methods given as `--method file.py:Class`: their classes in worker processes, checkpoints and saved models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

import harness
from support import SimulatedInterrupt, interrupt_training, write_image_directory

EVALUATE = "evaluate --protocol ssl --seed 0 --device cpu --json"
METHOD = """
import multiprocessing, torch, harness

print("printed on import")

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {value}

class Head(torch.nn.Module):
    def forward(self, count, output_count):
        return torch.eye(output_count)[{value}].repeat(count, 1)

class First(harness.Method):
    name = "first_{value}"

    class Config(harness.Config):
        start_method: str = ""

    def fit(self, task):
        self.head, self.output_count = Head(), task.num_outputs
        if start_method := self.config.start_method:
            multiprocessing.set_forkserver_preload(["torch"])  # Otherwise each worker imports it.
            loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=start_method)
            harness.note(rows=[int(row) for row in loader])
        for step in harness.steps(4):
            pass
        harness.note(output=int(self.head(1, self.output_count).argmax()))

    def predict(self, images):
        return self.head(len(images), self.output_count)

class Second(First):
    name = "second_{value}"
"""


@pytest.fixture(autouse=True)
def method_files(tmp_path):
    """Two files with the same stem, neither in the working directory."""
    for value, directory in enumerate(["a", "b"], 1):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "method.py").write_text(METHOD.format(value=value))


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_loader_workers_import_the_dataset_class_from_the_method_file(tmp_path, start_method):
    methods = "--method a/method.py:First --method b/method.py:First --method a/method.py:Second"
    arguments = f"{EVALUATE} {methods} --set start_method={start_method}".split()
    process = subprocess.run(
        [sys.executable, "-m", "harness", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    rows = {record["method"]: record["notes"]["rows"] for record in json.loads(process.stdout)}
    assert rows == {"first_1": [1], "first_2": [2], "second_1": [1]}


def test_saved_models_name_layers_by_the_file_stem(run_cli, tmp_path):
    assert run_cli(EVALUATE, "--method a/method.py:First --save-models").code == 0
    [model_path] = Path("results").glob("*.safetensors")
    with safe_open(model_path, "pt") as file:
        assert '"harness_file_method"' in file.metadata()["tree"]

    write_image_directory(tmp_path / "images", ["digit"], 1, [(8, 8)], 0)
    Path("a").rename("moved")
    outcome = run_cli("predict", model_path, "images --always-classify --device cpu --method moved/method.py:First")
    assert outcome.code == 0, outcome.err
    assert outcome.out.splitlines()[1].split(",")[1] == "1"


def test_resumed_method_loads_layers_from_its_file(run_cli):
    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", "a/method.py:First", seed=0, device="cpu", checkpoint_seconds=0)
    outcome = run_cli(EVALUATE, "--method a/method.py:First --method b/method.py:First")
    assert "resuming at step" in outcome.err
    assert [record["notes"]["output"] for record in outcome.json] == [1, 2]
