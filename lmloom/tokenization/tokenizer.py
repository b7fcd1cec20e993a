"""Loads, trains and changes a tokenizer."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmloom.base import remote_code
from lmloom.base.errors import UnusableTokenizer, UserError, first_line
from lmloom.base.events import Say
from lmloom.data.conversations import answer_text
from lmloom.data.records import Record
from lmloom.params.schema import TokenizeSettings
from lmloom.stored.stages import VOCABULARY_FILES
from lmloom.tokenization.encoder import Encoder, adds_bos
from lmloom.tokenization.templates import any_of, built_in

_END_OF_TEXT = "<|endoftext|>"
# What transformers copies into its own settings from the truncation and padding in a tokenizer.json.
_LIMIT_SETTINGS = ("max_length", "stride", "truncation_strategy", "pad_to_multiple_of")
_USUAL_NAMES = {
    "eos_token": (_END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"),
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "[CLS]"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>"),
    "unk_token": ("<unk>", "[UNK]"),
}
# How turn markers are spelt: `<|im_end|>`, DeepSeek's with wide bars, `<end_of_turn>` and `<turn|>`.
_MARKER = re.compile(r"<\|[\w:-]+\|?>|<\w+\|>|<\uff5c[^\s<>]+\uff5c>|<(?:start|end)_of_\w+>")


def load_tokenizer(folder: Path, key: str = "model.base") -> Any:
    """Loads a folder's tokenizer. If it has no BOS or EOS, as BERT's has not, its CLS and SEP stand for them."""
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("config.json", "tokenizer_config.json")):
        for name in ("tokenizer.json", "vocab.json", "vocab.txt"):
            if (folder / name).exists():
                return tokenizer_from_files(folder / name, folder / "merges.txt")
    fix = "Use a model that is saved with its tokenizer, or name a tokenizer in tokenize.tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code.is_trusted())
    except Exception as error:  # Each tokenizer class raises its own kind.
        if type(error) is ValueError and not remote_code.is_trusted() and _names_own_code(folder):
            raise UserError(f"{key}: {folder} comes with Python code of its own. {remote_code.FIX}") from error
        raise UnusableTokenizer(f"{key}: the tokenizer in {folder} does not load: {first_line(error)} {fix}") from error
    tokenizer.init_kwargs.pop("local_files_only", None)  # It would be saved, and HF_HUB_OFFLINE decides it.
    # Without its files, transformers makes a tokenizer of special tokens alone, and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise UnusableTokenizer(f"{key}: {folder} holds no tokenizer. {fix}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnusableTokenizer(
            f"{key}: {type(tokenizer).__name__} is written in Python and gives no character offsets, which lmloom "
            "needs to find the tokens to train on. In tokenize.tokenizer, name a tokenizer that has a tokenizer.json."
        )
    if tokenizer.eos_token is None and tokenizer.sep_token:
        tokenizer = _rebuilt(
            tokenizer, eos_token=tokenizer.sep_token, bos_token=tokenizer.bos_token or tokenizer.cls_token
        )
        _set_bos(tokenizer, adds_bos(tokenizer))
    return tokenizer


def _names_own_code(folder: Path) -> bool:
    files = (folder / name for name in ("config.json", "tokenizer_config.json"))
    return any(b'"auto_map"' in file.read_bytes() for file in files if file.is_file())


def tokenizer_from_files(path: Path, merges: Path | None) -> Any:
    """Loads a `tokenizer.json`, GPT-2's `vocab.json` with its merges, or BERT's `vocab.txt`, as the content shows."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not text.lstrip().startswith("{"):
            backend = _word_pieces(text.removesuffix("\n").split("\n"))
        elif isinstance((vocab := json.loads(text)).get("model"), dict):
            backend = Tokenizer.from_str(text)
        elif merges is None or not merges.is_file():
            raise UserError(
                f"tokenize.merges: {path} is a BPE vocabulary, and needs its merges file. Name that file in this key."
            )
        else:
            lines = merges.read_text(encoding="utf-8-sig").split("\n")
            pairs: Any = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
            backend = _byte_level(models.BPE(vocab, pairs))
    except (UserError, OSError):
        raise
    except Exception as error:  # tokenizers raises plain ones.
        raise UserError(
            f"tokenize.tokenizer: {path} does not load: {first_line(error)} Give a tokenizer.json, a vocab.json with "
            "its merges, a vocab.txt, or a folder."
        ) from None
    known = backend.get_vocab()
    names = {role: next((each for each in usual if each in known), None) for role, usual in _USUAL_NAMES.items()}
    tokenizer = _wrapped(backend, **names)
    _set_bos(tokenizer, adds_bos(tokenizer) or names["bos_token"] == "[CLS]")
    return tokenizer


def _byte_level(model: Any) -> Any:
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _word_pieces(words: list[str]) -> Any:
    """Builds BERT's tokenizer. It lowers the case if the vocabulary has no capital letters."""
    if "[UNK]" not in words:
        raise ValueError("a vocab.txt must hold [UNK]")
    backend = Tokenizer(models.WordPiece({word: at for at, word in enumerate(words)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=not any(re.match("[A-Z]", word) for word in words))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def train_tokenizer(records: Iterable[Record], settings: TokenizeSettings) -> Any:
    """Trains a byte-level BPE like GPT-2's, so that any text can be encoded."""
    backend, eos = _byte_level(models.BPE()), settings.eos_token or _END_OF_TEXT
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=[eos],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = ([record.text] if record.text else map(answer_text, record.chat().messages) for record in records)
    backend.train_from_iterator(chain.from_iterable(texts), trainer)
    return _wrapped(backend, eos_token=eos)


def customized(tokenizer: Any, settings: TokenizeSettings, template: str | None, log: Say) -> Any:
    """Applies the settings to the tokenizer. `template` is a name or Jinja, or None if no record is a conversation."""
    names = {
        role: getattr(settings, role) for role in ("bos_token", "eos_token", "pad_token") if getattr(settings, role)
    }
    with_bos = adds_bos(tokenizer) if settings.add_bos == "auto" else settings.add_bos
    if with_bos and not (tokenizer.bos_token or settings.bos_token):
        raise UserError("tokenize.add_bos: the tokenizer has no BOS token. Name a token in tokenize.bos_token.")
    if not (tokenizer.eos_token or settings.eos_token):
        raise UserError(
            "tokenize.eos_token: the tokenizer has no token that ends a text. Name an end token, such as `</s>`."
        )
    if names or with_bos != adds_bos(tokenizer):
        tokenizer = _rebuilt(tokenizer, **names)
        _set_bos(tokenizer, with_bos)
    _add_special(tokenizer, settings.special_tokens)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in settings.added_tokens])
    if template is None or (template == "auto" and tokenizer.chat_template):
        return tokenizer

    name = "plain" if template == "auto" else template
    tokenizer.chat_template = built_in(name, with_bos=with_bos) if name in ("plain", "chatml") else template
    if not Encoder(tokenizer).chat().probed.stop:  # The template was made for another vocabulary.
        markers = [each for each in dict.fromkeys(_MARKER.findall(tokenizer.chat_template)) if "think" not in each]
        if new := [each for each in markers if each not in tokenizer.get_added_vocab()]:
            _add_special(tokenizer, new)
            log(f"Added the chat template's markers to the tokenizer: {' '.join(new)}")
    return tokenizer


def add_generation_prompt(tokenizer: Any, cue: str) -> None:
    """Makes the template honour `add_generation_prompt`, so that a server's prompts end as they did in training."""
    ending = f"{{{{ {json.dumps(cue, ensure_ascii=False)} if add_generation_prompt else '' }}}}"
    mended = tokenizer.get_chat_template().removesuffix("\n") + ending  # Jinja drops a last line break.
    is_one = isinstance(tokenizer.chat_template, str)
    tokenizer.chat_template = mended if is_one else {**tokenizer.chat_template, "default": mended}


def remove_limits(tokenizer: Any) -> None:
    """Removes the truncation and padding that a tokenizer.json keeps from its last use. They would cut prompts."""
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding:
        backend.no_truncation()
        backend.no_padding()
        for name in _LIMIT_SETTINGS:
            tokenizer.init_kwargs.pop(name, None)


def special_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Returns a pattern that finds the spelling of any special token."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    return any_of(token.content for token in added if token.special)


def _add_special(tokenizer: Any, tokens: list[str]) -> None:
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in tokens], special_tokens=True)


