import random
from math import prod

import pytest
import torch
from torch import nn

from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Box, Flat, Replicated
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.summary import bytes_per_rank
from tests.plan.support import Node, bare, by_name, language_model, plan_of, refusal


def everything(**rule):
    return {"all": {"match": "*"} | rule}


def held(plan, name):
    layout = by_name(plan)[name].layout
    return [layout.boxes(MeshCoord(shard=rank)) for rank in range(plan.mesh.shard)]


def test_auto_packs_a_unit_into_one_aligned_buffer():
    plan = plan_of(Node(a=bare(3, 3), b=bare(), c=bare(20)), 3)
    assert [parameter.layout.placement for parameter in plan.parameters] == [
        Flat(buffer=0, start=start, chunk=16) for start in (0, 16, 24)
    ]


def test_each_kind_of_parameter_in_each_unit_has_its_own_buffer():
    model = language_model()
    model.net.blocks[0].attn.q.requires_grad_(False)
    model.net.blocks[0].attn.k.double()
    plan = plan_of(model, autocast_dtype=torch.bfloat16)
    kinds = {}
    for unit in plan.units:
        for p in unit.parameters:
            kind = (unit.name, p.dtype, p.gather_dtype, p.trainable)
            assert kinds.setdefault(p.layout.placement.buffer, kind) == kind
    assert len(kinds) == len(set(kinds.values())) == 8


def test_only_weights_that_autocast_rounds_anyway_travel_rounded():
    class Router(nn.Linear):
        def forward(self, x):
            return x.float() * self.weight

    model = Node(
        lm=language_model(layers=0),
        conv=nn.Conv2d(2, 2, 1, bias=False),
        attn=nn.MultiheadAttention(4, 2, bias=False, add_bias_kv=True),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        wide=nn.Linear(2, 2).double(),
        router=Router(2, 2),
        norm=nn.LayerNorm(2),
    )
    plan = plan_of(model, autocast_dtype=torch.bfloat16)
    assert {p.name for p in plan.parameters if p.gather_dtype == torch.bfloat16} == {
        "lm.net.head.bias",
        "conv.weight",
        "attn.in_proj_weight",
        "attn.out_proj.weight",
        "normed.bias",
    }
    assert not any(p.gather_dtype for p in plan_of(model).parameters)


@pytest.mark.parametrize(("length", "world"), [(8, 4), (5, 4), (2, 3), (7, 3)])
def test_equal_shares_cut_as_torch_chunk_does(length, world):
    plan = plan_of(Node(w=bare(2, length)), world, rules=everything(spec="chunk", dim=-1))
    expected = [[tuple(piece.shape)] for piece in torch.zeros(2, length).chunk(world, -1)]
    expected += [[]] * (world - len(expected))
    assert [[box.sizes for box in boxes] for boxes in held(plan, "w")] == expected


def test_chunks_go_to_the_listed_ranks_in_their_order():
    model = Node(w=bare(8, 2), scalar=bare(), empty=bare(0, 2))
    plan = plan_of(model, 3, rules=everything(spec="chunk", ranks=[2, 0], shares=[3, 1]))
    assert held(plan, "w") == [(Box((6, 0), (2, 2)),), (), (Box((0, 0), (6, 2)),)]
    assert held(plan, "scalar") == [(), (), (Box((), ()),)]
    assert held(plan, "empty") == [(), (), ()]


@pytest.mark.parametrize("shares", [[3, 1], [0.5, 0.25, 0.25], [5, 0, 2, 1]])
def test_bytes_follow_shares(shares):
    plan = plan_of(language_model(), len(shares), rules=everything(spec="chunk", shares=shares))
    sizes = bytes_per_rank(plan)
    assert [n / sum(sizes) for n in sizes] == pytest.approx(
        [share / sum(shares) for share in shares], abs=0.01
    )


def test_whole_balances_bytes_over_the_listed_ranks():
    model = Node(a=bare(10), b=bare(20), c=bare(15, dtype=torch.float64))
    plan = plan_of(model, 3, rules=everything(spec="whole", ranks=[0, 2]))
    assert bytes_per_rank(plan) == [120, 0, 120]


