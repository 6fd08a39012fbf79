import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from squall.trainers.core import uris
from squall.trainers.core.errors import InputError
from squall.trainers.core.uris import (
    CONNECTIONS,
    PortablePath,
    format_location,
    resolve_location,
    sanitize_message,
    strip_uri_options,
)
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.sweeps.plan import SweepPlan
from support import TINY


@pytest.fixture(autouse=True)
def clear_connections():
    CONNECTIONS.clear()
    yield
    CONNECTIONS.clear()


@pytest.mark.parametrize(
    ("uri", "expected", "credentials"),
    [
        ("s3://key:a/b+c@bucket/run/", "s3://bucket/run", "key:a%2Fb%2Bc"),
        ("S3://key:12/a%2F@b@bucket/a@b", "s3://bucket/a@b", "key:12%2Fa%2F%40b"),
        ("s3://bucket/a:b@c?endpoint_override=host:9000", "s3://bucket/a:b@c", ""),
        ("s3://bucket/a//../../../b", "s3://bucket/b", ""),
        ("hdfs://user@host:8020/a@b", "hdfs://user@host:8020/a@b", ""),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b", ""),
        ("abfs://box@account.invalid/a?sig=secret", "abfs://box@account.invalid/a", ""),
        ("file:///data/a%20b#1", "file:///data/a b#1", ""),
    ],
)
def test_options_are_removed_from_a_uri(uri, expected, credentials):
    assert format_location(resolve_location(uri)) == strip_uri_options(uri) == expected
    assert [connection.credentials for connection in CONNECTIONS.values()] == [credentials]


@settings(derandomize=True, max_examples=200, database=None)
@given(st.text("ab./%?#@: 2F\\é", max_size=12))
def test_uri_stays_in_the_cache_and_round_trips(key):
    path = resolve_location(f"s3://bucket/{key}")
    assert path.resolve().is_relative_to(resolve_location("s3://bucket"))
    assert resolve_location(format_location(path)) == path


def test_swept_uris_carry_no_secret():
    sweep = {"guide": [f"s3://key:secret@bucket/{name}?region=secret" for name in "ab"]}
    plan = SweepPlan(load_raw_config(TINY | {"sweep": sweep}))
    assert plan.raw_config["sweep"] == {"guide": ["s3://bucket/a", "s3://bucket/b"]}
    assert "secret" not in repr([plan.boundary_runs, CONNECTIONS])


def test_message_shows_uris_without_secrets():
    message = f"{resolve_location('gs://b/c')}: cannot parse 's3://k:a/b@bucket/x?sig=secret'"
    assert sanitize_message(message) == "gs://b/c: cannot parse 's3://bucket/x'"


def test_portable_path_resolves_in_the_cache_of_the_worker(tmp_path, monkeypatch):
    message = pickle.dumps(PortablePath(resolve_location("s3://k:s@bucket/out", "outputs")))
    CONNECTIONS.clear()
    monkeypatch.setenv("SQUALL_CACHE_DIR", str(tmp_path))
    assert pickle.loads(message) == tmp_path / "trials/s3@bucket/out"
    assert uris.CONNECTIONS["s3://bucket"].credentials == "k:s"


def test_one_bucket_name_on_two_endpoints_is_rejected():
    resolve_location("s3://bucket/a?endpoint_override=127.0.0.1:1")
    with pytest.raises(InputError, match="two values of `endpoint_override`"):
        resolve_location("s3://bucket/b?endpoint_override=127.0.0.1:2")
