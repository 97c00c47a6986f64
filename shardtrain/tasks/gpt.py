"""A small GPT in plain torch. Nothing in it knows about sharding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardtrain.errors import ConfigError
from shardtrain.plan.values import wrong
from shardtrain.tasks.language_model import LanguageModel
from shardtrain.tasks.settings import require_at_least


class Attention(nn.Module):
    """Causal self-attention."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_dim, self.dropout = width // heads, dropout
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # The head count follows from the projection's width, which a column split narrows.
        shape = (*x.shape[:2], -1, self.head_dim)
        q, k, v = (linear(x).view(shape).transpose(1, 2) for linear in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        output = self.out(mixed.transpose(1, 2).flatten(2))
        return F.dropout(output, self.dropout, self.training)


class MLP(nn.Module):
    """A feed-forward layer, four times as wide inside."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(self.down(F.gelu(self.up(x))), self.dropout, self.training)


class Block(nn.Module):
    """Attention and an MLP, each with a norm before it and a residual around it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = MLP(width, dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """A decoder with learned positions, whose head is tied to its embedding."""

    def __init__(
        self, vocab_size: int, context: int, width: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class GPT(LanguageModel):
    """The default vocabulary is the 256 byte values."""

    def __init__(
        self,
        *,
        vocab_size: int = 256,
        context: int = 64,
        width: int = 96,
        layers: int = 3,
        heads: int = 4,
        dropout: float = 0.0,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        warmup_steps: int = 10,
        decay_steps: int | None = None,
        prompt: str | None = None,
    ) -> None:
        super().__init__(optimizer, lr, weight_decay, warmup_steps, decay_steps, prompt)
        sizes = {"vocab_size": vocab_size, "width": width, "layers": layers, "heads": heads}
        require_at_least(1, "model", context=context, **sizes)
        if not 0 <= dropout < 1:
            raise wrong("model.dropout", dropout, "0, or a fraction below 1")
        if width % heads:
            raise ConfigError(
                f"model.heads: {heads} heads cannot share a width of {width}. "
                "Set model.width to a multiple of model.heads."
            )
        self.save_hyperparameters(logger=False)
        self.vocab_size, self.context = vocab_size, context
        self.net = Transformer(vocab_size, context, width, layers, heads, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)
