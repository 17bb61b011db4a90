"""Consistent records with chosen accuracies, without running a method."""

from functools import cache

from harness.results.bundled_records import read_bundled_records
from harness.results.record import Confusion

CLASS_COUNT, IMAGES_PER_CLASS = 10, 100


@cache
def get_template_record():
    return next(
        record
        for record in read_bundled_records()
        if (record.protocol, record.benchmark, record.method) == ("ssl", "digits", "supervised")
    )


def build_record(method, seed, accuracy, *, shots=4, validation=False, classes="0123456789", **fields):
    """Every class has the integer recall `accuracy`. `changed` also updates `settings`."""
    template, class_count = get_template_record(), len(classes)
    counts = {"labeled": shots, "unlabeled": 10, "test": IMAGES_PER_CLASS}
    split = {
        "fingerprint": f"{shots}-{seed}-{validation}",
        "data_fingerprint": "synthetic",
        "classes": list(classes),
        "num_known": class_count,
        "counts": {role: count * class_count for role, count in counts.items()},
        "per_class": {role: [count] * class_count for role, count in counts.items()},
    }
    cells = [(label, label, accuracy) for label in range(class_count)]
    cells += [(label, (label + 1) % class_count, IMAGES_PER_CLASS - accuracy) for label in range(class_count)]
    values = {
        "method": method,
        "seed": seed,
        "pinned": False,
        "split": template.split.model_copy(update=split),
        "definition": template.definition.model_copy(update={"settings": {"shots": shots}, "validation": validation}),
        "settings": {"threshold": 0.95, "steps": 100} | fields.get("changed", {}),
        "metrics": {"accuracy": float(accuracy)},
        "confusions": {"test": Confusion(shape=(class_count, class_count), cells=[cell for cell in cells if cell[2]])},
    }
    return template.model_copy(update=values | fields)


def build_row(method, accuracies, *, first_seed=0, **fields):
    return [build_record(method, seed, accuracy, **fields) for seed, accuracy in enumerate(accuracies, first_seed)]


def write_records(directory, *rows):
    for row in rows:
        for record in row:
            record.write(directory)
    return directory
