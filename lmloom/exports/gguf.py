"""Exports a model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError
from lmloom.base.installed import require_extra
from lmloom.base.workspace import Workspace
from lmloom.exports import llama_cpp
from lmloom.params.export import UNQUANTIZED, ExportSettings
from lmloom.stored.stages import GGUF_FILE

_FILE = Path(GGUF_FILE).name
_TOKENIZER_CONFIG = "tokenizer_config.json"


class Gguf:
    def __init__(self, settings: ExportSettings, workspace: Workspace) -> None:
        self.label, self.is_quantized = f"GGUF {settings.quantize}", settings.quantize not in UNQUANTIZED
        self._type = settings.quantize
        self._checkout = workspace.resolve(settings.llama_cpp) if settings.llama_cpp else None

    def require_tools(self) -> None:
        missing = []
        for program in (llama_cpp.CONVERTER, llama_cpp.SERVER, *[llama_cpp.QUANTIZER] * self.is_quantized):
            try:
                llama_cpp.find(program, self._checkout)
            except UserError as error:
                missing.append(str(error))
        if missing:
            raise UserError.quoting_nothing("\n".join(missing))
        require_extra("sentencepiece", "gguf", "export.formats")  # For llama.cpp's converter.

    def try_out(self, model: Path) -> None:
        from lmloom.exports.modelfile import go_template
        from lmloom.tokenization.tokenizer import load_tokenizer

        go_template(tokenizer := load_tokenizer(model))
        with _staged(model, tokenizer, None) as staged:
            llama_cpp.convert(staged, staged.with_name(_FILE), ["--vocab-only"], self._checkout)

    def write(self, model: Path, folder: Path, row_length: int) -> None:
        from lmloom.exports.modelfile import modelfile
        from lmloom.tokenization.tokenizer import load_tokenizer

        tokenizer, generation = load_tokenizer(model), json.loads((model / "generation_config.json").read_bytes())
        (folder / "Modelfile").write_text(modelfile(_FILE, tokenizer, generation, row_length), encoding="utf-8")
        with _staged(model, tokenizer, folder) as staged:
            if self.is_quantized:
                llama_cpp.convert(staged, whole := staged.with_name(_FILE), ["--outtype", "f16"], self._checkout)
                llama_cpp.quantize(whole, folder / _FILE, self._type, self._checkout)
            else:
                llama_cpp.convert(staged, folder / _FILE, ["--outtype", self._type.lower()], self._checkout)

    def serving(self, folder: Path, length: int) -> AbstractContextManager[llama_cpp.LocalServer]:
        return llama_cpp.running_server(folder / _FILE, length, self._checkout)


@contextmanager
def _staged(model: Path, tokenizer: Any, scratch: Path | None) -> Iterator[Path]:
    """Links to the model's files, in a folder whose name is always the same, since the converter stores that name.

    llama.cpp does not read the generation config. It stops at the EOS token, and at some others that it knows by
    name. So here the EOS token is the one that ends an answer.
    """
    from lmloom.tokenization.encoder import Encoder

    stop = Encoder(tokenizer).chat().probed.last_stop if tokenizer.chat_template else None
    with tempfile.TemporaryDirectory(prefix="lmloom-gguf-", dir=scratch) as parent:
        (staged := Path(parent).resolve() / "model").mkdir()
        for path in model.resolve().iterdir():
            if path.name == _TOKENIZER_CONFIG and stop not in (None, tokenizer.eos_token):
                (staged / path.name).write_text(json.dumps(json.loads(path.read_bytes()) | {"eos_token": stop}))
            else:
                (staged / path.name).symlink_to(path)
        yield staged
