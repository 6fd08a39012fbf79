"""Support for networks that wrap another entry of the model registry."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from ...core.registry import Choice


def get_model_registry() -> Any:
    # A late import, because the registry contains the wrapping networks.
    from .. import MODELS

    return MODELS


NetworkChoice = Annotated[
    SerializeAsAny[Choice],
    BeforeValidator(lambda value: get_model_registry().parse_settings(value)),
]
