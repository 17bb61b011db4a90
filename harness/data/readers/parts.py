"""Recognize the names of parts (train, val, test, unlabeled) in directory names, file names and cells."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache

ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["unlabeled", "unlabelled"], "unlabeled"),
}
# These may be class names, so they are parts only beside a training part.
ROLE_ALIASES = {"dev": "val", "eval": "test", "evaluation": "test", "holdout": "test"}
# Matches words that say nothing about a class, as in `training_set`, `test-images` or `val2017`.
GENERIC_WORD = r"(?:(?:data|set|split|part|image|img|photo|pic|picture|file|folder|dir|sample|jpe?g|png)s?|\d)"
_PART_NAME = re.compile(rf"{GENERIC_WORD}*({'|'.join(ROLES)}){GENERIC_WORD}*")


@lru_cache(maxsize=1024)
def parse_role(name: str) -> str | None:
    """The role of `test`, `Test Set` or `test_images`; `None` for a name such as `test tube`."""
    match = _PART_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower()))
    return ROLES[match[1]] if match else None


def split_words(name: str) -> list[str]:
    """Lowercase words, split at punctuation, digits and camelCase boundaries."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_role(name: str) -> str | None:
    """The one role that any word of `name` has, as in `test_labels` or `PublicTest`."""
    roles = {parse_role(word) for word in split_words(name)} - {None}
    return roles.pop() if len(roles) == 1 else None


def parse_sibling_roles(names: Iterable[str]) -> dict[str, str]:
    """Roles by directory name. Other words are allowed where two parts share them, as `seg_train` and `seg_test` do."""
    roles: dict[str, str] = {}
    by_affix: dict[tuple[str, ...], dict[str, str]] = {}
    aliases: dict[str, str] = {}
    for name in names:
        if role := parse_role(name):
            roles[name] = role
        elif role := ROLE_ALIASES.get("".join(split_words(name))):
            aliases[name] = role
        elif role := find_role(name):
            affix = tuple(word for word in split_words(name) if not parse_role(word))
            by_affix.setdefault(affix, {})[name] = role
    if "train" in roles.values():
        roles |= {name: role for name, role in aliases.items() if role not in roles.values()}
    for group in by_affix.values():
        if "train" in group.values() and len(set(group.values())) > 1:
            roles |= group
    # `test1/` beside `test2/` are two classes, not one part.
    role_counts = Counter(roles.values())
    return {name: role for name, role in roles.items() if role_counts[role] == 1 or name.lower() in ROLES}


def parse_subdirectory_roles(names: Collection[str]) -> dict[str, str]:
    """Roles of the directories in one class. None is a class, so beside a training part, `val_small` is a part."""
    roles = parse_sibling_roles(names)
    get_role = find_role if "train" in roles.values() else parse_role
    return {name: role for name in names if (role := roles.get(name) or get_role(name))}
