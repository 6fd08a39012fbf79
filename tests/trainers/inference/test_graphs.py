import io

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.data.sources.decoding import scale_to_width
from squall.trainers.inference.graphs import _scale_image, trace_graph
from squall.trainers.inference.openvino_runtime import import_openvino


@pytest.mark.parametrize("width", [None, 17, 64, 96, 100, 128, 200, 333])
def test_graph_scaling_is_identical_to_pillow(width):
    image = np.random.default_rng(0).integers(256, size=(75, 128, 3), dtype=np.uint8)
    expected = np.asarray(scale_to_width(Image.fromarray(image), width))
    actual = 255 * _scale_image(torch.tensor(image), width)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(actual.round(), expected)


class AntialiasedResize(torch.nn.Module):
    def forward(self, inputs):
        return torch.nn.functional.interpolate(inputs, (9, 40), mode="bicubic", antialias=True)


def test_antialiased_resize_in_openvino_matches_torch():
    graph, inputs = AntialiasedResize(), torch.randn(1, 3, 37, 31)
    program, core = trace_graph(graph, (inputs,)), import_openvino().Core()
    model = core.read_model(io.BytesIO(program.model_proto.SerializeToString()))
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(torch.from_numpy(compiled(inputs.numpy())[0]), graph(inputs))
