import pytest
from torch import nn

from tests.plan.support import Block, Node, block, language_model, plan_of, refusal


def units(model, **sharding):
    return [unit.name for unit in plan_of(model, **sharding).units]


def unit_of(plan, name):
    return next(u.name for u in plan.units for p in u.parameters if name in p.names)


def linears(count=2, width=4):
    return [nn.Linear(width, width) for _ in range(count)]


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


def residual(width):
    convs = (Node(conv=nn.Conv2d(width, width, 1), norm=nn.BatchNorm2d(width)) for _ in range(2))
    return Block(convs=nn.Sequential(*convs))


def stage(width):
    return Node(blocks=nn.ModuleList([residual(width), residual(width)]), down=linears()[0])


def mixture(**extra):
    return Block(norm=nn.LayerNorm(4), ffns=nn.ModuleList([mlp(), mlp()]), **extra)


def normed():
    return nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))


SHAPES = {
    "blocks": (language_model, ["net.blocks.0", "net.blocks.1"]),
    "one block": (lambda: language_model(layers=1), ["net.blocks.0"]),
    "transformer": (
        lambda: nn.Transformer(4, 2, 2, 1, 4, batch_first=True),
        ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0"],
    ),
    "linears but not norms": (
        lambda: nn.Sequential(*linears(1), nn.LayerNorm(4), *linears(1), nn.LayerNorm(4)),
        ["0", "2"],
    ),
    "stages": (
        lambda: nn.Sequential(stage(2), stage(4)),
        ["0.blocks.0", "0.blocks.1", "1.blocks.0", "1.blocks.1"],
    ),
    "lists with no forward": (
        lambda: nn.ModuleList(nn.ModuleList([block(), mlp()]) for _ in range(2)),
        ["0.0", "0.1", "1.0", "1.1"],
    ),
    "hybrid": (lambda: nn.ModuleList([block(), Node(mixer=mlp()), block()]), ["0", "1", "2"]),
    "dictionary of blocks": (lambda: nn.ModuleDict({"0": block(), "1": block()}), ["0", "1"]),
    "dictionary of layers": (lambda: nn.ModuleDict(zip("ab", linears(), strict=True)), []),
    "experts in a block": (lambda: nn.ModuleList([mixture(), mixture()]), ["0", "1"]),
    "experts in unequal blocks": (
        lambda: nn.ModuleList(mixture(router=nn.Linear(4, n)) for n in (2, 3)),
        ["0", "1"],
    ),
    "experts at the top": (lambda: Node(experts=nn.ModuleList([mlp(), mlp()])), []),
    "routed list at the top": (
        lambda: Node(router=nn.Linear(4, 2), ffns=nn.ModuleList([mlp(), mlp()])),
        [],
    ),
    "parametrized": (lambda: Node(a=normed(), b=nn.Sequential(normed(), normed())), ["b.0", "b.1"]),
    "one block used thrice": (lambda: nn.ModuleList([block()] * 3), ["0"]),
    "no repeats": (lambda: Node(lstm=nn.LSTM(2, 2, 2), head=nn.Linear(2, 2)), []),
}


@pytest.mark.parametrize("name", SHAPES)
def test_auto_makes_a_unit_of_each_repeated_block(name):
    build, expected = SHAPES[name]
    assert units(build()) == ["", *expected]


@pytest.mark.parametrize("glob", ["net.blocks.*", "*.blocks", "net.blocks.?"])
def test_a_glob_names_its_outermost_callable_matches(glob):
    assert units(language_model(), units=glob) == ["", "net.blocks.0", "net.blocks.1"]


def test_a_parameter_belongs_to_the_innermost_unit_that_holds_all_its_names():
    model = language_model()
    first, second = model.net.blocks
    first.attn.out.bias = first.mlp.down.bias
    second.norm.weight = first.norm.weight
    plan = plan_of(model, units=["net.blocks.*", "*.mlp", "net.embed"])
    assert unit_of(plan, "net.blocks.0.mlp.up.weight") == "net.blocks.0.mlp"
    assert unit_of(plan, "net.blocks.0.mlp.down.bias") == "net.blocks.0"
    assert unit_of(plan, "net.blocks.1.norm.weight") == ""
    assert "net.embed" not in [unit.name for unit in plan.units]  # its one weight is the head's too


def test_checkpointing_and_compile_name_units_or_globs():
    plan = plan_of(language_model(), activation_checkpointing=True, compile="*.mlp*")
    assert plan.checkpointed == ("net.blocks.0", "net.blocks.1")
    assert plan.compiled == ("net.blocks.0.mlp", "net.blocks.1.mlp")


@pytest.mark.parametrize("key", ["units", "activation_checkpointing", "compile"])
def test_a_glob_that_matches_no_module_shows_near_names(key):
    message = refusal(language_model(), **{key: "net.block.*"})
    assert message.startswith(f"sharding.{key}: 'net.block.*' matches no module")
    assert "net.blocks" in message


def test_checkpointing_each_unit_is_refused_when_there_is_none():
    message = refusal(nn.Linear(2, 2), activation_checkpointing=True)
    assert message.startswith("sharding.activation_checkpointing: ")


@pytest.mark.parametrize(
    ("depth", "width", "units", "expected"),
    [(7, 8, "auto", 1), (13, 8, "auto", 3), (12, 724, "auto", 1), (12, 8, "blocks.*", 1)],
)
def test_only_many_small_automatic_units_are_merged(depth, width, units, expected):
    blocks = nn.ModuleList(
        Block(up=nn.Linear(width, 2 * width, device="meta")) for _ in range(depth)
    )
    plan = plan_of(Node(blocks=blocks), units=units, activation_checkpointing=True)
    assert len(plan.units[1].modules) == expected
    names = tuple(f"blocks.{number}" for number in range(depth))
    assert tuple(name for unit in plan.units[1:] for name in unit.modules) == names
    assert plan.checkpointed == names
