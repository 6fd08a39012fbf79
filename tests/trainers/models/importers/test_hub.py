"""Hub locations, against a loopback server that implements the hub's `resolve` endpoint."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from squall.trainers.core.errors import InputError
from squall.trainers.model import Model
from squall.trainers.models.importers.hub import pin_hub_revision
from squall.trainers.training.networks import compute_weights_digest
from squall.tuning.config import load_config
from squall.tuning.storage.identity import compute_identity
from squall.tuning.storage.inputs import ChangedInputError, validate_files
from support import TINY, call_cli

LOCATION = "hf-hub:owner/name"
MEAN = [0.125, 0.25, 0.5]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        revision, name = self.path.split("/")[-2:]
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        content = self.server.commits[commit].get(name)
        self.send_response(self.server.failures.get(name, 404 if content is None else 200))
        if content is None and name not in self.server.failures:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), HubHandler)
    server.commits, server.failures = {}, {}
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def push_model(hub, tmp_path):
    """Return a function that commits a new random model and returns its classifier bias."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    def commit_model(has_preprocessor=True, **save_options):
        commit = f"{len(hub.commits):040x}"
        config = SegformerConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4, decoder_hidden_size=8)
        model = SegformerForSemanticSegmentation(config)
        bias = torch.nn.init.normal_(model.decode_head.classifier.bias)
        model.save_pretrained(tmp_path / commit, **save_options)
        hub.commits[commit] = {
            path.name: path.read_bytes() for path in (tmp_path / commit).iterdir()
        }
        if has_preprocessor:
            hub.commits[commit]["preprocessor_config.json"] = json.dumps(
                {"image_mean": MEAN}
            ).encode()
        return bias

    return commit_model


def load_network(location):
    return Model.load(location, "cpu", "float32").network


def test_pinned_location_is_unaffected_by_a_later_commit(push_model):
    first_bias = push_model()
    pinned, digest = pin_hub_revision(LOCATION), compute_weights_digest(LOCATION)
    second_bias = push_model()
    assert pinned == pin_hub_revision(pinned) == f"{LOCATION}@{'0' * 40}"
    assert compute_weights_digest(pinned) == digest != compute_weights_digest(LOCATION)
    assert load_network(pinned).classifier.bias.equal(first_bias)
    assert load_network(LOCATION).classifier.bias.equal(second_bias)
    assert pin_hub_revision("runs/first") == "runs/first"


@pytest.mark.parametrize("model", ["resnet18", "dinov2", "deeplabv2", "segformer", "hrda"])
def test_changed_default_weights_are_detected(hub, model):
    config = load_config(TINY | {"model": model})
    hub.commits["0" * 40] = {"model.safetensors": b"first"}
    first = compute_identity(config)
    hub.commits["1" * 40] = {"model.safetensors": b"first", "README.md": b"text"}
    assert compute_identity(config) == first
    hub.commits["2" * 40] = {"model.safetensors": b"second"}
    assert list(compute_identity(config).compute_changes(first)) == ["default_weights.contents"]
    with pytest.raises(ChangedInputError, match="contents of hf-hub:"):
        validate_files(config, first.fingerprints, "model")


@pytest.mark.parametrize(
    ("name", "status"),
    [("preprocessor_config.json", 503), ("config.json", 429), ("model.safetensors", 500)],
)
def test_server_error_is_not_treated_as_a_missing_file(hub, push_model, name, status):
    push_model()
    hub.failures[name] = status
    with pytest.raises(InputError, match=f"{name} cannot be downloaded: the hub returned {status}"):
        load_network(LOCATION)
    hub.failures.clear()
    assert load_network(LOCATION).mean.flatten().tolist() == MEAN


def test_forbidden_download_exits_with_the_status_and_advice(hub, push_model, capsys):
    push_model()
    hub.failures["model.safetensors"] = 403
    assert call_cli("export", LOCATION) == 2
    stderr = capsys.readouterr().err
    assert "403 Forbidden" in stderr and "give its path" in stderr and "connection" not in stderr


def test_missing_preprocessor_uses_the_defaults_and_loads_offline(push_model, monkeypatch):
    push_model(has_preprocessor=False)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert load_network(LOCATION).mean.flatten().tolist() == pytest.approx(
            [0.485, 0.456, 0.406]
        )


def test_sharded_model_loads_online_and_offline(hub, push_model, monkeypatch):
    bias = push_model(max_shard_size="20KB")
    assert "model.safetensors.index.json" in hub.commits["0" * 40]
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        network = load_network(LOCATION)
        assert network.classifier.bias.equal(bias) and network.mean.flatten().tolist() == MEAN
