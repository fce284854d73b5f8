"""`make bench-gpu` in its tiny CPU form, and both GPU targets on a stock image. None is timed."""

import subprocess
import threading

import pytest
from stock_image import make_python
from support import ROOT

from bench import gpu
from bench.workspace import environment_with

WITH_WARM_JOBS = "import bench.gpu, warm_server; warm_server.install(); exit(bench.gpu.main())"


@pytest.mark.job
def test_make_test_gpu_starts_with_only_the_packed_packages(tmp_path):
    python = make_python(tmp_path / "python")
    assert subprocess.run([python, "-c", "import datasets"], capture_output=True).returncode
    command = ["make", "test-gpu", f"GPU_PYTHON={python}", "TEST_DEVICE=cpu"]
    command.append(f"ARGS=--logs={tmp_path / 'logs'} --collect-only")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "test_three_ranks_give_the_bytes_of_one" in result.stdout


@pytest.mark.job
def test_every_part_runs_with_only_the_packed_packages(tmp_path):
    python = make_python(tmp_path / "python")
    env = environment_with(ROOT / "tests")
    env["TORCH_COMPILE_DISABLE"] = "1"  # five compiles would take minutes
    logs = tmp_path / "logs"
    command = [python, "-c", WITH_WARM_JOBS, "train.device=cpu", f"--logs={logs}"]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, [file.read_text() for file in logs.glob("*-error.log")]

    report = (logs / "report.md").read_text()
    assert report.startswith("NOT A GPU")
    for rival in gpu.NANOGPT, "no snapshots", "`sum_group=1`", gpu.PLAIN:
        assert f"tokens/s | {rival} |" in report
    assert "| gpt2 | flex | strict |" in report
    assert "from a SIGKILL to the next step" in report
    assert len(list(logs.glob("compile/*/*/metrics.jsonl"))) == 4  # each of those jobs took a step


@pytest.mark.timeout(0)  # pytest-timeout would use SIGALRM too
def test_it_goes_on_after_a_part_that_fails_or_hangs(tmp_path):
    def fails():
        yield "a row before the failure"
        raise RuntimeError("out of memory")

    def hangs():
        threading.Event().wait()
        yield "never"

    def works():
        yield "the last row"

    parts = {"fails": fails, "hangs": hangs, "works": works}
    limits_s = {"fails": 600, "hangs": 1, "works": 600}
    assert gpu.run_parts(parts, limits_s, float("inf"), tmp_path) == ["fails", "hangs"]
    report = (tmp_path / "report.md").read_text()
    assert report == "a row before the failure\nthe last row\n\nFAILED: fails, hangs\n"
    assert "out of memory" in (tmp_path / "fails-error.log").read_text()
    assert "the time was up" in (tmp_path / "hangs-error.log").read_text()
