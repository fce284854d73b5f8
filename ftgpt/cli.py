"""The `ftgpt COMMAND ...` entry point.

A command's module is imported only when that command is called, because importing torch is slow.
"""

import importlib
import os
import signal
import sys
from types import ModuleType

from ft.base import credentials
from ft.base.errors import Exit, Fatal

# Each command's line in the help text.
COMMANDS = {
    "train": "train or resume a run; takes Hydra overrides",
    "resume": "go on with a run, with the settings that it has; takes overrides too",
    "branch": "copy the state of one step into a new run, such as for a cooldown",
    "status": "say where runs are now, to a person or a script",
    "stop": "ask a run to save and stop, from any machine that sees its folder",
    "compare": "find the first step and the settings in which two runs differ",
    "prepare": "tokenize a corpus ahead of time; takes the same overrides",
    "checkpoints": "list a run's checkpoints and verify their checksums",
    "sample": "continue a prompt with a run's model",
    "eval": "measure a run's loss on its held-out tokens, or on other text",
    "export": "write a run's model and tokenizer for `transformers`",
    "replay": "repeat a run's steps, and check that the bits are the same",
    "chaos": "train under random faults, and compare with an undisturbed run",
    "report": "show where a run's time went, and write a page with its curves",
    "plan": "work out checkpoint intervals and goodput for a cluster",
    "store": "serve a launch.endpoint, the launchers' store for large jobs",
}
# The other commands are in ftgpt/commands/NAME.py. Each module has a function `main`.
_MODULES = {"train": "train", "eval": "ftgpt.commands.evaluate"}

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def main() -> int:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in COMMANDS:
        sys.argv[:2] = [f"ftgpt {name}"]  # argparse shows this as the program's name
        return _run(_import_command(name))
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name:
        print(f"error: unknown command {name}", file=sys.stderr)
    print(_usage(), file=sys.stderr)
    return 2


def _run(command: ModuleType) -> int:
    """Call a command's `main`, and turn an expected error into a line on stderr and a status."""
    try:
        return command.main()
    except (Fatal, OSError) as error:
        print(credentials.hide(f"error: {error}"), file=sys.stderr)
        return error.status if isinstance(error, Fatal) else Exit.GAVE_UP
    except KeyboardInterrupt:
        return Exit.STOPPED


def _import_command(name: str) -> ModuleType:
    """Import a command's module.

    That takes seconds. If a stop signal comes meanwhile, we exit with the same status as a stopped
    run, so that a scheduler knows that it should start the job again.
    """
    previous_handlers = {}
    for number in _STOP_SIGNALS:
        previous_handlers[number] = signal.signal(number, lambda *_: os._exit(Exit.STOPPED))
    module = importlib.import_module(_MODULES.get(name, f"ftgpt.commands.{name}"))
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)
    return module


def _usage() -> str:
    lines = [f"  {command:12} {summary}" for command, summary in COMMANDS.items()]
    return "\n".join(["usage: ftgpt COMMAND [ARGUMENTS]", "", *lines])
