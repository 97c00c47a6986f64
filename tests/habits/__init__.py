"""What people ordinarily do in a LightningModule."""

from tests.habits import reading, training, writing
from tests.habits.catalogue import HABITS, Plain

__all__ = ["HABITS", "Plain", "reading", "training", "writing"]
