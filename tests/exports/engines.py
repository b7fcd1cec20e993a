"""llama.cpp and Ollama for tests, and a tiny model that llama.cpp's converter takes."""

import json
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from lmloom.base.processes import free_port
from lmloom.exports.llama_cpp import CONVERTER, QUANTIZER, SERVER
from tests import samples
from tests.projects import wait_until
from tests.servers import listens, unavailable

# llama.cpp does not know this end token by its name.
TEMPLATE = "{{ bos_token }}" + samples.CHATML.replace("<|im_end|>", "<|done|>")


def require(*programs):
    for program in programs or (CONVERTER, QUANTIZER, SERVER):
        if not shutil.which(program):
            unavailable(f"{program} is not installed. Put it on PATH, or install micromamba for scripts/test.")


def save_model(folder):
    """A Llama that reads single characters. The converter takes a new tokenizer only in SentencePiece's style."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    from lmloom.trainer.model.loading import save_pretrained

    special = ["</s>", "<s>", "<unk>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({each: at for at, each in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([*special, "<|im_start|>", "<|done|>"])
    roles = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **roles)
    tokenizer.save_pretrained(folder)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_prefix_space": False}))
    save_pretrained(samples.model("llama", vocab_size=len(tokenizer), max_position_embeddings=768), folder)
    return folder


class Ollama:
    def __init__(self, port, environment):
        self.port, self.url, self._environment = port, f"http://127.0.0.1:{port}/v1", environment

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, **more):
        """Asks with the Modelfile's own parameters. The OpenAI endpoint would replace its temperature."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            request = {"model": name, "messages": messages, "stream": False, **more}
            connection.request("POST", "/api/chat", json.dumps(request))
            return json.load(connection.getresponse())


@contextmanager
def running_ollama(home):
    """On loopback, with its cloud off and a home of its own."""
    port, inherited = (
        free_port(),
        {name: os.environ[name] for name in ("PATH", "OMP_NUM_THREADS") if name in os.environ},
    )
    environment = inherited | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], env=environment, **quiet) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None)
            assert process.poll() is None, "Ollama did not start"
            yield Ollama(port, environment)
        finally:
            process.terminate()
