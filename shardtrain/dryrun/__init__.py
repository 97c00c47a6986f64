"""Checks a cluster job on one machine: its plan, its memory and its numbers."""
