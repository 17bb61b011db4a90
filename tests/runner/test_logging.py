"""A Python caller controls the harness's messages through the `harness` logger."""

import logging
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest

import harness
from support import NearestMean


class Warns(NearestMean):
    def fit(self, task):
        super().fit(task)
        harness.warn("test warning")


class Raises(NearestMean):
    name = "raises"

    def fit(self, task):
        raise ValueError("test error")


@pytest.fixture
def logger():
    logger = logging.getLogger("harness")
    level, handlers = logger.level, logger.handlers
    yield logger
    logger.setLevel(level)
    logger.handlers = handlers


def evaluate(results):
    with pytest.raises(harness.RunsFailed):
        harness.evaluate("ssl", [Warns, Raises], seed=0, results=results)


def test_log_level_silences_all_output(logger, tmp_path, capfd):
    evaluate(tmp_path / "default")
    assert "Error: raises seed 0 failed" in capfd.readouterr().err
    logger.setLevel(logging.CRITICAL)
    evaluate(tmp_path / "silent")
    assert capfd.readouterr() == ("", "")


def test_handler_receives_every_message_at_its_level(logger, tmp_path, capfd):
    logger.handlers = [handler := BufferingHandler(100)]
    evaluate(tmp_path)
    assert capfd.readouterr() == ("", "")
    expected_levels = {"accuracy": "INFO", "test warning": "WARNING", "Traceback": "ERROR", "seed 0 failed": "ERROR"}
    for text, level in expected_levels.items():
        assert [record.levelname for record in handler.buffer if text in record.getMessage()] == [level]


def test_configuration_before_the_first_message_is_kept():
    script = """
import logging, sys, harness
logger = logging.getLogger("harness")
logger.handlers, logger.level = [logging.StreamHandler(sys.stdout)], logging.WARNING
harness.warn("routed")
logger.info("silenced")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("routed\n", "")
