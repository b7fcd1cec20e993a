"""The table of exporters, and the call that runs them on a checkpoint."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from lmloom.base import atomic
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.export import adapter, whole_model
from lmloom.trainer.export.saving import SavedModel, save
from lmloom.trainer.job import Start

# Each fills the empty folder of its name.
EXPORTERS: dict[str, Callable[[SavedModel, Path], None]] = {"adapter": adapter.write, "model": whole_model.write}


def export(
    start: Start, checkpoint: Checkpoint, output: Path, log: Callable[[str], None] = lambda _: None, ships: bool = True
) -> None:
    """Writes each exporter's folder under `output`. None appears unless all are complete."""
    tokens, scratch = Tokens.open(checkpoint.vocabulary), atomic.aside(output / "saved")
    atomic.remove(scratch)
    with ExitStack() as stack:
        stack.callback(atomic.remove, scratch)
        folders = {name: stack.enter_context(atomic.building(output / name)) for name in EXPORTERS}
        dtype = save(start, tokens, read_state(checkpoint)["weight"], scratch, log)
        for name, exporter in EXPORTERS.items():
            exporter(SavedModel(scratch, start, tokens, dtype, ships, folders), folders[name])
