"""A real Slurm cluster of one node: munged, slurmctld and slurmd on loopback, with their state in one directory."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from sweep_support import wait_until

CONFIGURATION = """
ClusterName=harness
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
GresTypes=gpu,lscratch
NodeName={host} NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket=8 Gres=gpu:2,lscratch:100
PartitionName=low Nodes={host} Default=YES PriorityTier=1
PartitionName=high Nodes={host} PriorityTier=2
PartitionName=closed Nodes={host} State=DOWN
"""
# Slurm schedules any device file as a GPU. Without `Cores`, it miscounts --gpus-per-socket.
GRES_CONFIGURATION = """
Name=gpu File=/dev/null Cores=0-7
Name=gpu File=/dev/zero Cores=0-7
Name=lscratch Count=100
"""
VARIABLE_PREFIXES = ("SLURM_", "SBATCH_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_")


def run_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def read_queue(fields="%i"):
    return run_command("squeue", "--noheader", "--array", f"--format={fields}").splitlines()


@contextmanager
def start_cluster():
    """Start the daemons and yield their ports. Within the context, `SLURM_CONF` selects this cluster."""
    host = socket.gethostname()
    # Slurm binds either to every address or to that of the host's name.
    if socket.gethostbyname(host) != "127.0.0.1":
        pytest.skip(f"needs the name {host} to resolve to 127.0.0.1, to keep Slurm on loopback")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        directory.chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = [server.getsockname()[1] for server in (first, second)]
        values = {"host": host.partition(".")[0], "ports": ports, "user": getpass.getuser(), "directory": directory}
        (directory / "slurm.conf").write_text(CONFIGURATION.format(**values))
        (directory / "gres.conf").write_text(GRES_CONFIGURATION)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(VARIABLE_PREFIXES)]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(name, *arguments):
            daemon = stack.enter_context(subprocess.Popen([f"/usr/sbin/{name}", *arguments], cwd=directory))
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists, 10)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: subprocess.run(["sinfo", "-h", "-t", "idle", "-o", "%N"], capture_output=True).stdout, 30)
        try:
            yield ports
        finally:
            cancel_all_jobs()


def cancel_all_jobs():
    if jobs := read_queue():
        run_command("scancel", *jobs)
    wait_until(lambda: not read_queue())
