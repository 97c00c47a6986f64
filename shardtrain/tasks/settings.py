"""A check that the built-in models and data share."""

from shardtrain.plan.values import wrong


def require_at_least(least: int, section: str, **settings: float) -> None:
    for name, value in settings.items():
        if not value >= least:
            raise wrong(f"{section}.{name}", value, f"{least} or more")
