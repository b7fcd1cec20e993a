"""The results of the stages, as `artifacts/metrics/STAGE.json` and a version's manifest hold them."""

from typing import NotRequired, TypedDict

Counts = dict[str, int]
AnswerFigures = dict[str, float]
"""`records`, and the mean of each metric under its name."""


class IngestMetrics(TypedDict):
    """Every record that was read is kept, filtered, a duplicate or rejected, and each kept one is in a split."""

    read: int
    kept: int
    filtered: int
    duplicate: int
    rejected: int
    train: int
    validation: int
    test: int
    near_duplicates: int
    """Of the test and validation records: those that nearly copy or begin a train record, and are not judged on."""
    secrets: int
    email_addresses: int
    phone_numbers: int
    """These two are still in the records. Secrets have been replaced."""
    sources: dict[str, Counts]
    """The same counts for each source."""


class ReplayFigures(TypedDict):
    """What a retraining with `retrain.replay` has taken of the train split."""

    version: int
    """The version to which the new records are new."""
    new_records: int
    new_tokens: int
    old_records: int
    old_tokens: int
    left_out: int
    """The old records that are not in the sample."""


class TokenizeMetrics(TypedDict):
    max_length: int
    vocab_size: int
    train: Counts
    validation: Counts
    replay: NotRequired[ReplayFigures]


class TrainMetrics(TypedDict):
    """The content of `metrics/train.json`. The validation's figures are the exported step's."""

    steps: int
    input_tokens: int
    computed_tokens: NotRequired[int]
    """Those that went through the model. `input_tokens` and the speed count every document in full."""
    tokens_per_second: float
    validation_loss: float | None
    validation_perplexity: float | None
    validation_token_accuracy: float | None
    exported_step: int
    blend: NotRequired[float]
    """Only if the model takes less than all of what training changed. The validation saw the model before that."""
    resumed_from_step: int
    epochs: dict[str, float]
    strategy: str
    processes: int
    threads: int
    device: str
    precision: str
    global_batch_size: int
    row_length: int
    micro_batch_size: int
    gradient_checkpointing: NotRequired[bool]
    peak_gpu_bytes: NotRequired[int]
    rules: NotRequired[dict[str, bool]]
    """Those that the run was trained under. An earlier release gave them only if they were not the snapshot's."""
    run_id: str


class ScoringProtocol(TypedDict):
    """All that a figure depends on beside the weights."""

    method: str
    window: int
    stride: int
    precision: str
    """`fp32` or `bf16`, or `tf32` where a GPU has multiplied fp32 matrices in TF32."""
    turns: str
    add_eos: bool
    bos: bool
    tokenizer: str
    data: NotRequired[str]


class Figures(TypedDict):
    """A model's figures on some documents. Each metric stands under its name, and is None if it has no value."""

    perplexity: float | None
    scored_tokens: int
    documents: int
    answers: NotRequired[AnswerFigures]
    preference: NotRequired[float]


class ModelFigures(Figures):
    sources: dict[str, Figures]
    protocol: ScoringProtocol


class ExportFigures(TypedDict):
    """Of the files of one format in `export.formats`."""

    label: str
    bytes: int
    is_quantized: bool
    answers: NotRequired[AnswerFigures]
    sources: dict[str, dict[str, AnswerFigures]]
    """Each source's `answers`."""
    agreement: NotRequired[float]
    """The share of the answers that are the model's own, word for word."""


class EvaluateMetrics(ModelFigures):
    base: ModelFigures | None
    exports: NotRequired[dict[str, ExportFigures]]


class StageMetrics(TypedDict):
    ingest: IngestMetrics
    tokenize: TokenizeMetrics
    train: TrainMetrics
    evaluate: EvaluateMetrics
