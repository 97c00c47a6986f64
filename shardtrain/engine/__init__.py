"""One object for each sharded model: it applies a plan, and owns step, backward and optimizer."""
