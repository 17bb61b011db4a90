"""The options of `sweep` and `tune` that say where runs execute."""

from typing import Annotated

from typer import Option

from harness.sweep import sbatch

Devices = Annotated[
    list[str] | None, Option(help="cpu, cuda or cuda:N; one worker per occurrence. Default: every GPU, else the CPU.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Stop a run that takes longer, and continue with the others.")
]
Slurm = Annotated[bool, Option("--slurm", help="Submit the runs as a Slurm job array.")]
Partition = Annotated[str | None, Option(metavar="NAME", help="With --slurm: the partition.")]
Minutes = Annotated[
    int | None,
    Option(
        "--time",
        min=2,
        metavar="MINUTES",
        help=f"With --slurm: a job's limit, at which it requeues and resumes. Default: {sbatch.DEFAULT_MINUTES}.",
    ),
]
Parallel = Annotated[
    int | None, Option(min=1, metavar="N", help=f"With --slurm: jobs at once. Default: {sbatch.DEFAULT_PARALLEL}.")
]
Sbatch = Annotated[
    list[str] | None,
    Option("--sbatch", metavar="KEY=VALUE", help="With --slurm: another option of sbatch, such as mem=32G."),
]
