"""One module knows Lightning's private names, and each of them is still there."""

import ast
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import lightning
import lightning.pytorch
import pytest
import pytorch_lightning
import torchmetrics
from torch import nn

import shardtrain
from shardtrain.strategy import internals, packages

INTERNALS = Path(internals.__file__)
ATTRIBUTES = [one for one in vars(internals).values() if isinstance(one, internals.Attribute)]
both_packages = pytest.mark.parametrize(
    "package", [lightning.pytorch, pytorch_lightning], ids=lambda package: package.__name__
)


def instance_of(owner, package):
    trainer = package.Trainer(accelerator="cpu", devices=1, strategy="ddp", logger=False)
    trainer.training = True
    arguments = {"CombinedLoader": [[[0]]], "DistributedSamplerWrapper": [[0], 1, 0]}
    made = {"_EvaluationLoop": trainer.validate_loop, "Metric": torchmetrics.SumMetric()}
    if owner.__name__ in made:
        return made[owner.__name__]
    if owner.__name__ == "Trainer" or not isinstance(owner, type):
        return trainer
    return packages.matching(owner, package)(*arguments.get(owner.__name__, []))


@both_packages
def test_every_private_attribute_is_where_we_look_for_it(package):
    instances = {owner: instance_of(owner, package) for owner in {a.owner for a in ATTRIBUTES}}
    moved = []
    for attribute in ATTRIBUTES:
        try:
            value = attribute.get(instances[attribute.owner])
            assert callable(value) or not isinstance(attribute, internals.Method)
        except (AttributeError, AssertionError):
            moved.append(f"{attribute.owner.__name__}.{attribute.path}")
    assert not moved, f"Lightning has moved {', '.join(moved)}"


def names_along(kind, package):
    """The private ones that the class's bases from this package define, or use on themselves."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith(package)]
    source = "".join(map(inspect.getsource, bases))
    return set(re.findall(r"(?:def |self\.|super\(\)\.)(_[a-z]\w*)", source))


def descendants(kind):
    return {kind}.union(*map(descendants, type.__subclasses__(kind)))


def test_the_private_names_that_we_inherit_are_listed_and_still_there():
    bases = lightning.pytorch.strategies.Strategy, lightning.fabric.strategies.Strategy
    inherited = set()
    for kind in set().union(*map(descendants, (*bases, internals.ScriptLauncher))):
        is_named = getattr(sys.modules[kind.__module__], kind.__name__, None) is kind
        if not (is_named and kind.__module__.startswith("shardtrain.")):
            continue  # Lightning's, a test's, or made for pytorch_lightning
        ours, theirs = (names_along(kind, top) for top in ("shardtrain.", "lightning."))
        inherited |= ours & theirs
    assert inherited == internals.INHERITED


def test_a_name_that_has_moved_cannot_be_set():
    with pytest.raises(AttributeError, match="_gone"):
        internals.Attribute(nn.Module, "_gone").set(nn.Module(), 1)


@cache
def private_names_of_lightning():
    """All that it defines or assigns, less those of modules, state dicts and named tuples."""
    definition = re.compile(r"(?:def |class |self\.|^)(_[A-Za-z]\w*)", re.MULTILINE)
    files = Path(lightning.__file__).parent.rglob("*.py")
    names = {name for file in files for name in definition.findall(file.read_text())}
    return names - {*dir(nn.Module()), "_metadata", "_replace"}


def private_uses(source):
    """Imports, attributes of other objects than `self`, and names handed to `patched` and such."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and re.match(
            r"(pytorch_)?lightning", node.module or ""
        ):
            found += [alias.name for alias in node.names if alias.name.startswith("_")]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            found += {node.attr} & private_names_of_lightning()
            found += re.findall(r"^_[A-Z]\w*__\w+", node.attr)  # a mangled name
        elif isinstance(node, ast.Call):
            texts = {one.value for one in node.args if isinstance(one, ast.Constant)}
            found += (texts | {one.arg for one in node.keywords}) & private_names_of_lightning()
    return found


@pytest.mark.parametrize(
    "line",
    [
        "from lightning.fabric.utilities.types import _PATH",
        "trainer.fit_loop._data_fetcher",
        "patched(data_connector, '_InfiniteBarrier', None)",
        "callback._ModelCheckpoint__resolve_ckpt_dir(trainer)",
    ],
)
def test_the_search_for_private_names_finds_them(line):
    assert private_uses(line)


def test_no_other_module_uses_a_private_name():
    """Import-linter keeps the layers below these from importing Lightning at all."""
    root = Path(shardtrain.__file__).parent
    files = [
        f for layer in ("cli", "tasks", "dryrun", "strategy") for f in (root / layer).rglob("*.py")
    ]
    uses = {str(f.relative_to(root)): private_uses(f.read_text()) for f in files if f != INTERNALS}
    assert not {file: names for file, names in uses.items() if names}
