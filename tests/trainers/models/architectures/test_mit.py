import pytest
import torch
from timm.models.pvt_v2 import Attention, Block
from torch.testing import assert_close

from squall.trainers.models.architectures import mit_block
from squall.trainers.models.architectures.mit_block import MitBlock, ReducedAttention


@pytest.mark.parametrize("seed", range(6))
def test_skipping_dropped_branches_matches_timm_stochastic_depth(seed):
    original = Block(16, num_heads=2, sr_ratio=2, drop_path=0.5)
    tokens, results = torch.randn(2, 24, 16, requires_grad=True), []
    for block in (original, MitBlock(original)):
        torch.manual_seed(seed)
        output, leaves = block(tokens, (4, 6)), [tokens, *original.parameters()]
        gradients = torch.autograd.grad(output.square().sum(), leaves, materialize_grads=True)
        results.append((output, gradients))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_chunked_attention_matches_timm(monkeypatch):
    monkeypatch.setattr(mit_block, "_MAX_SCORES_PER_CHUNK", 100)
    original, tokens = Attention(16, num_heads=2, sr_ratio=2), torch.randn(2, 24, 16)
    layer = ReducedAttention(original)
    layer.fused_attn = False
    assert_close(layer(tokens, (4, 6)), original(tokens, (4, 6)))
