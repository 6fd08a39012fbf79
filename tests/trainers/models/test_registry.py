from unittest.mock import Mock
from urllib.error import URLError

import pytest

from squall.trainers.core.errors import InputError
from squall.trainers.models import MODELS


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet18x", "did you mean 'resnet18"), ("?", "torchvision, or any timm model$")],
)
def test_unknown_model_name_gets_a_suggestion_or_the_built_in_names(name, message):
    with pytest.raises(InputError, match=message):
        MODELS.get_class(name)


def test_deeplabv2_rejects_a_backbone_without_dilation():
    settings = MODELS.parse_settings({"name": "deeplabv2", "backbone": "test_vit"})
    with pytest.raises(InputError, match="output_stride"):
        MODELS.build_network(settings, 2, pretrained=False)


def test_failed_torchvision_download_is_an_input_error(monkeypatch):
    download = Mock(side_effect=URLError("no route to host"))
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    with pytest.raises(InputError, match="cannot download the backbone"):
        MODELS.build_network(MODELS.parse_settings("torchvision"), 2, pretrained=True)
