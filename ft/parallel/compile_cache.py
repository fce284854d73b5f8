"""Keeps what a standby has compiled from changing a bit. It uses the compiler's private modules.

Dynamo checks by itself that compiled code fits the shapes, the types and the model that it meets.
That leaves three ways in which a warm-up could make training differ from a cold start.
"""

import importlib

import torch

_CONFIG_MODULES = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
_LIMIT_ERROR = "FailOnRecompileLimitHit"

_settings_of_warm_up: list[bytes] | None = None


def forbid_eager_fallback() -> None:
    """Make it an error if a function has been compiled too often.

    Dynamo would run it eagerly from then on, which rounds differently. What the warm-up compiled
    counts towards that limit, so a standby could reach it where a cold start does not.
    """
    importlib.import_module("torch._dynamo").config.fail_on_recompile_limit_hit = True


def is_limit_error(description: str) -> bool:
    """Whether this describes the error that `forbid_eager_fallback` has asked for."""
    return _LIMIT_ERROR in description


def end_warm_up() -> None:
    """Note the compiler's settings, and forget which shapes the warm-up had.

    Where a user's own `torch.compile` meets a second shape, it compiles for any shape. That gives
    other kernels than a cold start, which has met only one.
    """
    global _settings_of_warm_up
    importlib.import_module("torch._dynamo.pgo").reset_code_state()
    _settings_of_warm_up = _settings()


def drop_if_settings_changed() -> None:
    """Before the first step: discard a warm-up's code if training compiles with other settings."""
    global _settings_of_warm_up
    if _settings_of_warm_up is not None and _settings_of_warm_up != _settings():
        print("the compiler's settings are not those of the standby's warm-up, so it compiles anew")
        torch.compiler.reset()
    _settings_of_warm_up = None


def _settings() -> list[bytes]:
    return [importlib.import_module(name).get_hash() for name in _CONFIG_MODULES]
