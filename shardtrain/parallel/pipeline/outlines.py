"""What a block returns, learnt from its stage, since some cannot run on fake tensors."""

from shardtrain.parallel.pipeline import forms
from shardtrain.parallel.pipeline.forms import Form, Shape
from shardtrain.trees import Tree

Shapes = tuple[Shape, ...]


class Outlines:
    """What one block has returned for one kind of arguments, by their shapes.

    Once it has twice returned its inputs' shapes, it is expected to for any. Until then, each new
    shape makes all stages wait for the block.
    """

    def __init__(self) -> None:
        self._known: dict[Shapes, Tree] = {}
        self._rule: tuple[Tree, list[int | None]] | None = None

    def get(self, shapes: Shapes) -> Tree:
        if shapes in self._known or self._rule is None:
            return self._known.get(shapes)
        outline, inputs = self._rule[0], iter(self._rule[1])

        def reshaped(form: Form) -> Form:
            return form if (n := next(inputs)) is None else form._replace(shape=shapes[n])

        return forms.mapped(outline, Form, reshaped)

    def add(self, shapes: Shapes, outline: Tree) -> None:
        earlier = next(iter(self._known.items()), None)
        self._known[shapes] = outline
        if earlier is None or _without_shapes(earlier[1]) != _without_shapes(outline):
            return
        changes = list(zip(earlier[0], shapes, strict=True))
        inputs: list[int | None] = []
        for old, new in zip(forms.forms_in(earlier[1]), forms.forms_in(outline), strict=True):
            if old.shape == new.shape == ():
                inputs.append(None)
            elif old.shape != new.shape and (old.shape, new.shape) in changes:
                inputs.append(changes.index((old.shape, new.shape)))
            else:
                return
        self._rule = outline, inputs


def _without_shapes(outline: Tree) -> Tree:
    return forms.mapped(outline, Form, lambda form: form._replace(shape=()))
