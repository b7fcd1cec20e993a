"""Compares what the nodes have installed with what this machine has."""

from collections.abc import Callable, Sequence

from lmloom.base.errors import UserError
from lmloom.cluster.connection import Machine, call_on
from lmloom.params.schema import Params

_ALWAYS = ("torch", "transformers", "tokenizers", "accelerate", "peft", "safetensors", "numpy", "pyarrow")
_EXTRAS = ("deepspeed", "bitsandbytes")
Versions = dict[str, str | None]


def require_alike(machines: Sequence[Machine], params: Params) -> None:
    """Names each node whose libraries differ. A build for another device, such as `+cpu`, is no difference."""
    survey, names = _survey(), (*_ALWAYS, *_EXTRAS)
    is_used = {"deepspeed": params.train.strategy == "deepspeed", "bitsandbytes": bool(params.model.quantize)}
    ours, faults = survey(names), []
    for machine, theirs in call_on(machines, survey, names):
        differing = [
            f"{name} {theirs[name]} instead of {version}" if theirs[name] else f"no {name}"
            for name, version in ours.items()
            if version and theirs[name] != version and (theirs[name] or is_used.get(name, True))
        ]
        faults += [f"The node {machine.address} has {', and '.join(differing)}."] if differing else []
    if faults:
        raise UserError.quoting_nothing(
            f"cluster.ray: every node needs the same libraries as this machine. {' '.join(faults)} Install the same "
            "versions everywhere, and run again."
        )


def _survey() -> Callable[[Sequence[str]], Versions]:
    """Ray sends an inner function as code. So it also runs on a node that has another lmloom, or none."""

    def installed(names: Sequence[str]) -> "Versions":
        import hashlib
        import os
        from importlib import metadata, util
        from pathlib import Path

        found: dict[str, str | None] = dict.fromkeys(["lmloom", *names])
        for name in names:
            if known := next(iter(metadata.distributions(name=name)), None):
                found[name] = known.version.partition("+")[0]
        if (spec := util.find_spec("lmloom")) and spec.origin:  # Its code, since commits share a version number.
            top = Path(spec.origin).parent
            paths = (Path(place, file) for place, _, files in os.walk(top, followlinks=True) for file in files)
            sources = (each for each in paths if each.suffix == ".py" and top / "api" / "examples" not in each.parents)
            code = b"".join(map(Path.read_bytes, sorted(sources)))
            found["lmloom"] = f"code {hashlib.sha256(code).hexdigest()[:8]}"
        return found

    return installed
