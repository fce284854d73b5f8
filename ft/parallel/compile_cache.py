"""Keeps what a standby has compiled from changing a bit. It uses the compiler's private modules.

Dynamo checks by itself that compiled code fits the shapes, the types and the model that it meets.
It does not check its own settings, nor torch's choice of kernels, and it remembers the warm-up in
other ways too.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_CONFIG_MODULES = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
_LIMIT_ERROR = "FailOnRecompileLimitHit"
_TAG = " kernels: "
_BEFORE_THE_LOOP = "before the loop"

_is_warming_up = False
_settings_of_warm_up: dict[str, list[object]] = {}  # by the place where they were noted


def begin_warm_up() -> None:
    """Begin to note settings, and make it an error if a function is compiled too often.

    Dynamo would run that function eagerly from then on, which rounds differently. What the warm-up
    compiles counts towards the limit, so a standby could reach it where a cold start does not.
    """
    global _is_warming_up
    _is_warming_up = True
    importlib.import_module("torch._dynamo").config.fail_on_recompile_limit_hit = True


def is_limit_error(description: str) -> bool:
    """Whether this describes the error that `begin_warm_up` has asked for."""
    return _LIMIT_ERROR in description


def end_warm_up() -> None:
    """Forget which shapes the warm-up had.

    Where a user's own `torch.compile` meets a second shape, it compiles for any shape. That gives
    other kernels than a cold start, which has met only one.
    """
    global _is_warming_up
    importlib.import_module("torch._dynamo.pgo").reset_code_state()
    check_settings()
    _is_warming_up = False


def check_settings(place: str = _BEFORE_THE_LOOP) -> None:
    """Discard a warm-up's compiled code, if its settings at this place differ from ours."""
    if _is_warming_up:
        _settings_of_warm_up[place] = _settings()
    elif place in _settings_of_warm_up and _settings_of_warm_up.pop(place) != _settings():
        print("the standby's warm-up had other settings of torch, so this rank compiles anew")
        _settings_of_warm_up.clear()
        torch.compiler.reset()


def checking_settings(compiled: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap a compiled function, to check the settings where it is first called.

    A loop may set them there only, as with `sdpa_kernel` around the model.
    """

    @functools.cache
    def before_first_call() -> None:
        # torch's cache on the disk ignores these, and a standby may be the first to fill it.
        users_tag = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
        torch.compiler.config.cache_key_tag = f"{users_tag}{_TAG}{_kernel_choices()}"
        check_settings(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # a user may compile the whole model too
            before_first_call()
        return compiled(*args, **kwargs)

    return call


def settle_attention_kernels(gpu: torch.device) -> None:
    """Make this process's first call of attention, before anything is compiled.

    On an H100, torch changes its order of attention kernels in that call. The order is in the key
    of the compile cache, so code that was compiled earlier would not be found again.
    """
    heads = torch.zeros(1, 1, 8, 8, device=gpu)
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)


def _settings() -> list[object]:
    hashes = [importlib.import_module(name).get_hash() for name in _CONFIG_MODULES]
    return [*hashes, *_kernel_choices()]


def _kernel_choices() -> list[object]:
    """The switches that decide which kernels a graph gets when it is traced."""
    cuda = torch.backends.cuda
    return [
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_sdp_priority_order(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
    ]
