import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torchvision.models import resnet18

import harness
from harness.training_loop import serialization
from support import NearestMean, generate_noise

CPU = torch.device("cpu")


def test_builtin_values_and_tied_weights_round_trip(tmp_path):
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(False)
    layers[1].weight = layers[0].weight
    values = {"a": [1, 2.5, None, float("inf")], 3: (True, "é", {4}), "dict": {}, "type": torch.bfloat16}
    image = generate_noise(1, 4).contiguous(memory_format=torch.channels_last)
    serialization.write_state(
        tmp_path / "file", [values, layers, np.arange(3), image, torch.zeros(0), torch.tensor(2.0).bfloat16()], CPU
    )
    loaded, network, array, pixels, empty, scalar = serialization.read_state(tmp_path / "file", CPU)
    assert (loaded, array.tolist(), empty.shape, scalar.item()) == (values, [0, 1, 2], (0,), 2)
    assert torch.equal(pixels, image)
    assert pixels.is_contiguous(memory_format=torch.channels_last)
    assert network[1].weight is network[0].weight
    assert not network[0].weight.requires_grad
    assert torch.equal(network(torch.ones(2)), layers(torch.ones(2)))


def test_serialization_error_names_the_attribute(tmp_path):
    with pytest.raises(harness.HarnessError, match=r"self.parts\[1\] is a function"):
        serialization.write_state(tmp_path / "file", {"parts": [1, lambda: 2]}, CPU)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module_name", "name"), [("os", "system"), ("subprocess", "Popen"), ("this", "s"), ("torch.nn.x", "Y")]
)
def test_loading_instantiates_only_torch_modules(module_name, name, tmp_path, capsys):
    tree = json.dumps({"header": None, "value": {"module": [0, module_name, name, {}]}})
    metadata = {"harness_format": "1", "tree": tree, "crc32": serialization._compute_checksum(tree, {})}
    safetensors.torch.save_file({}, tmp_path / "file", metadata)
    with pytest.raises(harness.InputError):
        serialization.read_state(tmp_path / "file", CPU)
    assert capsys.readouterr().out == "", "importing `this` prints"


def test_saved_model_cannot_name_a_file_to_execute(tmp_path):
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    header = {"method": f"{tmp_path}/payload.py:Payload", "method_version": "1", "settings": {}, "classes": []}
    header |= {"kit_revision": 1, "versions": {}}
    serialization.write_state(tmp_path / "model", {}, CPU, header)
    torch.save({"a": 1}, tmp_path / "pickled")
    for file in ("model", "pickled"):
        with pytest.raises(harness.InputError):
            harness.load(tmp_path / file)
    assert not (tmp_path / "executed").exists()


def test_library_networks_are_saved_without_their_optimizer(tmp_path):
    method = NearestMean()
    method.resnet, method.encoder = resnet18().eval(), nn.TransformerEncoderLayer(4, 2, 8).eval()
    method.optimizer = torch.optim.SGD(method.resnet.parameters())
    harness.Model(method, [], CPU).save(tmp_path / "model")
    loaded = harness.load(tmp_path / "model", method=NearestMean, device="cpu").method
    for name, inputs in {"resnet": torch.rand(1, 3, 32, 32), "encoder": torch.rand(3, 4)}.items():
        assert torch.equal(getattr(loaded, name)(inputs), getattr(method, name)(inputs))
    method.encoder.register_forward_hook(print)
    with pytest.raises(harness.HarnessError, match="encoder has forward hooks"):
        harness.Model(method, [], CPU).save(tmp_path / "model")
