"""A Python that has only what a stock GPU image has, and what `make pack-gpu` packs for it."""

import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PACKED = Path(__file__).with_name("packages.txt")


def with_dependencies(name):
    yield name
    for requirement in map(Requirement, metadata.requires(name) or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_dependencies(requirement.name)


def make_python(folder):
    """Make a virtual environment of links to those packages, and return its interpreter."""
    python = folder / "bin" / "python"
    if python.exists():
        return str(python)
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    packed = [line for line in PACKED.read_text().splitlines() if not line.startswith("#")]
    for name in {*with_dependencies("torch"), "numpy", *packed}:
        package = metadata.distribution(name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / entry).exists():
                (site_packages / entry).symlink_to(package.locate_file(entry))
    return str(python)
