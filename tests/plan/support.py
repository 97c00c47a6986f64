"""Small models, and a plan in one call."""

import pytest
import torch
from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config


class Node(nn.Module):
    """A module made of whatever it is given. Planning never calls it."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        raise NotImplementedError


class Attention(Node):
    pass


class Block(Node):
    pass


def bare(*shape, dtype=torch.float32):
    return nn.Parameter(torch.zeros(shape, dtype=dtype))


def block(heads=4, kv_heads=2, head_dim=4):
    width = heads * head_dim
    return Block(
        norm=nn.LayerNorm(width),
        attn=Attention(
            head_dim=head_dim,
            heads=heads,
            q=nn.Linear(width, width),
            k=nn.Linear(width, kv_heads * head_dim),
            v=nn.Linear(width, kv_heads * head_dim),
            out=nn.Linear(width, width),
        ),
        mlp=Node(up=nn.Linear(width, 48), down=nn.Linear(48, width)),
    )


def language_model(layers=2, vocab=11, heads=4, kv_heads=2):
    net = Node(
        embed=nn.Embedding(vocab, heads * 4),
        blocks=nn.ModuleList(block(heads, kv_heads) for _ in range(layers)),
        head=nn.Linear(heads * 4, vocab),
    )
    net.head.weight = net.embed.weight
    return Node(net=net)


def plan_of(model, world=2, tensor=1, autocast_dtype=None, **sharding):
    config = load_config({"mesh": {"tensor": tensor}} | sharding)
    return make_plan(model, config, config.resolve_mesh(world), autocast_dtype=autocast_dtype)


def by_name(plan):
    return {name: parameter for parameter in plan.parameters for name in parameter.names}


def refusal(model, *args, **sharding):
    with pytest.raises(ConfigError) as caught:
        plan_of(model, *args, **sharding)
    return str(caught.value)
