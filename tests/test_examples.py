"""The examples for schedulers. These tests use stand-ins for Slurm; tests/slurm has a real one."""

import os
import subprocess

import kubernetes_validate
import pytest
import yaml
from support import ROOT

import ft
from ftgpt import command_line

# Like srun, this runs one task for each node, and returns the highest status.
SRUN = """
while [ "${1#--}" != "$1" ]; do shift; done
highest=0
node=0
for status in $STATUSES; do
    node=$((node + 1))
    [ $status = lost ] && continue
    SLURM_PROCID=$node STATUS=$status "$@"
    [ $status -gt $highest ] && highest=$status
done
exit $highest
"""
COMMANDS = {
    "srun": SRUN,
    "squeue": "echo RUNNING",
    "scontrol": "echo $1",
    "ftgpt": '[ "$2" = --cfg ] && echo "my run" || exit $STATUS',
}


@pytest.fixture
def launch(tmp_path):
    """Runs the script with these statuses of its nodes. Returns its own, and if it requeued."""
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def launch(statuses):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        command = ["bash", ROOT / "examples/train.sbatch"]
        done = subprocess.run(
            command, cwd=tmp_path, env=env | {"STATUSES": statuses}, capture_output=True, text=True
        )
        return done.returncode, "requeue" in done.stdout

    return launch


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ("75 2 75", 2),
        ("127", 2),
        ("75 1", 1),
        ("0 75 137 lost", 0),
        ("75 137 lost", 75),
        ("lost", 75),
    ],
)
def test_the_job_has_the_status_that_matters_most(launch, tmp_path, statuses, expected):
    assert launch(statuses) == (expected, expected == 75)
    assert (tmp_path / ".ftgpt-job-7").exists() == (expected == 75)


def test_a_job_is_requeued_only_while_it_saves_new_steps(launch, tmp_path):
    run = ft.RunDir(tmp_path / "my run")
    run.path.mkdir()
    assert [launch("75"), launch("75")] == [(75, True)] * 2
    for step in 1, 2, 3, 4, 4, 4:
        run.log_event("checkpoint", step=step, tier="disk")
        assert launch("75") == (75, True)
    run.log_event("checkpoint", step=5, tier="memory")
    assert launch("75") == (1, False)


KUBERNETES_JOB = yaml.safe_load((ROOT / "examples/kubernetes.yaml").read_text())


def test_the_kubernetes_jobs_command_is_valid_and_fits_its_pods():
    job = KUBERNETES_JOB["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    command = " ".join(container["args"])
    for variable in container["env"]:
        command = command.replace(f"$({variable['name']})", "10.0.0.1")
    launch = command_line.parse(command.replace("=cuda", "=cpu").split()).launch
    assert launch.addr == "10.0.0.1"
    assert launch.node_range()[1] == job["parallelism"] == job["completions"] > 1
    assert launch.grace < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_kubernetes_job_fits_the_schema_of_the_api(version):
    kubernetes_validate.validate(KUBERNETES_JOB, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(KUBERNETES_JOB | {"spec": {"typo": {}}}, version, strict=True)


def test_the_kubernetes_job_gives_up_after_three_launches_with_no_new_step(tmp_path):
    job = KUBERNETES_JOB["spec"]
    command = job["template"]["spec"]["containers"][0]["command"][2:]  # without tini
    (tmp_path / "ftgpt").write_text("#!/bin/sh\nexit 75\n")
    (tmp_path / "ftgpt").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "RUN_DIR": str(tmp_path), "JOB_UID": "1"}

    def launch():
        return subprocess.run(command, cwd=tmp_path, env=env).returncode

    assert [launch(), launch(), launch()] == [75] * 3
    ft.RunDir(tmp_path).log_event("checkpoint", step=4, tier="disk")
    assert [launch(), launch(), launch(), launch()] == [75, 75, 75, 3]
    assert {"action": "FailIndex", "codes": [3]} in [
        {"action": rule["action"], "codes": rule.get("onExitCodes", {}).get("values")}
        for rule in job["podFailurePolicy"]["rules"]
    ]
