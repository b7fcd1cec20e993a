"""Reads a team's Accelerate YAML file into the `train` settings, through Accelerate's own loader.

As with a DeepSpeed JSON, a value in the file replaces a default of ours, and a value that differs from one that the
user has set in params is an error. Nothing in the file changes the global batch.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError, did_you_mean, first_line
from lmloom.params.load import apply, named_text, parse, validated, value_at
from lmloom.params.schema import Params
from lmloom.params.validate import dotted

_STRATEGIES = {"NO": None, "MULTI_GPU": "ddp", "MULTI_CPU": "ddp", "FSDP": "fsdp", "DEEPSPEED": "deepspeed"}
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_OFFLOADS = {"cpu": True, "none": False}
_DEEPSPEED_KEYS = (
    *("zero_stage", "offload_optimizer_device", "offload_param_device", "gradient_clipping"),
    *("gradient_accumulation_steps", "deepspeed_config_file"),
)
_FSDP_KEYS = (
    *("fsdp_sharding_strategy", "fsdp_reshard_after_forward", "fsdp_activation_checkpointing"),
    "fsdp_offload_params",
)
_NOT_SHARDED, _FULLY_SHARDED = ("no_shard", "3"), ("full_shard", "1", "true")
_Value = tuple[str, str, Any]
"""A setting that the file decides: its key in the file, its key in `train`, and its value."""


def with_accelerate(
    params: Params, raw: dict[str, Any], path: Path, *, params_win: bool
) -> tuple[Params, dict[str, Any], list[str]]:
    """Returns `params` and `raw` with the file's values, and notes on what lmloom does in another way than it asks.

    `raw` shows which keys the user has set. `params_win` is for a reproduction, which sets the processes and the
    strategy that really ran.
    """
    place = f"train.accelerate: {params.train.accelerate}"
    config, taken, conflicts = _read(path, place), dict[str, tuple[str, Any]](), []
    for theirs, ours, value in _values(config, place):
        is_same = {f"train.{ours}": value_at(raw, f"train.{ours}") in (None, "auto", value)}
        if ours == "precision":
            is_same["model.dtype"] = params.model.dtype in ("auto", "fp32", value)
        conflicts += [
            f"{theirs} is {_shown(value_at(config, theirs))}, and params.yaml has {key}: {_shown(value_at(raw, key))}"
            for key, same in is_same.items()
            if not same
        ]
        if all(is_same.values()):
            taken[f"train.{ours}"] = theirs, value
    if conflicts and not params_win:
        raise UserError(f"{place}: {'; '.join(conflicts)}. Change the file, or remove the key from params.")
    merged = dict(raw)
    apply(merged, {key: value for key, (_, value) in taken.items()})
    params = validated(merged, lambda key: f"{place}: {taken[dotted(key)][0]}" if dotted(key) in taken else place)
    return params, merged, [f"{place}: {note}" for note in _notes(config, params)]


def deepspeed_file_in(path: Path) -> list[str]:
    """The DeepSpeed JSON that the file names, if any. `with_accelerate` reports what is wrong with the file."""
    with suppress(UserError):
        return [str(value) for _, ours, value in _values(_read(path, ""), "") if ours == "deepspeed.config"]
    return []


def _read(path: Path, place: str) -> dict[str, Any]:
    """Returns what Accelerate makes of the file, with its defaults filled in."""
    text = named_text(path, place, errors="replace")
    # Accelerate's loader takes the last of two equal keys, and gives no line for a mistake.
    if not isinstance(plain := parse(text, place), dict) or not all(isinstance(key, str) for key in plain):
        raise UserError(f"{place}: expected the keys that `accelerate config` writes, such as `distributed_type`.")
    _choice(plain, "compute_environment", {"LOCAL_MACHINE": None}, place, is_exact=True)
    _choice(plain, "distributed_type", _STRATEGIES, place, is_exact=True)
    from accelerate.commands.config.config_args import ClusterConfig, load_config_from_file

    known = [*ClusterConfig.__dataclass_fields__, "fp16", "dynamo_backend"]
    for key in sorted(plain.keys() - known):
        raise UserError(f"{place}: {key}: Accelerate does not know this key. {did_you_mean(key, known)}")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as copy:  # The loader reads only UTF-8.
        copy.write(text)
        copy.flush()
        try:
            config = load_config_from_file(copy.name).to_dict()
        except Exception as error:  # PyYAML's, and Accelerate's own of several kinds.
            raise UserError(f"{place}: Accelerate refuses it: {first_line(error)} Correct that.") from None
    for section, keys in (
        ("deepspeed_config", _DEEPSPEED_KEYS),
        ("fsdp_config", _FSDP_KEYS),
        ("parallelism_config", ()),
    ):
        if not isinstance(config.setdefault(section, {}), dict):
            raise UserError(f"{place}: {section}: expected a mapping with keys. Correct it.")
        for key in config[section].keys() - set(keys):  # Accelerate passes over such a key.
            if near := get_close_matches(str(key).lower(), keys, n=1, cutoff=0.9):
                raise UserError(f"{place}: {section}.{key}: unknown key. Did you mean `{near[0]}`?")
    return config


def _values(config: dict[str, Any], place: str) -> Iterator[_Value]:
    for key, size in config["parallelism_config"].items():
        if str(key).endswith(("_tp_size", "_cp_size", "_sp_size")) and size not in (None, 1):
            raise UserError(f"{place}: parallelism_config.{key}: lmloom divides only the batch. Remove this key.")
    yield from _processes(config, place)
    if precision := _choice(config, "mixed_precision", _PRECISIONS, place):
        yield "mixed_precision", "precision", precision
    strategy = _choice(config, "distributed_type", _STRATEGIES, place)
    if strategy == "fsdp":
        strategy = "ddp" if _sharding(config) in _NOT_SHARDED else strategy
        if _word(config, "fsdp_config.fsdp_activation_checkpointing") == "true":
            yield "fsdp_config.fsdp_activation_checkpointing", "gradient_checkpointing", True
    elif strategy == "deepspeed":
        yield from _deepspeed(config, place)
    if strategy:
        yield "distributed_type", "strategy", strategy


def _processes(config: dict[str, Any], place: str) -> Iterator[_Value]:
    """Accelerate counts the processes of all machines together, and writes -1 where it has no count."""
    total, machines = config.get("num_processes", -1), config.get("num_machines", 1)
    for key, count in (("num_processes", 1 if total == -1 else total), ("num_machines", machines)):
        if type(count) is not int or count < 1:
            raise UserError(f"{place}: {key} is {_shown(count)}. Give a whole number from 1.")
    if total != -1:
        if total % machines:
            raise UserError(f"{place}: num_processes is {total}. Give a multiple of num_machines, which is {machines}.")
        yield "num_processes", "processes_per_node", total // machines
    yield "num_machines", "nodes", machines
    if machines > 1 and (host := config.get("main_process_ip")):
        port = config.get("main_process_port")
        yield "main_process_ip", "rendezvous", f"{host}:{port}" if port else str(host)


def _deepspeed(config: dict[str, Any], place: str) -> Iterator[_Value]:
    section = {key: value for key, value in config["deepspeed_config"].items() if value not in (None, "auto")}
    plain = {"zero_stage": "deepspeed.stage", "deepspeed_config_file": "deepspeed.config"}
    for theirs, ours in (plain | {"gradient_clipping": "max_grad_norm"}).items():
        if theirs in section and str(section[theirs]).lower() != "none":
            yield f"deepspeed_config.{theirs}", ours, section[theirs]
    offloads = {"offload_optimizer_device": "deepspeed.offload_optimizer"}
    if section.get("zero_stage") == 3:  # Under any other stage, DeepSpeed passes over this key.
        offloads["offload_param_device"] = "deepspeed.offload_params"
    for theirs, ours in offloads.items():
        if theirs in section:
            yield (key := f"deepspeed_config.{theirs}"), ours, _choice(config, key, _OFFLOADS, place)


def _notes(config: dict[str, Any], params: Params) -> Iterator[str]:
    if _word(config, "gpu_ids") not in (None, "all"):
        yield "lmloom does not read gpu_ids. To choose the GPUs, set CUDA_VISIBLE_DEVICES."
    steps = _word(config, "deepspeed_config.gradient_accumulation_steps")
    if params.train.strategy == "deepspeed" and steps not in (None, "auto", "1"):
        yield "lmloom does not read gradient_accumulation_steps. train.global_batch_size sets the rows in a step."
    if params.train.strategy == "fsdp" and _sharding(config) not in _FULLY_SHARDED:
        yield "lmloom's FSDP always shards fully. The result is the same."
    if params.train.strategy == "fsdp" and _word(config, "fsdp_config.fsdp_offload_params") == "true":
        yield "lmloom's FSDP does not offload. To keep the weights in CPU memory, use DeepSpeed."


def _sharding(config: dict[str, Any]) -> str:
    """FSDP 1 has a name or a number under either key, and FSDP 2 has true or false under the second."""
    words = (_word(config, f"fsdp_config.{key}") for key in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward"))
    return next(filter(None, words), "true")


def _choice(config: dict[str, Any], key: str, meanings: Mapping[str, Any], place: str, is_exact: bool = False) -> Any:
    """What the key's value means, or None if the key is absent. With `is_exact`, letter case counts."""
    if (value := value_at(config, key)) is None:
        return None
    word = "no" if value is False else str(value)  # To PyYAML, a `no` without quotes is false.
    for name, meaning in meanings.items():
        if name == word or (name.lower() == word.lower() and (value is False or not is_exact)):
            return meaning
    raise UserError(f"{place}: {key} is {_shown(value)}, and lmloom supports {', '.join(meanings)}. Use one of those.")


def _word(config: dict[str, Any], key: str) -> str | None:
    return None if (value := value_at(config, key)) is None else str(value).lower()


def _shown(value: Any) -> str:
    return "no" if value is False else "true" if value is True else str(value)[:100]
