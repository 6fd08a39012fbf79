from pathlib import Path

import pytest

from squall.trainers.core.errors import InputError
from squall.tuning.config.resolver import load_config
from squall.tuning.config.schema import validate_config
from support import TINY, write_config

USER_CONFIG = """\
base: small
classes: [road, no, 010]
source: {images: clear/images, labels: clear/labels}
targets:
  - {name: 2024-01-01, images: ~/night}
optimizer: {learning_rate: 6e-5}
"""


def test_file_overrides_base_without_implicit_yaml_typing(tmp_path):
    (tmp_path / "user.yaml").write_text(USER_CONFIG)
    config = load_config(tmp_path / "user.yaml")
    assert config.classes == ("road", "no", "010")
    assert config.schedule == (("2024-01-01",),)
    assert (config.optimizer.learning_rate, config.optimizer.decoder_factor) == (6e-5, 4)
    assert config.source.images == tmp_path / "clear/images"
    assert config.targets[0].images == (Path.home() / "night").resolve()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_resolve_to_same_config(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(USER_CONFIG)
    (tmp_path / "windows.yaml").write_text(USER_CONFIG, encoding, newline="\r\n")
    assert load_config(tmp_path / "windows.yaml") == load_config(tmp_path / "clean.yaml")


def test_relative_paths_start_at_defining_file_or_working_directory(tmp_path, monkeypatch):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/base.yaml").write_text(USER_CONFIG)
    write_config(tmp_path / "project/run.yaml", {"base": "../common/base.yaml"})
    monkeypatch.chdir(tmp_path)
    config = load_config("project/run.yaml", ["targets.0.images=[new] night #2"])
    assert config.source.images == tmp_path / "common/clear/images"
    assert config.targets[0].images == tmp_path / "[new] night #2"


def test_overrides_address_component_settings_and_named_targets():
    config = load_config(
        "demo", ["agent.alpha=2", "targets.fog.scenes=7", "stages=[fog, [rain, snow]]"]
    )
    assert (config.agent.name, config.agent.alpha) == ("heuscm", 2)
    assert {target.name: target.scenes for target in config.targets}["fog"] == 7
    assert config.schedule == (("fog",), ("rain", "snow"))


def test_changing_method_retains_shared_settings():
    assert load_config("demo", ["method=dacs"]).method.teacher_decay == 0.95
    assert load_config("demo", ["method=source-only"]).agent.name == "none"


def test_source_merges_unless_layer_selects_other_frames(tmp_path):
    (tmp_path / "user.yaml").write_text(USER_CONFIG)

    def load_source(layer):
        path = write_config(tmp_path / "next.yaml", {"base": "user.yaml", "source": layer})
        return load_config(path).source

    merged = load_source({"label_map": {"7": "road"}})
    assert (merged.images, merged.label_map) == (tmp_path / "clear/images", {"7": "road"})
    assert load_source({"dataset": "cityscapes", "root": "."}).images is None


def test_base_may_set_component_settings_without_name(tmp_path):
    write_config(tmp_path / "wide.yaml", {"model": {"channels": 24}})
    model = load_config({"base": ["demo", tmp_path / "wide.yaml"]}).model
    assert (model.name, model.channels) == ("tiny", 24)


def test_hrda_preset_resolves_alone_and_over_another_preset():
    targets = [{"name": "fog", "dataset": "acdc", "condition": "fog"}]
    alone = load_config({"base": "hrda", "targets": targets, "data_root": "x"})
    assert (alone.classes, alone.steps, alone.model.name) == ("cityscapes", 40000, "hrda")
    assert (alone.method.name, alone.retention.name, alone.agent.name) == ("mic", "none", "none")
    combined = load_config({"base": ["acdc-continual", "hrda"], "data_root": "x"})
    assert (combined.retention.name, combined.method.ignored_rows) == ("paper", (0, 0))


def test_data_root_expands_in_preset_paths(tmp_path):
    config = load_config("camvid4", [f"data_root={tmp_path}"])
    assert config.source.labels == tmp_path / "trainannot"
    assert [(target.weather, target.offset) for target in config.targets[1:]] == [
        ("rain", 0),
        ("fog", 1),
        ("snow", 2),
    ]


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("dmeo", [], "unknown preset 'dmeo'; did you mean 'demo'"),
        ("nowhere.yaml", [], "nowhere.yaml: no such config file"),
        ("camvid4", [], "--set data_root=DIR"),
        ("small", [], "targets: is required"),
        ("demo", ["data_root=x"], "no path in this config"),
        ("demo", ["stpes=3"], "unknown key 'stpes'; did you mean 'steps'"),
        ("demo", ["agent.alhpa=3"], "agent: unknown key 'alhpa'; did you mean 'alpha'"),
        ("demo", ["agent=hardset"], "unknown agent 'hardset'; did you mean 'hardest'"),
        ("demo", ["agent=no_module:Agent"], "cannot import agent 'no_module:Agent'"),
        ("demo", ["agent=json:JSONDecoder"], "not a subclass of Agent"),
        ("demo", ["model=resnet1"], "unknown model 'resnet1'"),
        ("demo", ["steps=0"], "steps: Input should be greater than 0"),
        ("demo", ["agent.alpha=nan"], "agent.alpha: Input should be a finite number"),
        ("demo", ["steps"], "expected dotted.key=value"),
        ("demo", ["steps.x=1"], "has no key 'x'"),
        ("demo", ["targets.hail.scenes=1"], "none of the list's 4 items is 'hail'"),
        ("demo", ["stages=[night, hail]"], "unknown target 'hail'"),
        ("demo", ["stages=[fog, fog]"], "'fog' appears 2 times"),
        ("demo", ["targets.fog.name=rain"], "'rain' appears 2 times"),
        ("demo", ["classes=[a, b, a]"], "class 'a' is listed 2 times"),
        ("acdc-continual", ["data_root=x", "source.label_map=synthia-ids"], "fixed label encoding"),
        ("demo", ["method=source-only", "agent=rare"], "never mixes"),
        ("demo", ["retention=paper", "retention.volume=[1, 0.5]"], "lower bound must come first"),
    ],
)
def test_invalid_config_error_names_cause(source, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(source, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: demo\nsteps: 1\nsteps: 2", "line 3: duplicate key 'steps'"),
        ("base: bad.yaml", "`base` forms a cycle"),
        ("steps: [1", "bad.yaml, line 1"),
        ("", "must be a mapping"),
        ("base:\xa0demo\nsteps: 1", "line 1 has a no-break space"),
        ("optimizer:\n\tpower: 1", "line 2 has a tab"),
        ("a: &a [*a]", "nested deeper"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("a: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        (
            "a: &0 [x]\n" + "".join(f"k{n}: &{n + 1} [{f'*{n},' * 9}]\n" for n in range(9)),
            "at most",
        ),
    ],
    ids=range(10),
)
def test_invalid_file_error_names_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("changes", "agent"),
    [
        ({}, "hardest"),
        ({"method": "advent"}, "none"),
        *(({"source_free": text}, "none") for text in (True, 1, "y", "T", "on", "Yes")),
        *(({"source_free": text}, "hardest") for text in (False, 0, "n", "off")),
        ({"start": "model.safetensors", "source": None}, "none"),
    ],
)
def test_inherited_agent_is_disabled_without_class_mix(tmp_path, changes, agent):
    raw_config = {key: value for key, value in TINY.items() if key != "agent"} | changes
    assert validate_config(raw_config).agent.name == "none"
    write_config(tmp_path / "first.yaml", TINY | {"agent": "hardest"})
    path = write_config(tmp_path / "next.yaml", {"base": "first.yaml"} | changes)
    assert load_config(path).agent.name == agent


def test_dump_as_base_carries_only_non_default_settings_to_another_method():
    config = load_config(TINY)
    assert load_config(config, ["method=squall"]) == load_config(TINY, ["method=squall"])
    assert load_config(config, ["method=squall"]).method.confidence_threshold == 0.1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["agent.name=rare", "agent=random"], "random"),
        (["agent=random", "agent.name=rare"], "rare"),
        (["agent=random", "agent.name=rare", "agent={name: hardest}"], "hardest"),
        (["agent.alpha=2", "agent.name=heuscm"], "heuscm"),
    ],
)
def test_last_spelling_of_key_wins(overrides, expected):
    assert load_config(TINY, overrides).agent.name == expected


def test_agent_set_by_dotted_name_is_not_disabled():
    with pytest.raises(InputError, match="never mixes"):
        load_config(TINY, ["method.name=advent", "agent.name=rare"])


def test_nested_network_is_merged_as_component():
    hrda = TINY | {"model": {"name": "hrda", "network": {"name": "daformer", "size": "b0"}}}
    for override in ("model.network=tiny", "model.network.name=tiny"):
        assert load_config(hrda, [override]).model.network.name == "tiny"
