"""A run's result and location do not depend on the runs before it."""

import os
import sys
import types

import numpy as np
import pytest
import torch

import harness
from harness.api import registry
from harness.runner.process_state import read_process_state
from support import NearestMean, write_image_directory


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    data = write_image_directory(tmp_path / "data", ["a", "b"], 6)
    (tmp_path / "elsewhere").mkdir()
    yield lambda methods, seed=0, **options: harness.evaluate(
        "ssl", methods, data=data, shots=2, seed=seed, device="cpu", **options
    )
    for name in ("stateful", "state_helper", "late_helper", "shared_setup"):
        sys.modules.pop(name, None)


class Trained(NearestMean):
    name = "trained"

    def fit(self, task):
        super().fit(task)
        layer = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for step in harness.steps(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=step.index > 0 or torch.is_autocast_enabled("cpu")):
                loss = layer(torch.rand(8, 4)).square().mean()
            loss.backward()
            optimizer.step()
            step.log(loss=loss)
        harness.note(variable=os.environ.get("LEAKED_VARIABLE", ""), underflow=np.exp(-1e4))


SIDE_EFFECTS = [
    "torch.autocast('cpu').__enter__()",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
    "torch.set_grad_enabled(False)",
    "self.mode = torch.inference_mode(); self.mode.__enter__()",
    "torch.set_num_threads(torch.get_num_threads() + 1)",
    "torch.use_deterministic_algorithms(True)",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'; torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.allow_tf32 = False; torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 0 * output)",
    "np.seterr(all='raise')",
    "os.environ['LEAKED_VARIABLE'] = '1'; del os.environ['PATH']",
    "os.chdir('elsewhere')",
]


@pytest.mark.parametrize("statement", SIDE_EFFECTS)
def test_process_settings_do_not_reach_the_next_run(statement, evaluate, tmp_path):
    class WithSideEffect(NearestMean):
        name = "with_side_effect"

        def fit(self, task):
            exec(statement, {"torch": torch, "np": np, "os": os, "self": self})
            assert read_process_state() != initial_state
            raise harness.HarnessError("failed after the side effect")

    [expected] = evaluate(Trained, results="alone")
    initial_state = read_process_state()
    with pytest.raises(harness.RunsFailed, match="with_side_effect") as failure:
        evaluate([WithSideEffect, Trained])
    assert isinstance(failure.value.__cause__, harness.HarnessError)
    [actual] = harness.read_records(tmp_path / "results")
    assert (actual.curves, actual.notes, actual.device) == (expected.curves, expected.notes, expected.device)
    assert read_process_state() == initial_state


def test_settings_changed_on_import_apply_only_to_that_method(evaluate, tmp_path):
    (tmp_path / "double.py").write_text("""
import os, torch, harness
from support import NearestMean
torch.set_default_dtype(torch.float64)
os.chdir("elsewhere")

class Double(NearestMean):
    name = "double"
    def fit(self, task):
        super().fit(task)
        for step in harness.steps(2):
            harness.note(dtype=str(torch.get_default_dtype()), directory=os.path.basename(os.getcwd()))
""")
    [expected] = evaluate(Trained, results="alone")
    actual, double = evaluate([Trained, "double.py:Double"])
    assert actual.curves == expected.curves
    assert double.notes == {"dtype": "torch.float64", "directory": "elsewhere"}
    assert len(harness.read_records(tmp_path / "results")) == 2
    assert not list((tmp_path / "elsewhere").iterdir())


def test_import_effects_of_a_shared_module_apply_to_every_method_that_imports_it(evaluate, tmp_path):
    torch.save(torch.ones(1), "weights.pt")
    (tmp_path / "shared_setup.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\nWEIGHTS = torch.load('weights.pt')"
    )
    headers = {
        "reverting": "import shared_setup\ntorch.set_default_dtype(torch.float32)",
        "importing": "import shared_setup",
        "unrelated": "",
    }
    for name, header in headers.items():
        (tmp_path / f"{name}.py").write_text(f"""
import torch, harness, support
{header}
class Method(support.NearestMean):
    name = "{name}"
    advantages = harness.Advantages(pretrained=True)
    def fit(self, task):
        super().fit(task)
        harness.note(dtype=str(torch.get_default_dtype()))
""")
    records = evaluate([f"{name}.py" for name in headers])
    assert [(record.notes["dtype"], list(record.weights)) for record in records] == [
        ("torch.float32", ["weights.pt"]),
        ("torch.float64", ["weights.pt"]),
        ("torch.float32", []),
    ]


STATEFUL = """
import collections, functools, numpy as np, torch, harness
import state_helper
from support import NearestMean

COUNTS = {"nested": collections.Counter(fits=1)}
NETWORK = torch.nn.Linear(1, 1).requires_grad_(False)
NETWORK.bias.zero_()
ARRAY = np.zeros(1)
GENERATOR = np.random.default_rng(0)
fit_count = 0

@functools.cache
def get_memory():
    return []

def append_item(items=[]):
    items.append(1)
    return len(items)

class Stateful(NearestMean):
    name = "stateful"
    labels = []

    def __init__(self, config):
        super().__init__(config)
        self.labels.append(0)

    def fit(self, task):
        global fit_count
        import late_helper
        super().fit(task)
        fit_count += 1
        COUNTS["nested"]["fits"] += 1
        NETWORK.bias += 1
        ARRAY[0] += 1
        type(self).instance_count = getattr(self, "instance_count", 0) + 1
        for items in (get_memory(), state_helper.ITEMS, late_helper.ITEMS):
            items.append(1)
        self.network = NETWORK
        harness.note(
            counts=[
                len(self.labels), fit_count, COUNTS["nested"]["fits"] - 1, int(NETWORK.bias), int(ARRAY[0]),
                self.instance_count, len(get_memory()), append_item(), len(state_helper.ITEMS), len(late_helper.ITEMS),
            ],
            sample=GENERATOR.random(),
        )
"""


@pytest.mark.parametrize("origin", ["file", "class", "notebook", "plugin"])
def test_source_state_is_reset_between_seeds(origin, evaluate, tmp_path, monkeypatch):
    for name, source in {"stateful": STATEFUL, "state_helper": "ITEMS = []", "late_helper": "ITEMS = []"}.items():
        (tmp_path / f"{name}.py").write_text(source)
    if origin == "notebook":
        module = sys.modules["stateful"] = types.ModuleType("stateful")
        exec(STATEFUL, vars(module))
        method = module.Stateful
    elif origin == "plugin":
        find, method = registry.find_entry, "stateful"
        entry = types.SimpleNamespace(load=lambda: __import__(method).Stateful, package="plugin", version="1")
        monkeypatch.setattr(
            registry, "find_entry", lambda kind, *args: entry if kind == "methods" else find(kind, *args)
        )
    else:
        method = "stateful.py:Stateful" if origin == "file" else __import__("stateful").Stateful

    records = evaluate(method, seed=[0, 1], save_models=True)
    assert [record.notes for record in records] == 2 * [
        {"counts": 10 * [1], "sample": np.random.default_rng(0).random()}
    ]
    path = (tmp_path / "results" / records[0].file_name).with_suffix(".safetensors")
    assert harness.load(path, method=method, device="cpu").method.network.bias.item() == 1
