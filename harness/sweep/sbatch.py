"""The `sbatch` options of a sweep's jobs, and the environment variables that conflict with them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.utils.errors import InputError

DEFAULT_MINUTES = 240
DEFAULT_PARALLEL = 256
WARNING_SECONDS = 60
CLUSTER_VARIABLES = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")
"""In sbatch's order of precedence."""

type Options = dict[str, str | bool]

_RESERVED_OPTIONS = {
    # Set by the sweep, or incompatible with one process per run.
    *("array", "chdir", "error", "job-name", "nodes", "ntasks", "open-mode", "output", "signal", "time", "wrap"),
    # With these, sbatch does not print the line that submitit reads the job id from, or does not return.
    *("help", "parsable", "quiet", "test-only", "usage", "version", "wait"),
}
_GPU_COUNT_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_RESOURCE_LIST_OPTIONS = {"gres", "tres-per-task"}
_MUTUALLY_EXCLUSIVE_OPTIONS = (
    {"core-spec", "thread-spec"},
    {"cpus-per-gpu", "cpus-per-task"},
    {"exclusive", "oversubscribe"},
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"no-requeue", "requeue"},
)
_VALUE_OPTIONS = {"clusters", "export", "partition", "sockets-per-node", *_GPU_COUNT_OPTIONS, *_RESOURCE_LIST_OPTIONS}
_KNOWN_OPTIONS = _RESERVED_OPTIONS.union(_VALUE_OPTIONS, *_MUTUALLY_EXCLUSIVE_OPTIONS)
# Every other input variable is SBATCH_ and the name of its option.
_IRREGULAR_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_DEBUG": "verbose",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WAIT4SWITCH": "switches",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
}


@dataclass(frozen=True)
class SlurmRequest:
    device: str
    minutes: int
    parallel: int
    options: Options
    """Long options of `sbatch`; `True` for one without a value."""

    @classmethod
    def parse(
        cls,
        devices: Sequence[str],
        partition: str | None,
        minutes: int | None,
        parallel: int | None,
        pairs: Sequence[str],
    ) -> SlurmRequest:
        if list(devices) not in ([], ["cuda"], ["cpu"]):
            raise InputError("With --slurm, give --device once, as cuda or cpu. Slurm chooses each job's GPU.")
        device = devices[0] if devices else "cuda"
        options: Options = {}
        for key, value in map(_parse_option, [*pairs, *([f"partition={partition}"] if partition else [])]):
            if options.setdefault(key, value) != value:
                raise InputError(f"--sbatch {key} takes one value, but got {options[key]} and {value}.")
        # As an option, the cluster is known to later `squeue` calls.
        for name in CLUSTER_VARIABLES:
            if os.environ.get(name):
                options.setdefault("clusters", os.environ[name])
        if "clusters" in options and not re.fullmatch(r"[\w.,-]+", str(options["clusters"])):
            raise InputError(f"Invalid clusters={options['clusters']!r}: expected cluster names separated by commas.")
        return cls(device, minutes or DEFAULT_MINUTES, parallel or DEFAULT_PARALLEL, _add_defaults(options, device))

    @property
    def clusters(self) -> str:
        """The value of `--clusters`, or an empty string for the local cluster."""
        return str(self.options.get("clusters", ""))

    def find_conflicting_variables(self) -> dict[str, str]:
        """The environment variables that would override or contradict this request, each with its option.

        sbatch gives its input variables precedence over the options in a batch script.
        """
        controlled_options = _RESERVED_OPTIONS.union(
            self.options, *(group for group in _MUTUALLY_EXCLUSIVE_OPTIONS if not group.isdisjoint(self.options))
        )
        conflicts = {}
        for name, value in sorted(os.environ.items()):
            if name.startswith("SBATCH_") or name in _IRREGULAR_VARIABLES:
                option = _IRREGULAR_VARIABLES.get(name, name.removeprefix("SBATCH_").lower().replace("_", "-"))
                if option in controlled_options or _requests_gpu(option, value) or _requests_cpus(option, value):
                    conflicts[name] = option
        return conflicts


def parse_target(
    devices: Sequence[str],
    slurm: bool,
    partition: str | None,
    minutes: int | None,
    parallel: int | None,
    pairs: Sequence[str],
) -> Sequence[str] | SlurmRequest:
    """Where runs execute: the names of local devices, or a Slurm request."""
    if slurm:
        return SlurmRequest.parse(devices, partition, minutes, parallel, pairs)
    if partition or minutes or parallel or pairs:
        raise InputError("--partition, --time, --parallel and --sbatch go with --slurm.")
    return devices


def _parse_option(pair: str) -> tuple[str, str | bool]:
    key, equals, value = pair.removeprefix("--").partition("=")
    # A line break would end the #SBATCH comment, and the rest would run as a command.
    if not (re.fullmatch(r"[a-z][a-z-]+", key) and value.isprintable()):
        raise InputError(f"An option for sbatch is KEY or KEY=VALUE on one line, such as mem=32G, not {pair!r}.")
    # sbatch accepts any unambiguous prefix of an option, such as `cluster`.
    if len(matches := [option for option in _KNOWN_OPTIONS if option.startswith(key)]) == 1:
        [key] = matches
    if key == "time":
        raise InputError("Give the time limit as --time MINUTES.")
    if key in _RESERVED_OPTIONS:
        raise InputError(f"--sbatch {key} cannot be changed: the sweep depends on it.")
    if key in _VALUE_OPTIONS and not equals:
        raise InputError(f"--sbatch {key} needs a value: {key}=VALUE.")
    return key, value if equals else True


def _add_defaults(options: Options, device: str) -> Options:
    defaults: Options = {
        # `B:` sends the time limit's signal to the batch script, which is the run's process.
        "signal": f"B:USR2@{WARNING_SECONDS}",
        # --gpus-per-task requires an explicit task count.
        "ntasks": "1",
        # A run needs variables such as HARNESS_DATA.
        "export": "ALL",
    }
    if "no-requeue" not in options:
        defaults["requeue"] = True
    if not any(_requests_cpus(key, str(value)) for key, value in options.items()):
        defaults["cpus-per-task"] = "4"
    if "gpus-per-socket" in options:
        defaults["sockets-per-node"] = "1"
    merged = defaults | options
    if device == "cuda" and not any(_requests_gpu(key, str(value)) for key, value in options.items()):
        if "gres" not in options:
            merged["gres"] = "gpu:1"
        elif str(options["gres"]).lower() not in ("", "none"):
            merged["gres"] = f"{options['gres']},gpu:1"
    return merged


def _requests_gpu(option: str, value: str) -> bool:
    # `mps` and `shard` are fractions of a GPU, and Slurm rejects them together with `gpu`.
    return option in _GPU_COUNT_OPTIONS or not _list_resources(option, value).isdisjoint({"gpu", "mps", "shard"})


def _requests_cpus(option: str, value: str) -> bool:
    return option in ("cpus-per-gpu", "cpus-per-task") or "cpu" in _list_resources(option, value)


def _list_resources(option: str, value: str) -> set[str]:
    """The resource names in a value such as `gpu:a100:1,lscratch:10` or `cpu=4,gres/gpu=1`."""
    if option not in _RESOURCE_LIST_OPTIONS:
        return set()
    return set(re.findall(r"(?:^|,)(?:gres[:/])?([^:=,]+)", value))