def test_enumerable_gives_a_rank_several_boxes_or_none():
    corners = [([0, 0], [2, 4], 2), ([2, 0], [2, 1], 0), ([2, 1], [2, 3], 2)]
    shards = [dict(zip(("offsets", "sizes", "rank"), c, strict=True)) for c in corners]
    plan = plan_of(Node(w=bare(4, 4)), 3, rules=everything(spec="enumerable", shards=shards))
    assert held(plan, "w") == [
        (Box((2, 0), (2, 1)),),
        (),
        (Box((0, 0), (2, 4)), Box((2, 1), (2, 3))),
    ]


def test_a_later_rule_overrides_an_earlier_one_under_every_tied_name():
    rules = everything(spec="chunk") | {"head": {"match": "*.head", "spec": "replicate"}}
    parameters = by_name(plan_of(language_model(), rules=rules))
    tied = parameters["net.embed.weight"]
    assert tied is parameters["net.head.weight"]
    assert (tied.layout.placement, tied.spec_rule) == (Replicated(), "head")
    assert parameters["net.blocks.0.norm.bias"].spec_rule == "all"


def test_rules_that_contradict_on_a_tied_weight_are_refused():
    rules = {"a": {"match": "*.embed", "spec": "chunk"}, "b": {"match": "*.head", "spec": "whole"}}
    message = refusal(language_model(), rules=rules)
    assert message.startswith("sharding.rules.b: net.head.weight is tied to net.embed.weight")
    rules["b"]["spec"] = "chunk"
    assert by_name(plan_of(language_model(), rules=rules))["net.embed.weight"].spec == "chunk"


def test_a_glob_that_matches_nothing_shows_near_names():
    rules = {"a": {"match": ["*.attn.q", "*.mlp.dwn"], "parallel": "colwise"}}
    message = refusal(language_model(), rules=rules)
    assert message.startswith("sharding.rules.a.match: '*.mlp.dwn' matches no parameter")
    assert "names are net.blocks.0.mlp.down," in message


def one_box(sizes, rank=0):
    shards = [{"offsets": [0] * len(sizes), "sizes": sizes, "rank": rank}]
    return {"spec": "enumerable", "shards": shards}


@pytest.mark.parametrize(
    ("rule", "key", "cause"),
    [
        ({"spec": "whole", "ranks": [2]}, "ranks", "use 0 to 1"),
        ({"spec": "chunk", "dim": 2}, "dim", "out of range for w"),
        ({"spec": "chunk", "dim": -3}, "dim", "Use -2 to 1"),
        ({"spec": "chunk", "shares": [1, 1, 1]}, "shares", "has 2 ranks"),
        (one_box([4, 4], rank=2), "shards", "use 0 to 1"),
        (one_box([4, 3]), "shards", "gap of 4 elements in w"),
        (one_box([8, 2]), "shards[0]", "outside w"),
        (one_box([16]), "shards", "do not fit w"),
    ],
)
def test_a_placement_that_does_not_fit_is_refused(rule, key, cause):
    message = refusal(Node(w=bare(4, 4)), rules=everything(**rule))
    assert message.startswith(f"sharding.rules.all.{key}: ")
    assert cause in message


def test_a_lookup_table_is_cut_by_rows_and_stays_in_its_unit():
    plan = plan_of(Node(table=nn.EmbeddingBag(5, 3)), rules=everything(lookup=True))
    assert plan.units[0].parameters[0].lookup
    assert held(plan, "table.weight") == [(Box((0, 0), (3, 3)),), (Box((3, 0), (2, 3)),)]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Node(table=nn.Linear(2, 2)), "belongs to a Linear"),
        (language_model(), "tied to net.head.weight"),
        (Node(table=nn.Embedding(4, 2, max_norm=1.0)), "max_norm"),
        (Node(table=nn.EmbeddingBag(4, 2, sparse=True)), "sparse"),
        (Node(table=nn.Embedding(4, 2, scale_grad_by_freq=True)), "scale_grad_by_freq"),
    ],
)
def test_lookup_is_refused_where_it_would_change_the_numbers(model, cause):
    assert cause in refusal(model, rules=everything(spec="whole", lookup=True))


def test_a_lazy_module_is_refused_with_the_fix():
    with pytest.raises(ShardingError, match=r"layer\.weight .*Run one batch"):
        plan_of(Node(layer=nn.LazyLinear(3)))


