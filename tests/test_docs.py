import re
import shlex

import pytest
import yaml

from squall.trainers.data.sources.domains import Target
from squall.trainers.model import Model
from squall.trainers.training.optimizer import OptimizerSettings
from squall.tuning.cli.parser import build_parser
from squall.tuning.config import RunConfig
from squall.tuning.config.bases import PRESETS
from squall.tuning.config.key_paths import REGISTRIES
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.sweeps.plan import SweepPlan
from squall.tuning.sweeps.search import SearchSettings
from support import ROOT, TINY, call_cli, write_config, write_frames

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def get_code_blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", read_page(name), re.DOTALL)


def get_anchors(path):
    titles = re.findall(r"^#+ (.+)", path.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def get_section(name, title):
    return re.search(f"# {title}\n(.*?)(\n## |$)", read_page(name), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("name", "title", "schema"),
    [
        ("configuration", "Run", RunConfig),
        ("configuration", "Domain", Target),
        ("configuration", "Optimizer", OptimizerSettings),
        ("sweeps", "Sweeps and clusters", SearchSettings),
    ],
)
def test_key_tables_match_the_schema(name, title, schema):
    rows = dict(re.findall(r"^\| `(\w+)` \| ?(.*?) ?\|", get_section(name, title), re.MULTILINE))
    assert rows.keys() == schema.model_fields.keys()
    for key, text in rows.items():
        if text.startswith("`"):
            documented, default = yaml.safe_load(text.strip("`")), schema.model_fields[key].default
            assert default == (documented if default is None else type(default)(documented)), key


@pytest.mark.parametrize("component", REGISTRIES)
def test_every_component_and_setting_is_documented(component):
    registry, text = REGISTRIES[component], "".join(path.read_text("utf-8") for path in PAGES)
    for name in registry.entries:
        for word in (name, *registry.get_setting_names(name)):
            assert f"`{word}`" in text


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_commands_and_functions_exist(path):
    text = path.read_text("utf-8")
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        linked = path.parent / target if target else path
        assert linked.exists()
        assert not anchor or anchor in get_anchors(linked)
    for command in re.findall(r"(?:^|`)squall ([a-z]+ [^`\n#]+)", text, re.MULTILINE):
        config = getattr(build_parser().parse_args(shlex.split(command)), "config", None)
        assert config in (None, "CONFIG", *PRESETS) or config.endswith((".yaml", ".json"))
    for file, function in re.findall(r"`([\w/]+\.py)`: `(\w+)`", text):
        assert f"def {function}(" in (ROOT / file).read_text("utf-8")


@pytest.mark.parametrize("name", ["../README", "data", "sweeps"])
def test_example_configs_are_valid(tmp_path, name):
    (tmp_path / "my.yaml").write_text(get_code_blocks(name, "yaml")[0])
    assert SweepPlan(load_raw_config(tmp_path / "my.yaml")).boundary_runs


def test_custom_method_and_retention_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, code in zip(
        ("method", "retention"), get_code_blocks("extending", "python"), strict=True
    ):
        (tmp_path / f"my_{name}.py").write_text(code)
    choices = {"method": "my_method:MinEnt", "retention": "my_retention:Halfway"}
    assert (
        call_cli("train", write_config(tmp_path / "my.yaml", TINY | choices), "--out", "run") == 0
    )
    assert Model.load("run").weathers == ("night", "fog")


def test_gymnasium_example_runs(capsys):
    exec(get_code_blocks("environment", "python")[0], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("24 [")


def test_custom_agent_model_and_continuation_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    agent = get_code_blocks("agents", "python")[0]
    assert len(agent.splitlines()) < 25
    (tmp_path / "my_agents.py").write_text(agent)
    config = write_config(tmp_path / "my.yaml", TINY | {"agent": "my_agents:MostUncertain"})
    assert call_cli("train", config, "--out", "runs/first") == 0

    write_frames(tmp_path / "frames", 0, 2)
    (tmp_path / "street.png").write_bytes((tmp_path / "frames/images/0.png").read_bytes())
    exec(get_code_blocks("models", "python")[0], names := {})
    assert names["labels"].shape[1] == 64

    for link, subdirectory in (
        ("night/val", "images"),
        ("night/val_labels", "labels"),
        ("hail/train", "images"),
    ):
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / "frames" / subdirectory)
    (tmp_path / "next.yaml").write_text(get_code_blocks("retention", "yaml")[0])
    assert call_cli("train", "next.yaml", "--out", "runs/next") == 0
