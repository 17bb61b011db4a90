"""The four protocols and their benchmarks, registered like any plugin's."""

from pathlib import Path

import harness

_PROTOCOLS = {
    "ssl": ("Standard", "Standard: the pool holds the labeled classes"),
    "ossl": ("OpenSet", "Open set: the pool holds other classes too, which are not scored"),
    "owssl": ("OpenWorld", "Open world: the pool holds novel classes, which must be found"),
    "ltssl": ("LongTailed", "Long-tailed: a few classes hold most of the labels"),
}


@harness.hookimpl
def harness_protocols() -> list[harness.Lazy]:
    return [
        harness.Lazy(name, f"{__name__}.{name}:{class_name}", summary, sort_order=10 * number)
        for number, (name, (class_name, summary)) in enumerate(_PROTOCOLS.items(), 1)
    ]


@harness.hookimpl
def harness_benchmarks() -> list[harness.Benchmark]:
    directory = Path(__file__).parent / "benchmarks"
    return [benchmark for name in _PROTOCOLS for benchmark in harness.read_benchmarks(directory / f"{name}.toml")]
