"""The manual against the code. test_forks.py runs its recipes."""

import ast
import inspect
import re
from dataclasses import asdict

import pytest
from omegaconf import OmegaConf
from support import ROOT

import data
import ft
import gpt
from configs import Config, keys
from ft.base.faults import KINDS, PHASES
from ft.chaos import faults
from ft.watchdog import heartbeat

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = "configs", "data", "ft", "ftgpt", "gpt"
SOURCES = [ROOT / "train.py", *(file for name in PACKAGES for file in ROOT.glob(f"{name}/**/*.py"))]


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


def section(name, title):
    """The text under a heading, up to the next heading."""
    return page(name).split(f"# {title}\n")[1].split("\n#")[0]


def first_column(text):
    """All that is in backticks in the first cells of the tables."""
    return re.findall("`(.*?)`", "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)))


def source_nodes():
    return [node for file in SOURCES for node in ast.walk(ast.parse(file.read_text()))]


def test_every_key_is_listed_with_its_default_and_its_kind():
    defaults = {}
    for model in gpt.architectures().values():
        defaults |= keys.flatten(asdict(Config(model=model())))
    defaults |= keys.flatten(asdict(Config()))
    defaults["launch.nnodes"] = int(defaults["launch.nnodes"])  # as it is typed, with no quotes
    actual = {key: (value, keys.kind_of(key).value) for key, value in defaults.items()}

    rows = re.findall(r"^\| `(\S+)` \| `(\S+)` \| (\w+) \|", page("configuration"), re.MULTILINE)
    listed = {key: (OmegaConf.from_dotlist([f"x={text}"]).x, kind) for key, text, kind in rows}
    assert listed == actual


def test_every_preset_is_listed():
    presets = section("configuration", "Presets")
    assert not [file for file in ROOT.glob("configs/*/*.yaml") if f"`{file.stem}`" not in presets]


@pytest.mark.parametrize("module", [ft, ft.harness, ft.pulse, data, gpt])
def test_every_exported_name_is_in_the_reference(module):
    listed = re.findall(rf"`{module.__name__}\.(\w+)", page("reference"))
    assert set(listed) == set(module.__all__)


def test_every_option_of_run_is_in_the_reference():
    _train, _run_dir, *options = inspect.signature(ft.run).parameters
    assert first_column(section("reference", "`ft.run`")) == options


@pytest.mark.parametrize("cls", [ft.Session, ft.Step])
def test_every_member_of_a_session_and_a_step_is_in_the_reference(cls):
    members = set(re.findall(r"self\.([a-z]\w*) =", inspect.getsource(cls.__init__)))
    for name, member in vars(cls).items():
        if name.startswith("_") or name in ("open", "call"):  # only `ft.run` uses these
            continue
        if isinstance(member, property):
            members.add(name)
        else:
            _self, *parameters = inspect.signature(member).parameters.values()
            plain = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
            members.add(f"{name}({', '.join(plain)})")
    assert set(first_column(section("reference", f"`ft.{cls.__name__}`"))) == members


def test_every_logged_event_is_in_the_reference():
    calls = [node for node in source_nodes() if isinstance(node, ast.Call) and node.args]
    names = [call.args[0] for call in calls if ast.unparse(call.func).endswith("log_event")]
    logged = {name.value for name in names if isinstance(name, ast.Constant)}
    assert "finish" in logged
    assert logged <= set(first_column(section("reference", "Events")))


def test_every_fault_and_phase_is_listed():
    assert set(first_column(section("testing", "Kinds of fault"))) == set(faults.KINDS)
    injected = first_column(section("testing", "Inject one fault"))
    assert injected == ["kind", *KINDS, "phase", *PHASES]
    assert set(first_column(section("failures", "The watchdog"))) == set(heartbeat.PHASES)


def test_every_message_that_is_explained_exists():
    constants = [node for node in source_nodes() if isinstance(node, ast.Constant)]
    strings = "\n".join(str(constant.value) for constant in constants)
    assert (quoted := first_column(page("messages")))
    assert not [words for words in quoted if words not in strings]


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
    pages = {f"docs/{file.name}" for file in PAGES[1:]}
    assert set(re.findall(r"^\| \[.*?\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)) == pages
    for file in [*SOURCES, *ROOT.glob("bench/**/*.py")]:
        assert set(re.findall(r"docs/[\w-]+\.md", file.read_text())) <= pages, file
