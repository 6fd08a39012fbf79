"""Reading and writing `policy.safetensors`, which transfers a policy between runs."""

from pathlib import Path

import safetensors.torch

from ...trainers.core.atomic import open_atomic_file
from ...trainers.core.errors import InputError
from ...trainers.models.importers.files import load_weights_strictly, read_header, read_tensors
from .policy import Policy

POLICY_FILE = "policy.safetensors"
FORMAT = 2
_FORMAT_KEY = "squall-policy"


def save_policy(policy: Policy, directory: Path) -> None:
    with open_atomic_file(directory / POLICY_FILE) as file:
        file.write(safetensors.torch.save(policy.state_dict(), {_FORMAT_KEY: str(FORMAT)}))


def load_policy(policy: Policy, path: Path) -> None:
    """Load weights into `policy` from `path`: a policy file, or a directory that contains one."""
    path = path / POLICY_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"agent.policy: {path}: no such file")
    tensors, metadata = read_tensors(path), read_header(path)[0]
    if (version := metadata.get(_FORMAT_KEY)) not in [*map(str, range(1, FORMAT + 1))]:
        raise InputError(f"{path}: not a policy of format 1 to {FORMAT}: {_FORMAT_KEY}={version}")
    load_weights_strictly(policy, policy.fill_missing_weights(tensors), path)
