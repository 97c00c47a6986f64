"""Errors that the user can mend. Each says where, what, and what to do."""


class ShardingError(RuntimeError):
    """Base of every error that the user can mend."""


class ConfigError(ShardingError):
    """The config is wrong. Every rank raises it alike, before any of them trains."""


class OutOfStepError(ShardingError):
    """Ranks took different paths through the code, or one never arrived."""
