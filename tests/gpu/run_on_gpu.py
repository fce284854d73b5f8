"""`make test-gpu`: run test_one_card.py on one GPU, and keep every log in one folder.

Arguments that are not listed here go to pytest. With TEST_DEVICE=cpu, the tests run at a tiny size
on the CPU, as they do in `make test`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().with_name("test_one_card.py")
# Jobs that are still running by then are killed, and their tests fail. That leaves a minute of
# the eight for comparing the other jobs' checkpoints.
JOBS_LIMIT_S = 420


def main():
    deadline = time.time() + JOBS_LIMIT_S
    parser = argparse.ArgumentParser("make test-gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--logs", type=Path, help="a new folder; by default, one in runs/")
    parser.add_argument("--tiny", action="store_true", help="tiny models, and no time limit")
    given, for_pytest = parser.parse_known_args()
    on_cpu = os.environ.get("TEST_DEVICE") == "cpu"
    if not on_cpu and not torch.cuda.is_available():
        print(
            f"skipped: torch {torch.__version__} of {sys.executable} sees no GPU, so NOTHING was "
            "tested. GPU_PYTHON names another Python, and TEST_DEVICE=cpu runs tiny CPU forms."
        )
        return 0
    logs = (given.logs or Path(time.strftime("runs/test-gpu-%Y%m%d-%H%M%S"))).resolve()
    if logs.exists() and any(logs.iterdir()):
        parser.error(f"{logs} is not empty")
    logs.mkdir(parents=True, exist_ok=True)

    env = os.environ | {
        "GPU_TESTS_LOGS": str(logs),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
    }
    env |= {"GPU_TESTS_TINY": "1"} if given.tiny else {"GPU_TESTS_DEADLINE": str(deadline)}
    if on_cpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    # tests/conftest.py needs hypothesis, and pytest's `timeout` setting needs a plugin.
    command = [sys.executable, "-m", "pytest", "--noconftest", "-v", "--tb=short", "--durations=0"]
    command += ["-W", "ignore:Unknown config option", str(TESTS), *for_pytest]
    where = "the CPU, and NOT on a GPU" if on_cpu else torch.cuda.get_device_name()
    print(f"Testing on {where}, with torch {torch.__version__}. The logs go to {logs}", flush=True)
    status = run_and_log(command, env, logs / "pytest.log")
    print(f"{'FAILED' if status else 'PASSED'} on {where}. The logs are in {logs}")
    return status


def run_and_log(command, env, log):
    """Run a command, and copy its output both to our own and to the file `log`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with log.open("w", buffering=1) as file, subprocess.Popen(command, env=env, **pipes) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            file.write(line)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
