"""The declared order of registered protocols and methods, which is read without importing them."""

from harness.api import registry
from harness.api.declarations import DEFAULT_SORT_ORDER, NOVEL_CLASSES
from harness.utils.errors import InputError


def get_sort_orders(kind: registry.Kind) -> dict[str, int]:
    """The `sort_order` of every registered name, in ascending order and then by name."""
    pairs = (
        (getattr(entry.item, "sort_order", DEFAULT_SORT_ORDER), entry.name) for entry in registry.list_entries(kind)
    )
    return {name: sort_order for sort_order, name in sorted(pairs)}


def find_default_protocol(*, has_novel_classes: bool = False) -> str:
    """The first protocol with novel classes, or the first without. Later protocols are not imported."""
    for name in get_sort_orders("protocols"):
        if (NOVEL_CLASSES in registry.find_entry("protocols", name).load().compare_tags) == has_novel_classes:
            return name
    raise InputError(f"No protocol {'with' if has_novel_classes else 'without'} novel classes is installed.")
