"""What a model is measured by. A metric is a `Metric` in a file here, and a line in `METRICS`.

Figures, the gate, the report and the model card all go through this table, and know no metric by name.
"""

from lmloom.evaluation.metrics import likelihood
from lmloom.evaluation.metrics.metric import Metric

METRICS: dict[str, Metric] = {
    "perplexity": likelihood.PERPLEXITY,
    "bits_per_byte": likelihood.BITS_PER_BYTE,
    "word_perplexity": likelihood.WORD_PERPLEXITY,
    "token_accuracy": likelihood.TOKEN_ACCURACY,
}
DECIDING = "bits_per_byte"
"""The metric that the gate decides by."""
