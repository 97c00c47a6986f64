"""Config to Plan: plain data, with no process group."""
