"""The module names under which saved models and checkpoints refer to method files."""

import sys

# For each loaded method file: its unique module name, and the name that saved models use for it.
SAVED_MODULE_NAMES: dict[str, str] = {}


def get_saved_module_name(module_name: str) -> str:
    """The name under which saved models and checkpoints refer to a module: `harness_file_<stem>` for a method file."""
    return SAVED_MODULE_NAMES.get(module_name, module_name)


def register_saved_module_name(module_name: str) -> None:
    """Resolve a method file's saved name to this module, and not to another file with the same stem."""
    if saved_name := SAVED_MODULE_NAMES.get(module_name):
        sys.modules[saved_name] = sys.modules[module_name]
