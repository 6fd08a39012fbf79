import os
import tempfile

os.environ["HF_HUB_OFFLINE"] = "1"
# Results must not depend on the models that a developer has downloaded.
os.environ["HF_HUB_CACHE"] = f"{tempfile.gettempdir()}/squall-empty-hub-cache"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# PyTorch's `TCPStore` looks up the host name of each peer; make glibc send no DNS query.
os.environ["RES_OPTIONS"] = "attempts:0"

import pytest
import torch

from squall.trainers.data.dataset import open_data
from support import make_tiny_config, write_tiny_dataset

# Tiny tensors gain nothing from threads, and exact comparisons need the same count everywhere.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return open_data(make_tiny_config(), tmp_path_factory.mktemp("frames"))[0]


@pytest.fixture(scope="session")
def paired_data(tmp_path_factory):
    return open_data(make_tiny_config(method="refign"), tmp_path_factory.mktemp("frames"))[0]


@pytest.fixture
def tree(tmp_path):
    return write_tiny_dataset(tmp_path / "data")
