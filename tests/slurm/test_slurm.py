"""examples/train.sbatch on a real three-node Slurm. `make test-slurm` gives it a network."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest
from support import ENDLESS, FTGPT, ROOT, field

import ft

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={dir}/munge.socket,cred_expire=10
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/slurmd-%n.pid
SlurmdTimeout=20
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1
NodeName=DEFAULT CPUs=1 RealMemory=100000
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port=17003
PartitionName=DEFAULT Nodes=ALL
PartitionName=low Default=YES PriorityTier=1
PartitionName=graceful PriorityTier=1 GraceTime=60
PartitionName=high PriorityTier=2
"""
# Stands in for `ftgpt` on the PATH, and gives each node its own name and its own RAM.
FTGPT_ON_A_NODE = """#!/bin/sh
exec {ftgpt} "$@" launch.node=$SLURMD_NODENAME checkpoint.memory_dir={dir}/ram/$SLURMD_NODENAME
"""
NODES = "n1", "n2", "n3"
SCRIPT = ROOT / "examples/train.sbatch"


def slurm(*command):
    """Run a command, and return what it printed."""
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def until(condition, what):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.2)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Starts Slurm's daemons. A job in partition `high` preempts any other."""
    assert all(map(shutil.which, ["slurmctld", "slurmd", "munged"])), "install slurm-wlm"
    assert [*psutil.net_if_stats()] == ["lo"], "Slurm listens everywhere; use `make test-slurm`"
    slurm("ip", "link", "set", "lo", "up")
    slurm("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no IPv4
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(CONFIG.format(host=host, dir=tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "ftgpt").write_text(FTGPT_ON_A_NODE.format(ftgpt=FTGPT, dir=tmp_path))
    (tmp_path / "ftgpt").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    slurm("mungekey", "--keyfile", tmp_path / "munge.key")
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={tmp_path}/munge.socket", *files]
    with contextlib.ExitStack() as stack:
        slurmds = [["slurmd", "-D", "-N", node] for node in NODES]
        for command in munged, ["slurmctld", "-D"], *slurmds:
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            until((tmp_path / "munge.socket").exists, "munge")
        until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle", "the nodes")
        yield
        slurm("scancel", "--user=root")
        until(lambda: not slurm("squeue", "-h"), "the jobs to end")
        print(*(file.read_text() for file in tmp_path.glob("slurm-*.out")))


def lose(node, folder):
    """Kill a node's slurmd and all that runs on it, as a power cut would."""
    slurmd = psutil.Process(int((folder / f"slurmd-{node}.pid").read_text()))
    doomed = [slurmd]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = {"SLURM_CONF": str(folder / "slurm.conf"), "SLURMD_NODENAME": node}
            if process.environ().items() >= ours.items():
                doomed += [process, process.parent()]  # a task's parent is its slurmstepd
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith("slurm") or "SLURMD_NODENAME" in process.environ():
                    process.send_signal(number)
    shutil.rmtree(folder / "ram" / node)


def test_a_job_outlives_a_node_and_is_still_requeued(
    cluster, small, tmp_path, ends_as_if_undisturbed
):
    def trains_on(*nodes):
        starts = run.events("start")
        if not starts or {worker["node"] for worker in starts[-1]["workers"]} != set(nodes):
            return False
        generation = starts[-1]["generation"]
        return any(
            (row["tier"], row["generation"]) == ("peer", generation)
            for row in run.events("checkpoint")
        )

    run = ft.RunDir(tmp_path / "run")
    overrides = [*small, *ENDLESS, f"run.dir={run.path}", "launch.nproc=1", "checkpoint.every=0"]
    overrides += ["launch.nnodes=2:3", "launch.last_call=60", "launch.addr=127.0.0.1"]
    job = slurm("sbatch", "--parsable", "--nodes=2-3", "--no-kill", SCRIPT, *overrides)
    until(lambda: trains_on(*NODES), "three nodes")
    lose("n3", tmp_path)
    until(lambda: slurm("sinfo", "-h", "-n", "n3", "-o", "%T").startswith("down"), "Slurm to see")
    steps = len(run.steps())
    until(lambda: trains_on("n1", "n2") and len(run.steps()) > steps + 20, "two nodes")
    assert len(run.events("launch")) == 1

    slurm("scancel", "--signal=USR1", job)  # as the time limit's warning does
    until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), "the requeue")
    slurm("scancel", job)
    assert field(run, "failure", "cause") == ["was lost with node n3"]
    ends_as_if_undisturbed(run)


def test_one_nodes_refusal_is_not_hidden_by_the_others(cluster, tmp_path):
    (tmp_path / "ftgpt").write_text("#!/bin/sh\n[ $SLURMD_NODENAME = n2 ] && exit 2\nexit 75\n")
    job = slurm("sbatch", "--parsable", "--nodes=3", SCRIPT)
    until(lambda: not slurm("squeue", "-h"), "the job to end")
    assert {"Restarts=0", "ExitCode=2:0"} <= set(slurm("scontrol", "show", "job", job).split())


@pytest.mark.parametrize("partition", ["low", "graceful"])
def test_preempted_then_out_of_time_then_cancelled(
    cluster, small, tmp_path, ends_as_if_undisturbed, partition
):
    def trains_again(launches):
        until(lambda: len(run.events("start")) == launches, f"launch {launches}")
        generation = run.events("start")[-1]["generation"]
        until(lambda: any(r["generation"] == generation for r in run.steps().values()), "a step")

    run = ft.RunDir(tmp_path / "run")
    overrides = [*small, *ENDLESS, f"run.dir={run.path}", "launch.nproc=2", "checkpoint.every=0"]
    job = slurm("sbatch", "--parsable", f"--partition={partition}", SCRIPT, *overrides)
    trains_again(1)
    slurm("sbatch", "--partition=high", "--nodes=3", "--wrap=true")
    trains_again(2)
    slurm("scontrol", "update", f"job={job}", "TimeLimit=2")  # so the warning is due
    until(lambda: len(run.events("stop")) == 2, "the warning")
    slurm("scontrol", "update", f"job={job}", "TimeLimit=60")
    trains_again(3)
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "-h"), "the cancelled job to stay away")

    assert "Restarts=2" in slurm("scontrol", "show", "job", job)
    stops = field(run, "stop")
    assert len(stops) == 3
    assert field(run, "restore") == stops[:2]
    ends_as_if_undisturbed(run)
