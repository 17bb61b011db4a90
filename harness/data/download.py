"""Download and unpack a data set's archive. Neither leaves a partial result under the final name."""

import gzip
import hashlib
import re
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from harness.utils.errors import InputError, report_download_failure
from harness.utils.files import acquire_lock, report_write_errors, write_atomically
from harness.utils.logging import logger, show_progress

DATA_VARIABLE = "HARNESS_DATA"
# The content is ambiguous: an .npz file is a zip archive, and a file that starts with zeros is an empty tar.
_ARCHIVE_SUFFIXES = ("", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")


def get_file_name(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(url).path)).name or "download"


def download(url: str, path: Path, checksum: str) -> Path:
    """Download `url` to `path` and verify its SHA-256 or MD5 `checksum`, unless `path` exists."""
    algorithm = _get_algorithm(checksum)
    if path.exists():
        return path
    with acquire_lock(path.with_name(f".{path.name}.lock"), DATA_VARIABLE, activity=f"downloading {path.name}"):
        if path.exists():
            return path
        logger.info(f"Downloading {url}")
        hint = f"Download it manually and save it as {path}"
        with report_download_failure(url, hint), write_atomically(path, DATA_VARIABLE) as temporary_path:
            _download_to_file(url, temporary_path, path.name)
            if (actual_checksum := _hash_file(temporary_path, algorithm)) != checksum.lower():
                raise OSError(f"{algorithm} mismatch: the file is truncated or modified, and has {actual_checksum}")
    return path


def unpack(archive: Path) -> None:
    """Unpack a zip or tar archive into its parent directory. Existing entries are not replaced."""
    with (
        acquire_lock(archive.with_name(f".{archive.name}.lock"), DATA_VARIABLE, activity=f"unpacking {archive.name}"),
        stage_directory(archive) as staging_directory,
    ):
        _extract_archive(archive, staging_directory)


def extract_verified_files(checksums: Mapping[Path, str], directory: Path) -> None:
    """Create `directory` with the content of each archive in `checksums`, and a copy of each other file."""
    with acquire_lock(
        directory.with_name(f".{directory.name}.lock"), DATA_VARIABLE, activity=f"unpacking {directory.name}"
    ):
        if directory.exists():
            return
        with stage_directory(directory) as staging_directory:
            (target := staging_directory / directory.name).mkdir()
            for path, checksum in checksums.items():
                # The file may have been saved manually, or be left from an earlier release.
                if (actual_checksum := _hash_file(path, algorithm := _get_algorithm(checksum))) != checksum.lower():
                    raise InputError(
                        f"{path} has the {algorithm} {actual_checksum}, not {checksum}. Delete it to download it again."
                    )
                if path.suffix.lower() in _ARCHIVE_SUFFIXES and (tarfile.is_tarfile(path) or zipfile.is_zipfile(path)):
                    _extract_archive(path, target)
                else:
                    shutil.copyfile(path, target / path.name)


@contextmanager
def stage_directory(sibling: Path) -> Iterator[Path]:
    """Yield a hidden directory whose entries move next to `sibling` on success. The caller must hold a lock."""
    staging_directory = sibling.with_name(f".{sibling.name}.unpacking")
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a killed process.
    try:
        with report_write_errors(staging_directory, DATA_VARIABLE):
            staging_directory.mkdir()
            yield staging_directory
            for entry in staging_directory.iterdir():
                if not (target := sibling.with_name(entry.name)).exists():
                    entry.rename(target)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _extract_archive(archive: Path, directory: Path) -> None:
    logger.info(f"Unpacking {archive}")
    try:
        if tarfile.is_tarfile(archive) or archive.suffix.lower() not in ("", ".zip"):
            with tarfile.open(archive) as tar_file:
                tar_file.extractall(directory, filter="data")
                tar_file.fileobj.read()  # type: ignore[call-arg]  # The compressed stream's checksum comes last.
        else:
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(directory)
    except (zipfile.BadZipFile, gzip.BadGzipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise InputError(f"{archive} is damaged ({error}). Delete it to download it again.") from None


def _get_algorithm(checksum: str) -> str:
    if not re.fullmatch("([0-9a-fA-F]{32}){1,2}", checksum):
        raise InputError(f"The checksum {checksum!r} is not a SHA-256; expected 64 hexadecimal digits.")
    return "MD5" if len(checksum) == 32 else "SHA256"


def _hash_file(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm.lower(), usedforsecurity=False)).hexdigest()


def _download_to_file(url: str, path: Path, title: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=30) as response,
        path.open("wb") as file,
        show_progress(title, int(response.headers.get("Content-Length", 0))) as advance,
    ):
        while block := response.read(1 << 20):
            file.write(block)
            advance(len(block))
