"""The manual against the code. test_forks.py runs its recipes."""

import inspect
import pkgutil
import re
from dataclasses import asdict

import pytest
from omegaconf import OmegaConf
from support import ROOT

import ft
import gpt
from configs import Config, keys

PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = "configs", "data", "ft", "ftgpt", "gpt"
SOURCES = [ROOT / "train.py", *(file for name in PACKAGES for file in ROOT.glob(f"{name}/**/*.py"))]


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


def test_the_listed_keys_have_their_defaults_and_their_kinds():
    defaults = {}
    for model in gpt.architectures().values():
        defaults |= keys.flatten(asdict(Config(model=model())))
    defaults |= keys.flatten(asdict(Config()))
    defaults["launch.nnodes"] = int(defaults["launch.nnodes"])  # as it is typed, with no quotes
    actual = {key: (value, keys.kind_of(key).value) for key, value in defaults.items()}

    rows = re.findall(r"^\| `(\S+)` \| `(\S+)` \| (\w+) \|", page("configuration"), re.MULTILINE)
    listed = {key: (OmegaConf.from_dotlist([f"x={text}"]).x, kind) for key, text, kind in rows}
    assert listed
    assert listed == {key: actual[key] for key in listed}


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_every_python_name_exists(file):
    for dotted in re.findall(r"`((?:ft|gpt)(?:\.\w+)+)", file.read_text()):
        pkgutil.resolve_name(dotted)


@pytest.mark.parametrize("cls", [ft.Session, ft.Step])
def test_the_listed_methods_have_their_signatures(cls):
    table = page("reference").split(f"## `ft.{cls.__name__}`")[1].split("\n#")[0]
    cells = "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    methods = re.findall(r"`(\w+)\((.*?)\)`", cells)
    assert methods
    for name, listed in methods:
        _self, *parameters = inspect.signature(getattr(cls, name)).parameters.values()
        assert listed == ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_every_link_and_path_leads_somewhere(file):
    prose = re.sub("```.*?```", "", file.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = file.parent / path if path else file
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    folders = "|".join([*PACKAGES, "bench", "examples", "tests"])
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", prose)
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_lists_every_page_and_the_source_names_no_other():
    pages = {f"docs/{file.name}" for file in PAGES[2:]}
    assert set(re.findall(r"docs/[\w-]+\.md", PAGES[0].read_text())) == pages
    for file in [*SOURCES, *ROOT.glob("bench/**/*.py")]:
        assert set(re.findall(r"docs/[\w-]+\.md", file.read_text())) <= pages, file