def random_boxes(rng, offsets, sizes, shard):
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if not dims or rng.random() < 0.35:
        return [{"offsets": offsets, "sizes": sizes, "rank": rng.randrange(shard)}]
    dim = rng.choice(dims)
    at = rng.randrange(1, sizes[dim])
    first, second, moved = list(sizes), list(sizes), list(offsets)
    first[dim], second[dim], moved[dim] = at, sizes[dim] - at, offsets[dim] + at
    return random_boxes(rng, moved, second, shard) + random_boxes(rng, offsets, first, shard)


def random_spec(rng, shard, ndim, shape=None):
    ranks = rng.sample(range(shard), rng.randint(1, shard))
    chunk = {"spec": "chunk", "dim": rng.randrange(-ndim, ndim) if ndim else 0, "ranks": ranks}
    specs = [{"spec": "auto"}, {"spec": "auto"}, {"spec": "replicate"}, chunk]
    specs += [chunk | {"shares": [rng.randint(1, 5) for _ in ranks]}]
    specs += [{"spec": "whole", "ranks": ranks}]
    if shape is not None:
        specs += [{"spec": "enumerable", "shards": random_boxes(rng, [0] * ndim, shape, shard)}]
    return rng.choice(specs)


def random_plan(seed):
    rng = random.Random(seed)
    replicate, shard, tensor = rng.randint(1, 2), rng.randint(1, 5), rng.randint(1, 3)
    fused = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    part, width = tensor * rng.randint(1, 3), rng.randint(1, 5)
    shapes = {f"p{n}": [rng.randint(0, 5) for _ in range(rng.randint(0, 4))] for n in range(3)}
    model = Node(
        embed=nn.Embedding(rng.randint(3, 11), width),
        up=nn.Linear(width, part * sum(fused)),
        down=nn.Linear(part * fused[0], width),
        head=nn.Linear(width, rng.randint(3, 7)),
        **{name: bare(*shape) for name, shape in shapes.items()},
    )
    rules = {
        "embed": {"parallel": "vocab"} | random_spec(rng, shard, 2),
        "up": {"parallel": "colwise", "fused": fused} | random_spec(rng, shard, 1),
        "down": {"parallel": "rowwise"} | random_spec(rng, shard, 1),
        "head": {"parallel": "colwise", "gather_output": True} | random_spec(rng, shard, 1),
        "up.weight": random_spec(rng, shard, 2, [part * sum(fused) // tensor, width]),
    } | {name: random_spec(rng, shard, len(shape), shape) for name, shape in shapes.items()}
    return plan_of(
        model,
        replicate * shard * tensor,
        mesh={"replicate": replicate, "tensor": tensor},
        rules={name: rule | {"match": name} for name, rule in rules.items()},
    )


def local_tensor(whole, layout, at):
    """What a rank keeps, worked out from the cut and the boxes alone."""
    if layout.cut:
        spans = layout.cut.spans[at.tensor]
        whole = torch.cat([whole.narrow(layout.cut.dim, *span) for span in spans], layout.cut.dim)
    if isinstance(flat := layout.placement, Flat):
        buffer = torch.cat([torch.full((flat.start,), -1), whole.flatten()])
        mine = buffer[at.shard * flat.chunk : (at.shard + 1) * flat.chunk]
        return mine[mine >= 0]
    pieces = [whole[box.index].flatten() for box in layout.boxes(at)]
    return torch.cat([whole.new_empty(0), *pieces])


@pytest.mark.parametrize("seeds", [range(n, n + 40) for n in (0, 40, 80)], ids=str)
def test_the_regions_of_any_layout_tile_each_tensor_exactly_once(seeds):
    for seed in seeds:
        plan = random_plan(seed)
        sizes = [0] * plan.mesh.size()
        for parameter in plan.parameters:
            layout = parameter.layout
            whole = torch.arange(prod(layout.shape)).view(layout.shape)
            covered = torch.zeros_like(whole)
            for rank in range(plan.mesh.size()):
                at = plan.mesh.coord(rank)
                local = local_tensor(whole, layout, at)
                assert layout.local_numel(at) == len(local), (seed, parameter.name)
                sizes[rank] += 4 * len(local)
                for box, start, block, within in layout.regions(at):
                    piece = local[start : start + prod(block)].view(block)[within.index]
                    assert torch.equal(piece, whole[box.index]), (seed, parameter.name)
                    covered[box.index] += layout.is_first_copy(at)
            assert covered.eq(1).all(), (seed, parameter.name)
        assert bytes_per_rank(plan) == sizes, seed
