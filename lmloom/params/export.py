"""The keys under `export`: the files that a version has beside the folder that transformers loads."""

from dataclasses import dataclass
from typing import Literal

from lmloom.base.errors import did_you_mean
from lmloom.base.settings import SettingError, setting

UNQUANTIZED = ("F16", "BF16")
# Those of llama-quantize's types that need no importance matrix.
_TYPES = (*UNQUANTIZED, "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q2_K")


@dataclass(kw_only=True)
class ExportSettings:
    formats: list[Literal["gguf"]] = setting(
        list,
        "The formats to add to each version. `gguf` adds a file for llama.cpp, and a Modelfile for Ollama. Changing "
        "this section reruns the evaluate stage, but not the training.",
    )
    quantize: str = setting("F16", f"The type of the GGUF file's weights: {', '.join(f'`{each}`' for each in _TYPES)}.")
    llama_cpp: str | None = setting(
        None,
        "The folder of your clone of llama.cpp. lmloom looks for the converter and the programs in this folder, in its "
        "`build/bin`, and then on the PATH.",
        operational=True,
        min_length=1,
    )

    def __post_init__(self) -> None:
        self.formats, self.quantize = sorted(set(self.formats)), self.quantize.upper()
        if self.quantize not in _TYPES:
            raise SettingError(f"there is no such type. {did_you_mean(self.quantize, _TYPES)}", "quantize")
        if self.quantize != "F16" and not self.formats:
            raise SettingError("this key applies to a GGUF file. Add `formats: [gguf]` beside it.", "quantize")
