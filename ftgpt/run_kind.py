"""Tells a run of `ftgpt train` from a run of a user's own training loop."""

import ft


def is_train_run(run: ft.RunDir) -> bool:
    return "data" in run.environment()  # only `ftgpt train` records its data


def require_train_run(run: ft.RunDir) -> None:
    """Refuse a run of a user's own loop. We cannot build its model, and do not know its data."""
    if not is_train_run(run):
        raise ft.InputError(
            f"{run.path} is not a run of `ftgpt train`, so ftgpt does not know its model"
        )
