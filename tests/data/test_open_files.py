"""Many token files, and a low limit on open files."""

import subprocess
import sys

import numpy as np
from support import ROOT

# This script reads the folder argv[1] as one corpus, and its first 80 files as a mixture. After
# each read it opens 100 files, as a rank's sockets, logs and checkpoints do.
READ = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
import data
_, folder, cache = sys.argv
whole = data.prepare(data.DataConfig("tokens", folder, cache_dir=cache))
mix = {f"s{n}": data.SourceConfig(1, "tokens", f"{folder}/{n:03d}.bin") for n in range(80)}
mixture = data.prepare_mixture(data.DataConfig("mix", mix=mix, cache_dir=cache))
reads = [(whole, n * 50, n) for n in range(400)]
reads += [(mixture.corpora[f"s{n}"], 0, n) for n in range(80)]
for corpus, start, token in reads:
    assert corpus.read(start, 1) == [token + 4]
    for descriptor in [os.dup(1) for _ in range(100)]:
        os.close(descriptor)
"""


def test_token_files_leave_most_of_the_limit_to_the_rest_of_the_process(tmp_path):
    folder = tmp_path / "tokens"
    folder.mkdir()
    for number in range(400):
        np.full(50, number + 4, "<u2").tofile(folder / f"{number:03d}.bin")
    subprocess.run([sys.executable, "-c", READ, folder, tmp_path / "cache"], cwd=ROOT, check=True)
