"""Saving, loading and exporting checkpoints."""
