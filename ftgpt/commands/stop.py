"""`ftgpt stop RUN`: asks a run's launchers to save and stop, through its folder."""

import argparse
import time

from ft.base.errors import Exit, Fatal
from ft.records import presence
from ft.records.run_dir import RunDir
from ft.report import status
from ftgpt.commands.status import headline


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Asks all nodes to save and stop, and waits until they have. They exit with 0, "
        "so that no scheduler starts them again."
    )
    parser.add_argument("run", help="a run's folder")
    run = RunDir(parser.parse_args().run)
    asked = presence.ask_to_stop(run.launchers_folder)
    if not asked:
        print(f"{run.path} is not running: {headline(status.read(run))}")
        return Exit.FINISHED

    print(f"waiting for {'1 node' if len(asked) == 1 else f'{len(asked)} nodes'}", flush=True)
    while waiting := [each for each in asked if not (each.is_dead or each.is_silent)]:
        time.sleep(presence.LOOK_EVERY_S)
        for launcher in waiting:
            launcher.look()
    if frozen := [each.description for each in asked if each.is_alive]:
        raise Fatal(f"{frozen[0]} does not answer. If it wakes up, it will stop")
    outcome = headline(status.read(run)) if run.environment_file.exists() else "stopped"
    print(f"{run.path}: {outcome}")
    return Exit.FINISHED
