"""A file for each architecture. Any file that is put here is found; see docs/forking.md."""

import importlib
import pkgutil

from gpt.base import ModelConfig

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def architectures() -> dict[str, type[ModelConfig]]:
    """Each one's config, by its `arch`."""
    found: dict[str, type[ModelConfig]] = {}
    for kind in (kinds := ModelConfig.__subclasses__()):
        kinds += kind.__subclasses__()
        if found.setdefault(kind.arch, kind) is not kind:
            raise TypeError(f"{kind} needs an `arch` of its own: {kind.arch!r} is taken")
    return found
