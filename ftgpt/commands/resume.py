"""`ftgpt resume RUN [overrides]`: go on with the settings that the run folder has in force."""

import argparse

import train
from ft import RunDir
from ft.launcher.local import fork_server
from ft.launcher.local.worker import exit_at_once, torchrun_rank
from ftgpt import command_line, resolve, startup
from ftgpt.stored_run import StoredRun


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Trains a run or a branch on. Only the keys that you name are changed."
    )
    parser.add_argument("run", help="a run's folder")
    parser.add_argument("overrides", nargs="*", help="key=value, as for `ftgpt train`")
    args = parser.parse_args()

    def resume() -> int:
        request = resolve.for_resume(StoredRun.read(RunDir(args.run)), args.overrides)
        return startup.start(request, train.train)

    def start() -> int:
        return command_line.launch_status(resume)

    if torchrun_rank() is not None:
        exit_at_once(start)
    fork_server.fork_now()
    return start()
