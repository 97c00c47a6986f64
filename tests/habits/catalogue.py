"""Each habit is a module's maker, a batch's maker and Trainer arguments."""

from tests.models import Block, Stack, squared, vectors
from tests.training import Task

HABITS = {}


def habit(make=None, *, batch=vectors, **arguments):
    def add(make):
        HABITS[make.__name__] = (make, batch, arguments)
        return make

    return add(make) if make else add


class Plain(Task):
    block = Block

    def __init__(self):
        super().__init__(Stack(self.block), squared)

    def step_loss(self, batch):
        return squared(self.net, batch)


def with_block(block, **arguments):
    def make():
        return Task(Stack(block), squared)

    make.__name__ = block.__name__
    habit(make, **arguments)
    return block
