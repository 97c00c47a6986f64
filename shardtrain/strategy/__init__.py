"""The Lightning strategy and its callbacks."""
