"""What a metric is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Metric:
    label: str
    format: str
    per_record: Callable[[pa.Table], Arrays]
    """Each record's score and its weight, from a model's table of scores."""
    figure: Callable[[float], float] = float
    """From the sum of the scores over the sum of the weights to the figure that is shown."""
    losses: Callable[[pa.Table, pa.Table], Arrays] | None = None
    """What each record costs a new model and its baseline, where less is better. The gate needs this to decide."""