def _wrapped(backend: Any, **options: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    given = {name: value for name, value in options.items() if value is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **given)


def _rebuilt(tokenizer: Any, **names: Any) -> Any:
    """Copies it as the generic class, since a model's own class would undo our changes when it is loaded again."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    return _wrapped(backend, **{**tokenizer.special_tokens_map, **names}, chat_template=tokenizer.chat_template)


def _set_bos(tokenizer: Any, wanted: bool) -> None:
    """Makes the exported tokenizer start a prompt as training did, and put no EOS after it."""
    special = [(tokenizer.bos_token, tokenizer.bos_token_id)] if wanted else []
    single = [name for name, _ in special] + ["$A"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, None, special)


def unchanged_files(tokenizer: Any, base: Path) -> dict[str, bytes]:
    """Returns the base's tokenizer files that still describe this tokenizer, since saving would respell them."""
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(base, trust_remote_code=remote_code.is_trusted())
    has_limits = tokenizer.backend_tokenizer.truncation or tokenizer.backend_tokenizer.padding
    if not has_limits:
        remove_limits(own)
    if type(own) is not type(tokenizer) or own.backend_tokenizer.to_str() != tokenizer.backend_tokenizer.to_str():
        return {}
    names = {"tokenizer.json", "added_tokens.json", *own.vocab_files_names.values(), *VOCABULARY_FILES}
    if own.special_tokens_map == tokenizer.special_tokens_map and own.chat_template in (None, tokenizer.chat_template):
        names |= {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}
    files = {name: (base / name).read_bytes() for name in sorted(names) if (base / name).is_file()}
    saved = json.loads(files.get("tokenizer.json", "{}"))
    if not has_limits and (saved.get("truncation") or saved.get("padding")):
        files["tokenizer.json"] = json.dumps(saved | {"truncation": None, "padding": None}, ensure_ascii=False).encode()
    return files


def origins(tokenizer: Any, base: Any) -> dict[int, list[int]]:
    """Maps each id whose token differs from the base's to the base's ids that spell that token."""
    theirs = {at: token for token, at in base.get_vocab().items()}
    backend, spelling = tokenizer.backend_tokenizer, {}
    for token, at in tokenizer.get_vocab().items():
        if theirs.get(at) != token:
            # Decoded after another token, which shows whether a space belongs before it.
            spelling[at] = backend.decode([at, at], False)[len(backend.decode([at], False)) :] or token
    if not spelling:
        return {}
    order = sorted(spelling)
    found = dict(zip(order, base([spelling[at] for at in order], add_special_tokens=False)["input_ids"], strict=True))
    for ours in {tokenizer.bos_token_id, tokenizer.eos_token_id} & found.keys():
        found[ours] = found[ours] if base.eos_token_id is None else [base.eos_token_id]
    return found
