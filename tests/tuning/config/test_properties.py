import json
from functools import reduce

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from squall.trainers.core.errors import InputError
from squall.tuning.config import RunConfig, load_config
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.sweeps.plan import SweepPlan
from support import TINY, write_config

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
KEYS = [*RunConfig.model_fields, "base", "sweep", "search", "roots", "data_root"]
CHILD_KEYS = [
    "name",
    "val",
    "images",
    "dataset",
    "root",
    "network",
    "label_map",
    "scenes",
    "0",
    "night",
]
SCALARS = ["mic", "hrda", "acdc", "demo", "none", "", "-1", "2", "1e400", "nan", "a:b", "\0", "~x"]
values = st.recursive(
    st.none() | st.sampled_from(SCALARS) | st.text(max_size=4),
    lambda child: (
        st.lists(child, max_size=3)
        | st.dictionaries(st.sampled_from(CHILD_KEYS + KEYS), child, max_size=3)
    ),
    max_leaves=5,
)
keys = st.builds(
    lambda first, rest: ".".join([first, *rest]),
    st.sampled_from(KEYS),
    st.lists(st.sampled_from(CHILD_KEYS), max_size=2),
)


@settings(SEEDED, max_examples=1000)
@given(st.dictionaries(keys, values, min_size=1, max_size=2))
def test_any_config_is_valid_or_raises_input_error(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump(TINY | changes))
    try:
        assert SweepPlan(load_raw_config(path)).base.total_steps > 0
    except InputError as error:
        assert str(error)


@SEEDED
@given(
    names=st.lists(st.text(min_size=1, max_size=6), min_size=2, max_size=4, unique=True),
    rate=st.floats(1e-9, 1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_saved_config_round_trips(tmp_path_factory, names, rate, encoding, newline):
    paths = {"images": "/data/a [b] #c", "labels": "/data/é: d"}
    targets = [{"name": name, **paths} for name in names]
    changes = {"classes": names, "source": paths, "optimizer": {"learning_rate": rate}}
    config = RunConfig.model_validate(TINY | changes | {"targets": targets})
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    text = yaml.safe_dump(config.model_dump(mode="json"), allow_unicode=False)
    path.write_text(text, encoding, newline=newline)
    assert load_config(path) == config


# For each key, two valid values. The base config of the tests below sweeps over both.
KEY_VALUES = {
    "agent.name": ["rare", "hardest"],
    "method.name": ["dacs", "squall"],
    "method.teacher_decay": [0.5, 0.999],
    "retention.name": ["none", "squall"],
    "model.channels": [2, 6],
    "optimizer.learning_rate": [0.1, 0.2],
    "source.every": [2, 3],
    "source.val.offset": [70, 80],
    "targets.fog.steps": [3, 4],
    "guide.steps": [7, 8],
    "guide.agent.name": ["random", "rare"],
    "guide.optimizer.power": [2, 3],
    "seed": [1, 2],
}
assignments = st.lists(st.sampled_from(list(KEY_VALUES)), min_size=1, max_size=4, unique=True)


def draw_spelling(data, key, value):
    """Draw one of the equivalent mappings that assign `value` to the dotted `key`."""
    if data.draw(st.booleans()):
        key = key.removesuffix(".name").replace("targets.fog", "targets.1")
    segments = key.split(".")
    dotted_count = data.draw(st.integers(1, len(segments)))
    nested = reduce(lambda child, name: {name: child}, reversed(segments[dotted_count:]), value)
    return {".".join(segments[:dotted_count]): nested}


def format_override(mapping):
    ((key, value),) = mapping.items()
    return f"{key}={json.dumps(value)}"


@settings(SEEDED, max_examples=100)
@given(key=st.sampled_from(list(KEY_VALUES)), data=st.data())
def test_setting_key_in_any_spelling_removes_axis_in_any_spelling(tmp_path_factory, key, data):
    axis, value = KEY_VALUES[key], KEY_VALUES[key][1]
    base = TINY | {"sweep": draw_spelling(data, key, axis)}
    path = write_config(tmp_path_factory.getbasetemp() / "base.yaml", base)
    expected = [load_config(TINY | {key: item}) for item in axis]
    assert [run.config for run in SweepPlan(load_raw_config(path)).boundary_runs] == expected

    layer = draw_spelling(data, key, value)
    for raw_config in (
        load_raw_config({"base": path} | layer),
        load_raw_config(path, [format_override(layer)]),
    ):
        assert [run.config for run in SweepPlan(raw_config).boundary_runs] == expected[1:]


@settings(SEEDED, max_examples=50)
@given(first_keys=assignments, second_keys=assignments)
def test_resolution_is_idempotent(tmp_path_factory, first_keys, second_keys):
    first = [f"{key}={KEY_VALUES[key][0]}" for key in first_keys]
    config = load_config(TINY, first)
    path = tmp_path_factory.getbasetemp() / "dump.yaml"
    write_config(path, config.model_dump(mode="json"))
    for source in (config, config.model_dump(), path, {"base": path}):
        assert load_config(source) == config
    # The guide of a dump stores whole sections, so only top-level keys are inherited again.
    second = [f"{key}={KEY_VALUES[key][1]}" for key in second_keys]
    from_dump, direct = load_config(path, second), load_config(TINY, first + second)
    assert from_dump.model_dump(exclude={"guide"}) == direct.model_dump(exclude={"guide"})
