import re
import shlex
import subprocess

import pytest
from support import ROOT, write_text

pytestmark = pytest.mark.job


def test_the_readmes_commands_at_a_small_size(small, ftgpt, tmp_path, monkeypatch):
    kept = [o for o in small if not o.startswith(("data=", "data.path", "model.n_"))]
    smaller = [*kept, "model.n_layer=1", "launch.nproc=2", "train.steps=20", "train.global_batch=4"]
    for name in "MAKEFLAGS", "ARGS":  # those of `make test` must not reach the README's commands
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_notes").mkdir()
    write_text(tmp_path / "my_notes/a.txt")
    # A model of our own stands in for the published one, so that no network is needed.
    readme = (ROOT / "README.md").read_text().replace("openai-community/gpt2", "my_model")
    lines = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)).replace("\\\n", "")
    for line in lines.splitlines():
        match words := shlex.split(line, comments=True):
            case ["make", *arguments]:  # what it would run
                dry = ["make", "--dry-run", "--old-file=.venv/.installed", "--silent", *arguments]
                words = shlex.split(subprocess.check_output(dry, cwd=ROOT, text=True))
                if "train.py" in words:
                    ftgpt("train", *words[words.index("train.py") + 1 :], *smaller)
            case ["ftgpt", "train", *arguments]:
                ftgpt("train", *arguments, *smaller)
            case ["ftgpt", "resume", *arguments]:
                ftgpt("resume", *arguments, "train.steps=21")
            case ["ftgpt", *arguments]:
                ftgpt(*arguments)
            case _:
                assert words == [".", ".venv/bin/activate"]
    assert len([*tmp_path.glob("runs/**/step-00000020/manifest.json")]) == 8
    assert (tmp_path / "runs/mine/report.html").exists()

    printed = []
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {"print": printed.append})
    assert printed[0].startswith("The ")
