"""Where the metrics are mirrored."""

from dataclasses import dataclass


@dataclass
class WandbConfig:
    """The `wandb.*` keys.

    Args:
        mode: `offline`, `online` or `disabled`.
        project: The W&B project.
        entity: The W&B user or team. By default W&B chooses.
        timeout: The seconds to wait for the last rows to be sent, after training has ended.
    """

    mode: str = "offline"
    project: str = "ftgpt"
    entity: str | None = None
    timeout: float = 20.0
