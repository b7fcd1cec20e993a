"""How a step is spread over processes. The loop knows only `Strategy`."""

from lmloom.trainer.settings import TrainSettings
from lmloom.trainer.strategies.strategy import Strategy


def choose(settings: TrainSettings) -> Strategy:
    if settings.strategy == "deepspeed":
        from lmloom.trainer.strategies.zero import Zero

        return Zero(settings)
    from lmloom.trainer.strategies.replicated import Replicated

    return Replicated(settings)
