"""Interrupted downloads from the Hugging Face Hub, mocked by a loopback server."""

import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import datasets
import huggingface_hub
import open_clip
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import tiny_clip
from harness.kit.clip.tokenizing import load_tokenizer

EVALUATE = "evaluate --protocol ssl --seed 0 --device cpu"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        if self.server.fault == "no response":
            return
        is_missing = self.path.endswith(self.server.missing_suffixes)
        self.send_response(404 if is_missing else 503 if self.server.fault == "unavailable" else 200)
        if is_missing:
            self.send_header("X-Error-Code", self.server.missing_code)
        self.send_header("Content-Length", "0" if is_missing or self.server.fault == "unavailable" else "1000")
        self.send_header("ETag", '"etag"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    do_GET = do_HEAD  # The connection closes before the announced body.

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"Expected only loopback requests, got one for {host}")
        return getaddrinfo(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.paths, server.missing_suffixes, server.missing_code = "no body", [], (), "EntryNotFound"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
        # The libraries read their environment variables on import.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        for module in (file_download, _http):  # Retry without a delay.
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def assert_download_error(outcome, name, hint):
    assert (outcome.code, "Traceback" in outcome.err) == (1, False), outcome.err
    assert re.search(rf"Could not download {name} \(.+\)\. .*{hint}", outcome.err), outcome.err


@pytest.mark.parametrize("fault", ["no response", "no body", "unavailable"])
@pytest.mark.parametrize(
    ("command", "name", "hint"),
    [
        (
            f"{EVALUATE} --method linear_probe --set backbone=timm/test_vit",
            "the weights of timm/test_vit.r160_in1k",
            "--set backbone=",
        ),
        (f"{EVALUATE} --method zsclip --set backbone=RN50", "the weights of RN50-quickgelu", "--set backbone="),
        ("split --protocol ssl --data hf:me/pets", "hf:me/pets", "give their directory to --data"),
    ],
    ids=["timm", "clip", "dataset"],
)
def test_an_interrupted_download_is_reported_with_a_hint(run_cli, hub, fault, command, name, hint):
    hub.fault = fault
    outcome = run_cli(command)
    assert_download_error(outcome, name, hint)
    assert hub.paths, outcome.err


def test_an_interrupted_tokenizer_download_is_reported_with_a_hint(run_cli, hub, tmp_path, monkeypatch):
    # The request that `transformers`, which is not a dependency, makes for a tokenizer.
    monkeypatch.setattr(
        open_clip, "get_tokenizer", lambda model: huggingface_hub.hf_hub_download("me/clip", "tokenizer.json")
    )
    load_tokenizer.cache_clear()
    weights = tiny_clip.write_weights(tmp_path / "weights.safetensors")
    outcome = run_cli(EVALUATE, f"--method zsclip --set backbone=tiny-clip-gelu:{weights.name}")
    assert_download_error(outcome, "the tokenizer of tiny-clip-gelu", "run the command again")


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_clip_requests_pickled_weights_only_without_safetensors(run_cli, hub, has_safetensors):
    hub.missing_suffixes = () if has_safetensors else (".safetensors",)
    run_cli(EVALUATE, "--method zsclip --set backbone=RN50")
    assert hub.paths[-1].endswith(".safetensors" if has_safetensors else ".bin")


def test_a_missing_dataset_is_an_input_error(run_cli, hub):
    hub.missing_suffixes, hub.missing_code = ("README.md",), "RepoNotFound"
    outcome = run_cli("split --protocol ssl --data hf:me/pets")
    assert (outcome.code, "doesn't exist on the Hub" in outcome.err) == (2, True)
