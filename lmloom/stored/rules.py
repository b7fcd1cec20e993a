"""What the trainer decides with no setting. A run keeps the rules that it started under, also after an upgrade."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The snapshot and each checkpoint hold these. They are no part of a checkpoint folder's key."""

    narrow_rows: bool = False
    """Rare long documents get rows of their own, and do not widen the rest. On under `max_length: auto`."""
    undo_overfitting: bool = True
    """Unless `keep_best` is set, the best step is exported where the last one is clearly worse."""
    widen_export: bool = True
    """The export is in fp32 where 16 bits would lose what was learnt."""
    keep_stored_head: bool = True
    """An output layer that differs from the embeddings stays, even if the config says that they are tied."""


# What a snapshot or a checkpoint in format version 1 was made under.
VERSION_1 = Rules(undo_overfitting=False, widen_export=False, keep_stored_head=False)
