"""A lab's own `harness.PublishedDataset`, from a local HTTP server."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.runner.splits import LoadedBenchmark
from support import generate_noise, write_image_directory


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Returns a function that creates the data set of some files in `served/`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("served").mkdir()
    for seed, part in enumerate(["train", "test"]):
        write_image_directory(Path("source/cells-v1", part), ["cat", "dog"], 3, seed=seed)

    def create_dataset(*paths, **attributes):
        downloads = {
            f"http://127.0.0.1:{server.server_port}/{Path(path).name}?download=1": hashlib.sha256(
                Path(path).read_bytes()
            ).hexdigest()
            for path in paths
        }
        return type("Cells", (harness.PublishedDataset,), {"name": "cells", "downloads": downloads} | attributes)()

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield create_dataset
        server.shutdown()


def compute_fingerprint(data):
    return LoadedBenchmark.resolve("ssl", data=data, shots=1).create_split(0).summary.fingerprint


@pytest.mark.parametrize(
    ("archive_format", "root"),
    [("zip", "source"), ("gztar", "source/cells-v1"), ("tar", "source"), ("xztar", "source")],
)
def test_archive_of_class_directories_is_downloaded_once(publish, archive_format, root):
    dataset = publish(shutil.make_archive("served/cells", archive_format, root))
    assert not dataset.is_available()
    assert compute_fingerprint(dataset) == compute_fingerprint("source/cells-v1")
    shutil.rmtree("served")
    assert dataset.is_available()
    assert compute_fingerprint(type(dataset)()) == compute_fingerprint("source/cells-v1")
    assert not dataset.mirror


def test_read_files_gets_an_npz_file_whole(publish):
    def read_files(self, root):
        with np.load(root / "cells.npz") as arrays:
            pairs = zip(arrays["images"], arrays["labels"].tolist(), strict=True)
        return harness.Listing(["0", "1"], [harness.Sample(image, label) for image, label in pairs])

    images, labels = generate_noise(8, 8).permute(0, 2, 3, 1).numpy(), np.arange(8) % 2
    np.savez("served/cells.npz", images=images, labels=labels)
    dataset = publish("served/cells.npz", read_files=read_files)
    assert compute_fingerprint(dataset) == compute_fingerprint((images, labels))


def test_modified_download_is_refused_and_not_retained(publish):
    dataset = publish(archive := shutil.make_archive("served/cells", "zip", "source"))
    Path(archive).write_bytes(b"other")
    with pytest.raises(harness.HarnessError, match="SHA256 mismatch"):
        compute_fingerprint(dataset)
    assert not dataset.is_available()


def test_new_release_is_never_read_from_the_earlier_one(publish):
    compute_fingerprint(publish(shutil.make_archive("served/cells", "zip", "source")))
    Path("source/cells-v1/train/cat/0.png").unlink()
    dataset = publish(shutil.make_archive("served/cells", "zip", "source"))
    with pytest.raises(harness.InputError, match=r"cells.zip has the SHA256 .* Delete it"):
        compute_fingerprint(dataset)
    Path("data/cells/cells.zip").unlink()
    assert compute_fingerprint(dataset) == compute_fingerprint("source/cells-v1")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"expected_counts": {"train": 7}}, "has 6 train images, and cells has 7"),
        ({"downloads": {}}, "Set Cells.downloads"),
    ],
)
def test_invalid_declaration_is_refused(publish, attributes, message):
    with pytest.raises(harness.InputError, match=message):
        compute_fingerprint(publish(shutil.make_archive("served/cells", "zip", "source"), **attributes))


def test_invalid_checksum_is_refused(publish):
    dataset = publish(shutil.make_archive("served/cells", "zip", "source"))
    dataset.downloads = dict.fromkeys(dataset.downloads, "unknown")
    with pytest.raises(harness.InputError, match="64 hexadecimal digits"):
        compute_fingerprint(dataset)
