"""MiT's transformer block: spatial-reduction attention and Mix-FFN."""

from collections.abc import Callable, Sequence

import torch
from timm.layers import DropPath
from timm.models.pvt_v2 import Attention, Block, MlpWithDepthwiseConv
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.patches import convolve_patches
from ..ops.recomputation import run_with_checkpointing

_MAX_SCORES_PER_CHUNK = 2**22


class MitBlock(nn.Module):
    """timm's block, without computing the branches that stochastic depth drops."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.norm1, self.attn = block.norm1, ReducedAttention(block.attn)
        self.norm2, self.mlp = block.norm2, MixFfn(block.mlp)
        self.drop_path = block.drop_path1

    def forward(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        tokens = self._add_residual(tokens, lambda inputs: self.attn(self.norm1(inputs), size))
        return self._add_residual(tokens, lambda inputs: self.mlp(self.norm2(inputs), size))

    def _add_residual(self, tokens: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        drop = self.drop_path
        # Skipping needs a device sync on a GPU, and dynamic shapes in a compiled graph.
        can_skip = tokens.is_cpu and not torch.compiler.is_compiling()
        if not (can_skip and isinstance(drop, DropPath) and drop.training):
            return tokens + drop(branch(tokens))
        active_indices = drop(tokens.new_ones(len(tokens))).nonzero()[:, 0]
        scale = 1 / (1 - drop.drop_prob)
        if len(active_indices) == len(tokens):
            return tokens.add(branch(tokens), alpha=scale)
        if not len(active_indices):
            return tokens
        return tokens.index_add(0, active_indices, branch(tokens[active_indices]), alpha=scale)


class ReducedAttention(nn.Module):
    """timm's attention, in chunks: its unfused path stores gigabytes of scores on large images."""

    def __init__(self, layer: Attention) -> None:
        super().__init__()
        self.q, self.kv, self.proj = layer.q, layer.kv, layer.proj
        self.sr, self.norm = layer.sr, layer.norm
        self.head_count, self.scale = layer.num_heads, layer.scale
        self.fused_attn = True

    def forward(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        queries = self.q(tokens).unflatten(2, (self.head_count, -1)).transpose(1, 2)
        if self.sr is not None and self.norm is not None:
            reduced = convolve_patches(self.sr, tokens.mT.unflatten(2, size))
            tokens = self.norm(reduced.flatten(2).mT)
        keys, values = self.kv(tokens).unflatten(2, (2, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if self.fused_attn:
            attended = F.scaled_dot_product_attention(queries, keys, values)
        else:
            chunk_size = max(1, _MAX_SCORES_PER_CHUNK // keys[..., 0].numel())
            keys = (self.scale * keys).mT
            chunks = [(chunk @ keys).softmax(3) @ values for chunk in queries.split(chunk_size, 2)]
            attended = torch.cat(chunks, 2) if len(chunks) > 1 else chunks[0]
        return self.proj(attended.transpose(1, 2).flatten(2))


class MixFfn(nn.Module):
    """timm's Mix-FFN, saving one hidden feature map for the backward pass instead of three."""

    def __init__(self, layer: MlpWithDepthwiseConv) -> None:
        super().__init__()
        self.fc1, self.dwconv, self.act, self.fc2 = layer.fc1, layer.dwconv, layer.act, layer.fc2

    def forward(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        hidden = self.fc1(tokens).mT.unflatten(2, size)
        return run_with_checkpointing(self._project_output, hidden, self)

    def _project_output(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.act(self.dwconv(hidden).flatten(2).mT))
