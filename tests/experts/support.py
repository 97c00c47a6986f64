"""Small mixtures of experts: transformers' own, and layers as users write them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests import models

WIDTH = 8
EXPERT = {"mesh": {"expert": 2}}
RULE = {"rules": {"experts": {"match": "*.experts", "parallel": "expert"}}}
STACKED_RULES = {"rules": RULE["rules"] | {"all": {"match": "*.experts.norm", "parallel": "none"}}}
_ROUTED = {"num_experts_per_tok": 2, "initializer_range": 0.2}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": {"num_local_experts": 5, **_BALANCED},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **_BALANCED},
    "olmoe": {"num_experts": 4, "num_attention_heads": 6, **_BALANCED},
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 3, **_BALANCED},
    "deepseek_v3": {
        **{"n_routed_experts": 6, "moe_intermediate_size": 8, "first_k_dense_replace": 1},
        **{"n_group": 2, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
        **{"num_attention_heads": 4, "num_key_value_heads": 4},
    },
}


def family(name, **options):
    return models.causal(name, **_ROUTED | FAMILIES[name] | options)


class Stacked(nn.Module):
    """With a buffer for each expert, and a weight that all share."""

    def __init__(self, count):
        super().__init__()
        self.n_experts = count
        self.up = nn.Parameter(torch.randn(count, WIDTH, 6) / 2)
        self.down = nn.Parameter(torch.randn(count, 6, WIDTH) / 2)
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("gain", torch.linspace(0.5, 1.5, count))

    def forward(self, x, weights, ids):
        output = torch.zeros_like(x)
        for expert in range(self.n_experts):
            *at, choice = torch.where(ids == expert)
            if len(choice):
                y = (self.norm(x[*at]) @ self.up[expert]).tanh() @ self.down[expert]
                y = y * self.gain[expert] * weights[*at, choice, None]
                output = output.index_put(at, y.to(x.dtype), accumulate=True)
        return output


class Layer(nn.Module):
    """`preference` is added to the router's logits, so -inf leaves an expert idle."""

    def __init__(self, experts, preference):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, len(preference)), experts
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("preference", torch.tensor(preference))

    def forward(self, x):
        weights, ids = (self.router(x) + self.preference).softmax(-1).topk(2)
        return x + self.mix(x, weights, ids) + self.shared(x).tanh()

    def mix(self, x, weights, ids):
        return self.experts(x, ids=ids, weights=weights)


class ListLayer(Layer):
    def mix(self, x, weights, ids):
        rows, ids, weights = x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
        output = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, choice = torch.where(ids == number)
            if len(tokens):
                y = expert(rows[tokens]) * weights[tokens, choice, None]
                output.index_add_(0, tokens, y.to(x.dtype))
        return output.view_as(x)


class DenseLayer(Layer):
    """Every expert gets every token, so no shape depends on the data."""

    def mix(self, x, weights, ids):
        gates = (F.one_hot(ids, len(self.experts)) * weights[..., None]).sum(-2)
        return sum(expert(x) * gates[..., n, None] for n, expert in enumerate(self.experts))


def mlp(hidden=6, dropout=0.0):
    layers = nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Dropout(dropout), nn.Linear(hidden, WIDTH)
    return nn.Sequential(*layers)


def listed(count, dropout=0.0):
    return nn.ModuleList(mlp(4 + n, dropout) for n in range(count))


def net(layer=Layer, experts=Stacked, preference=(0.0,) * 5):
    layers = (layer(experts(len(preference)), preference) for _ in range(2))
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers)


def few_tokens():
    """So few that ranks choose different experts."""
    return torch.randn(1, 3, WIDTH)


KINDS = (net, STACKED_RULES), (partial(net, ListLayer, listed), RULE)


def with_a_gradient_penalty(model, batch):
    loss = models.squared(model, batch := batch.clone().requires_grad_())
    return loss + torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum()
