"""How many prompt templates a run averaged for each class name."""

from harness.results.record import Record
from harness.utils.files import DISTRIBUTION_NAME

IMAGENET_TEMPLATE_COUNT = 80


def count_templates(record: Record) -> int:
    """Derived from the settings, which records of every version hold. Without class names it is 0."""
    settings = record.settings
    if not (record.advantages.class_names or record.advantages.novel_class_names):
        return 0
    if isinstance(templates := settings.get("more_templates"), list):
        return 1 + len(templates)
    if record.package != DISTRIBUTION_NAME:
        return 1
    if isinstance(count := settings.get("teacher_templates"), int):
        return count
    # Without a file of descriptions, OpenAI's ImageNet templates describe each class.
    return IMAGENET_TEMPLATE_COUNT if settings.get("descriptions", "") is None else 1


def describe_templates(*records: Record) -> list[str]:
    """A mark such as `8 templates`, or none if no record has more than one."""
    low, *_, high = sorted(2 * [count_templates(record) for record in records])
    return [f"{f'{low} to ' * (low < high)}{high} templates"] if high > 1 else []
