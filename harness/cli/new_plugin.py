import keyword
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Annotated

from typer import Argument

from harness.utils.errors import InputError
lazy from harness.api import registry

SKELETON_DIRECTORY = Path(__file__).parents[1] / "skeleton"


def create_plugin(
    name: Annotated[str, Argument(help="The method's name, such as my_method. Also names the directory.")],
) -> None:
    """Write a small package with a working method and its test."""
    module, directory = name.replace("-", "_"), Path(name)
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name) or keyword.iskeyword(name):
        raise InputError(f"{name!r} cannot name a Python package. Use lower-case letters, digits and underscores.")
    if directory.exists():
        raise InputError(f"{directory} exists already.")
    if name in {entry.name for entry in registry.list_entries("methods")}:
        raise InputError(f"A method named {name!r} is installed already.")
    if module in sys.stdlib_module_names or find_spec(module):
        raise InputError(f"A Python module named {module!r} is installed already.")
    values = {"name": name, "module": module, "cls": module.title().replace("_", "")}
    for template in SKELETON_DIRECTORY.rglob("*.in"):
        path = directory / template.parent.relative_to(SKELETON_DIRECTORY) / template.stem.replace("method", module)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(template.read_text("utf-8")).substitute(values), "utf-8")
    print(f"Wrote {directory}/. Next:\n")
    print(f"  pip install -e ./{name}")
    print(f"  harness check --method {name}")
    print(f"  harness evaluate --protocol owssl --method {name}")
