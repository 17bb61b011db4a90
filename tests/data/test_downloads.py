"""Downloads, from a local HTTP server."""

import hashlib
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from data_copies import isolate_data_directory, load_test_dataset, write_cifar  # noqa: F401
from harness import HarnessError
from harness.data.datasets.cifar import Cifar10
from harness.data.datasets.fine_grained import Flowers102
from harness.data.download import download
from support import write_image_directory

SPLIT = "split --protocol ssl --benchmark cifar10-40"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content, fault = self.server.content, self.server.fault
        self.server.request_count += 1
        if fault == "missing":
            self.send_error(404)
        elif fault != "disconnected":
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"truncated": content[:-100], "modified": content[::-1], None: content}[fault])

    def log_message(self, *_):
        pass


@pytest.fixture
def tree(tmp_path):
    for seed, part in enumerate(["train", "test"]):
        write_image_directory(tmp_path / "tree" / part, ["cat", "dog"], 5, [(32, 32)], seed)
    return tmp_path / "tree"


@pytest.fixture
def server(data_directory, tree, tmp_path, monkeypatch):
    """Serves a small CIFAR-10 instead of the official one."""
    archive = shutil.make_archive(tmp_path / "served", "gztar", write_cifar(tree, tmp_path / "official").parent)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.fault, server.request_count = Path(archive).read_bytes(), None, 0
        server.url = f"http://127.0.0.1:{server.server_port}/cifar-10-python.tar.gz"
        monkeypatch.setattr(Cifar10, "downloads", {server.url: hashlib.md5(server.content).hexdigest()})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.suffix != ".lock")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_server_with_an_untrusted_certificate_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.fault, server.request_count = b"data", None, 0
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(HarnessError, match="CERTIFICATE_VERIFY_FAILED"):
            download(f"https://127.0.0.1:{server.server_port}/a", tmp_path / "a", hashlib.md5(b"data").hexdigest())
    assert not (tmp_path / "a").exists()


def test_dataset_is_downloaded_only_on_first_use(server, data_directory):
    assert len(load_test_dataset("cifar10").catalog.ids) == len(load_test_dataset("cifar10").catalog.ids) == 20
    assert server.request_count == 1
    assert list_file_names(data_directory) == ["cifar-10-batches-py", "cifar-10-python.tar.gz"]


@pytest.mark.parametrize("fault", ["missing", "disconnected", "truncated", "modified"])
def test_failed_download_gives_manual_instructions_and_leaves_no_file(run_cli, server, data_directory, fault):
    server.fault = fault
    outcome = run_cli(SPLIT)
    _, error = outcome.err.splitlines()
    assert outcome.code == 1
    assert error.startswith(f"Error: Could not download {server.url}")
    assert error.endswith(f"save it as {data_directory / 'cifar-10-python.tar.gz'}")
    assert list_file_names(data_directory) == []
    (data_directory / "cifar-10-python.tar.gz").write_bytes(server.content)
    assert (len(load_test_dataset("cifar10").catalog.ids), server.request_count) == (20, 1)


def test_manual_instructions_list_every_url(server, monkeypatch):
    server.fault = "missing"
    urls = [server.url.replace("cifar-10-python.tar.gz", name) for name in ("a.tgz", "b.mat", "c.mat")]
    monkeypatch.setattr(Flowers102, "downloads", dict.fromkeys(urls, "0" * 32))
    with pytest.raises(HarnessError, match=r"flowers-102.a\.tgz, and likewise .*b\.mat, and likewise .*c\.mat"):
        load_test_dataset("flowers102")


@pytest.mark.parametrize("damage", ["truncated", "modified", "html"])
def test_corrupt_archive_is_reported_and_not_unpacked(run_cli, server, data_directory, damage):
    content = server.content
    damaged = {
        "truncated": content[:-500],
        "modified": content[:9000] + bytes(8) + content[9008:],
        "html": b"<html>",
    }
    (data_directory / "cifar-10-python.tar.gz").write_bytes(damaged[damage])
    outcome = run_cli(SPLIT)
    assert (outcome.code, "cifar-10-python.tar.gz is damaged" in outcome.err) == (2, True)
    assert list_file_names(data_directory) == ["cifar-10-python.tar.gz"]


def test_zip_archive_is_unpacked(data_directory, tree, tmp_path, monkeypatch):
    monkeypatch.setattr(Cifar10, "downloads", {"https://example.invalid/cifar.zip": "0"})
    shutil.make_archive(data_directory / "cifar", "zip", write_cifar(tree, tmp_path / "official").parent)
    assert len(load_test_dataset("cifar10").catalog.ids) == 20


def test_data_download_checks_pinned_fingerprints(run_cli, server):
    outcome = run_cli("data download cifar10")
    assert (server.request_count, outcome.code) == (1, 2)
    assert "not the published one" in outcome.err


def test_data_verify_downloads_nothing(run_cli, server):
    outcome = run_cli("data verify cifar10 digits")
    assert (outcome.code, server.request_count) == (2, 0)
    assert "harness data download cifar10" in outcome.err
    assert outcome.out.startswith("digits: 10 classes; 1,297 training, 500 test")
    assert outcome.out.endswith("all 12 pinned fingerprints match.\n")


def test_data_verify_checks_every_local_dataset(run_cli, server, data_directory, tree):
    shutil.copytree(tree, data_directory / "cifar10")
    outcome = run_cli("data verify")
    assert (outcome.code, server.request_count) == (2, 0)
    assert outcome.err.endswith("Error: Not verified: cifar10.\n")
    assert outcome.out.startswith("digits:")


def test_misspelt_name_stops_every_download(run_cli, server):
    outcome = run_cli("data download cifar10 cifra100")
    assert (outcome.code, server.request_count) == (2, 0)
    assert "Did you mean: cifar100" in outcome.err
