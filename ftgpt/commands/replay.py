"""`ftgpt replay`: make a run's steps again, from its config and decisions, and compare the bits."""

import argparse

import ft
from ft.entry.entry import status_of
from ft.launcher.local import fork_server
from ftgpt import command_line, replay, reproduce


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Changes nothing in the run. Exits with 1 at the first step that differs."
    )
    parser.add_argument("run", help="a run's folder")
    parser.add_argument("--from", dest="first", type=int, default=1, metavar="STEP")
    parser.add_argument("--to", dest="last", type=int, metavar="STEP")
    parser.add_argument(
        "--nproc", type=int, choices=range(1, 257), metavar="N", help="1 by default"
    )
    parser.add_argument(
        "--into",
        metavar="NEW",
        help="train the whole run again as an ordinary run in this folder, and then compare",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        help="where the data is now, such as data.path=PATH; with --into, any operational key",
    )
    given = parser.parse_intermixed_args()
    run = ft.RunDir(given.run)
    if not given.into:
        return status_of(
            lambda: replay.check(run, given.first, given.last, given.nproc or 1, given.overrides)
        )

    if given.first != 1 or given.last is not None:
        parser.error("--into makes the whole run again, so it takes neither --from nor --to")
    overrides = [f"launch.nproc={given.nproc}"] if given.nproc else []
    fork_server.fork_now()
    return command_line.launch_status(
        lambda: reproduce.run(run, ft.RunDir(given.into), [*overrides, *given.overrides])
    )
