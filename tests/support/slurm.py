"""The script and the sweep of docs/guides/slurm.md on a real SLURM. tests/sweep/test_slurm.py calls `main`.

The cluster has one node, with its config, key and state in a temporary folder.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
MailProg=/bin/true
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=128
PartitionName=main Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Stands in for the recipe, so that the script runs word for word.
EXPERIMENT = """\
# @package _global_
defaults: [{override /model: net}, {override /data: blobs}, {override /logger: none}]
model: {dropout: 0.2}
data: {root: null, noise: 0.1}
loader: {batch_size: 12}
trainer: {epochs: 40, threads: 1, device: cpu}
launcher: {nproc: 2}
callbacks: {slow: {_target_: tests.support.slurm.SlowAtFirst}}
"""
RECIPE = ["experiment=finetune", "data.root=photos"]


class SlowAtFirst:
    """Makes a job outlast its limit, until it has been requeued."""

    def after_step(self, run):
        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            (run.directory / "training").touch()
            time.sleep(1)


def batch_script():
    return re.search(r"```bash[^\n]*\n(.*?)```", (ROOT / "docs/guides/slurm.md").read_text(), re.DOTALL)[1]


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)


@contextmanager
def started(log, *command):
    with open(log, "w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def cluster(folder):
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # With 127.0.0.1 alone, AI_ADDRCONFIG resolves nothing.
    socket.sethostname("localhost")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    call("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        daemons.enter_context(started(folder / "munged.log", "munged", "-F", f"--socket={folder}/munge.socket", *files))
        until((folder / "munge.socket").exists, 20)
        for name in ("slurmctld", "slurmd"):
            daemons.enter_context(started(folder / f"{name}.log", name, "-D"))
        until(lambda: call("sinfo", "-h", "-p", "main", "-o", "%T") == "idle", 40)
        try:
            yield
        finally:
            call("scancel", "--me")
            until(lambda: not call("squeue", "-h"), 60)


def submit(name, *options):
    """The docs' script, with a home of its own. The options that this node cannot meet are overruled."""
    fitted = ["--nodes=1", "--gpus-per-node=0", f"--export=ALL,HOME={Path(name).absolute()}", f"--output={name}.log"]
    return call("sbatch", "--parsable", *fitted, *options, "job.sh"), Path(name, "runs/finetune")


def sweep(name, *overrides):
    launcher = ["hydra/launcher=submitit_slurm", f"hydra.launcher.name={name}", f"hydra.sweep.dir={name}"]
    return started(f"{name}.log", "python", "-m", "runner", "--multirun", *RECIPE, *launcher, *overrides)


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", call("scontrol", "show", "job", job))[1]


def job_named(name):
    return call("squeue", "-h", "--states=all", f"--name={name}", "-o", "%i")


def assert_requeued_and_whole(job, run, cause):
    from tests.support.runs import assert_same_run

    until(lambda: field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
    assert (field(job, "JobState"), field(job, "Restarts")) == ("COMPLETED", "1"), call("scontrol", "show", "job", job)
    log = (run / "train.log").read_text()
    steps = re.search(rf"Interrupted by {cause} after (\d+) steps", log)[1]
    assert f"Resuming after {steps} steps" in log
    assert_same_run(run, "whole")
    print(f"{run}: saved at {cause} after {steps} steps, was requeued, and has an unbroken run's weights", flush=True)


def time_limit():
    job, run = submit("timed", "--time=4:00")
    with sweep("timed_sweep", "hydra.launcher.timeout_min=4", "hydra.launcher.max_num_timeout=1") as command:
        assert command.wait(400) == 0
    assert_requeued_and_whole(job, run, "SIGUSR1")
    assert_requeued_and_whole(job_named("timed_sweep"), Path("timed_sweep/0"), "SIGUSR2")


def preemption(partition="main"):
    job, run = submit(partition, f"--partition={partition}")
    name = f"{partition}_sweep"
    with sweep(name, f"hydra.launcher.partition={partition}") as command:
        until(lambda: (run / "training").exists() and Path(name, "0/training").exists())
        call("sbatch", "--partition=urgent", "--cpus-per-task=128", "--wrap=true")
        assert command.wait(300) == 0
    assert_requeued_and_whole(job, run, "SIGTERM")
    assert_requeued_and_whole(job_named(name), Path(name, "0"), "SIGTERM")


def preemption_with_grace():
    preemption("grace")


def cancelling():
    from tests.support.runs import record

    job, run = submit("cancelled")
    with sweep("cancelled_sweep"):
        until(lambda: (run / "training").exists() and Path("cancelled_sweep/0/training").exists())
        jobs = {job: run, job_named("cancelled_sweep"): Path("cancelled_sweep/0")}
        call("scancel", *jobs)
        until(lambda: not call("squeue", "-h"))
    assert not list(Path("cancelled_sweep/.submitit").rglob("*_result.pkl"))
    for job, run in jobs.items():
        assert (field(job, "JobState"), field(job, "Restarts")) == ("CANCELLED", "0")
        assert record(run)["status"] == "interrupted" and list(run.glob("checkpoints/*.pt"))
        print(f"{run}: saved at scancel, and stayed cancelled", flush=True)


def main():
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)  # munged insists that its socket can be reached.
    print(f"{call('slurmd', '-V')} in {folder}, which is kept if a check fails", flush=True)
    project = folder / "project"
    shutil.copytree(ROOT / "tests/support/conf", project / "conf")
    os.chdir(project)
    Path("conf/experiment").mkdir(exist_ok=True)
    Path("conf/experiment/finetune.yaml").write_text(EXPERIMENT)
    Path("conf/runner.yaml").write_text("{}")
    Path("job.sh").write_text(batch_script())
    os.environ.update(PYTHONPATH=str(ROOT), PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with cluster(folder):
        call("python", "-m", "runner", *RECIPE, "hydra.run.dir=whole")
        for check in (time_limit, preemption, preemption_with_grace, cancelling):
            check()
    shutil.rmtree(folder)
