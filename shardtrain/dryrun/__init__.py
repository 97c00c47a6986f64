"""Checks of a job in one process, and their report."""
