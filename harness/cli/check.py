import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

from typer import Option

from harness.cli import options
from harness.utils.errors import HarnessError
from harness.utils.logging import logger
lazy from harness.api.ordering import find_default_protocol
lazy from harness.runner import contract_checks
lazy from harness.runner.configured_method import configure_methods, parse_overrides
lazy from harness.runner.splits import LoadedBenchmark


def check_method(
    method: Annotated[str, Option(metavar="NAME", help="An installed method, or file.py:Class.")],
    preset: Annotated[str, Option(help="Only the first few steps of each stage run, whatever the preset.")] = "quick",
    overrides: options.Overrides = None,
    small: Annotated[
        bool, Option("--small", help="Use 40 images instead of 1,660, which is faster with a pre-trained backbone.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Test a method against the contract, on the digits images and a few steps of each stage."""
    with redirect_stdout(sys.stderr):
        [configured_method] = configure_methods(
            [method],
            preset,
            parse_overrides(overrides or [], "--set"),
            LoadedBenchmark.resolve(find_default_protocol()).benchmark,
        )
        size = contract_checks.SMALL_TASK if small else contract_checks.FULL_TASK
        logger.info(f"Task: {size.describe()}; {contract_checks.STEP_LIMIT} steps of each stage.")
        results = list(contract_checks.run_checks(configured_method, size))
    if as_json:
        options.print_json([asdict(result) for result in results])
    else:
        for result in results:
            print(
                "ok    " if result.passed else "FAILED", result.name + (f": {result.detail}" if result.detail else "")
            )
    if not all(result.passed for result in results):
        raise HarnessError(f"{configured_method.name} violates the contract.")
