"""A small decoder-only transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Count, Fraction


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(
        self,
        vocab_size: Count,
        context: Count,
        width: Count = 128,
        depth: Count = 4,
        heads: Count = 4,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)

    def forward(self, tokens: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Where `position_ids` go back to 0, a document begins that does not see the earlier ones."""
        places = torch.arange(tokens.shape[1], device=tokens.device)
        if position_ids is None:
            return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))
        back = places[:, None] - places
        visible = (back >= 0) & (back <= position_ids[:, None, :, None])
        x = self.tokens(tokens) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, visible)
        return self.head(self.norm(x))
