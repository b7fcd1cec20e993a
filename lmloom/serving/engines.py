"""The programs that run a model. Each is a subclass of `Engine`, and a line in `ENGINES`.

An engine listens on loopback and has one model. It never gets a client's `model`, nor any other field unread.
"""

import json
import os
import shutil
from pathlib import Path
from typing import ClassVar, NamedTuple

from lmloom.base import remote_code
from lmloom.base.errors import UserError
from lmloom.base.processes import LOOPBACK, python_module
from lmloom.base.workspace import Workspace
from lmloom.exports import llama_cpp
from lmloom.params.schema import Params
from lmloom.serving import spelling
from lmloom.serving.prompts import EncodedPrompt
from lmloom.serving.replies import Piece
from lmloom.serving.requests import Generation, Refusal
from lmloom.stored.served import Json
from lmloom.stored.stages import GGUF_FILE

ENVIRONMENT = {
    **{"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"},
    **{"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK},
}
_OPTIONAL = ("frequency_penalty", "presence_penalty", "response_format")


class Files(NamedTuple):
    version: Path
    model: Path
    """The whole model, with any adapter merged in."""


class Engine:
    lacks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Params, workspace: Workspace) -> None:
        self.name, self._params, self._workspace = params.serve.engine, params, workspace

    def prepared(self, files: Files, scratch: Path) -> Files:
        """Returns the files to start with. `scratch` is an empty folder that lasts as long as the engine."""
        return files

    def command(self, files: Files, port: int) -> list[str]:
        """The address comes after the user's arguments, so that these cannot change it."""
        return [*self._command(files), *self._params.serve.arguments, "--host", LOOPBACK, "--port", str(port)]

    def request(self, prompt: EncodedPrompt, asked: Generation) -> Json:
        """Returns the body of the request to the engine's `/v1/completions`. Raises `Refusal`."""
        for name in (each for each in self.lacks if getattr(asked, each) is not None):
            fix = "Leave it out, or set serve.engine to llama-server or vllm"
            raise Refusal(f"`{name}`: the engine `{self.name}` does not support this option. {fix}.", name)
        # Evaluation has judged the greedy answers, so those are the default.
        temperature = float(asked.top_p is not None) if asked.temperature is None else asked.temperature
        body = asked.model_dump(include={"seed", "logit_bias", *_OPTIONAL[:2]}, exclude_none=True)
        body |= {"max_tokens": prompt.max_tokens, "temperature": temperature, "top_p": asked.top_p or 1.0}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if asked.stream else {}
        return self._request(prompt, asked, body)

    def _command(self, files: Files) -> list[str]:
        raise NotImplementedError

    def _request(self, prompt: EncodedPrompt, asked: Generation, body: Json) -> Json:
        raise NotImplementedError


class _Transformers(Engine):
    lacks = _OPTIONAL  # It takes `frequency_penalty` for another kind of penalty.

    def prepared(self, files: Files, scratch: Path) -> Files:
        spelling.link_with_reader(files.model, scratch)
        return files._replace(model=scratch)

    def _command(self, files: Files) -> list[str]:
        return [*python_module("transformers.cli.transformers", "serve", str(files.model)), *_trust()]

    def _request(self, prompt: EncodedPrompt, asked: Generation, body: Json) -> Json:
        """Its chat route parses the answers of Qwen and Gemma 4, as if each had its base's template."""
        config: Json = {"repetition_penalty": 1.0}
        config |= {"do_sample": True, "top_k": 0} if body["temperature"] else {}  # Or a temperature has no effect.
        if biases := body.pop("logit_bias", None):  # This route would ignore the field.
            config["sequence_bias"] = [[[int(token)], bias] for token, bias in biases.items()]
        body |= {"stop": asked.stops} if asked.stops else {}
        body["generation_config"] = json.dumps(config)
        return body | {"prompt": spelling.spelt(prompt.tokens)}


class _LlamaServer(Engine):
    def _command(self, files: Files) -> list[str]:
        if not (gguf := files.version / GGUF_FILE).exists():
            raise UserError.quoting_nothing(
                "serve.engine: llama-server needs a GGUF file, and this version has none. Train a version with "
                "`export: {formats: [gguf]}`, or use the engine `transformers`."
            )
        clone = self._params.export.llama_cpp
        command = llama_cpp.server_command(gguf, self._workspace.resolve(clone) if clone else None)
        unset = [f"-u{name}" for name in os.environ.keys() - llama_cpp.server_environment().keys()]
        return ["env", *unset, *command, "--special"]

    def _request(self, prompt: EncodedPrompt, asked: Generation, body: Json) -> Json:
        body |= {"json_schema": asked.json_schema} if asked.response_format else {}
        body |= {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0}
        return body | {"prompt": prompt.ids, "stop": [*asked.stops, *prompt.end_tokens]}


class _Vllm(Engine):
    """Written from vLLM's documentation. It has never run."""

    _MODEL = "production"

    def _command(self, files: Files) -> list[str]:
        given = self._params.serve.vllm
        if not (program := shutil.which(self._workspace.resolve(given) if "/" in given else given)):
            raise UserError.quoting_nothing(
                f"serve.vllm: there is no program `{given}`. Install vLLM in an environment of its own, and give the "
                "path of that environment's bin/vllm in this key."
            )
        options = ["--served-model-name", self._MODEL, "--generation-config", "vllm", *_trust()]
        # During a switch, two versions share the GPU.
        return [str(program), "serve", str(files.model), *options, "--gpu-memory-utilization", "0.45"]

    def _request(self, prompt: EncodedPrompt, asked: Generation, body: Json) -> Json:
        if asked.response_format:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": asked.json_schema}}
        body |= {"model": self._MODEL, "skip_special_tokens": False, "spaces_between_special_tokens": False}
        return body | {"prompt": prompt.ids, "stop": [*asked.stops, *prompt.end_tokens]}


def _trust() -> list[str]:
    return ["--trust-remote-code"] if remote_code.is_trusted() else []


ENGINES: dict[str, type[Engine]] = {"transformers": _Transformers, "llama-server": _LlamaServer, "vllm": _Vllm}


def piece_of(reply: Json) -> Piece:
    """Reads an engine's response, or one event of its stream."""
    choice: Json = next(iter(reply.get("choices") or ()), {})
    tokens = (reply.get("usage") or {}).get("completion_tokens")
    return Piece(choice.get("text") or "", finish_reason=choice.get("finish_reason"), tokens=tokens)
