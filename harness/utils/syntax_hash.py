"""Hashes of source files that ignore comments, docstrings and formatting."""

import ast
from functools import lru_cache
from pathlib import Path

from harness.utils.files import hash_file, hash_json


def hash_source_file(path: Path, *, include_main_block: bool = True) -> str:
    """The hash of a Python file's syntax tree, or of the bytes of any other file."""
    return (path.suffix == ".py" and _hash_syntax(path.read_bytes(), include_main_block)) or hash_file(path)


@lru_cache(1024)
def _hash_syntax(source: bytes, include_main_block: bool) -> str | None:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return None
    tree.body = [node for node in tree.body if include_main_block or not _is_main_block(node)]
    return hash_json(_serialize_node(tree))


def _serialize_node(node: object) -> object:
    """Unlike `ast.dump`, this omits every empty field, and so ignores those that a later Python adds."""
    if isinstance(node, list):
        return [_serialize_node(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _serialize_node(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: value for name, value in fields.items() if value}]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"
