"""Sorts the files that a folder or a glob gives: those that are no data, and the split that each other one names."""

import re
from pathlib import PurePosixPath

from lmloom.data.containers import COMPRESSION_SUFFIX, RECORD_SUFFIXES, suffix_of
from lmloom.stored.pins import FilePin

_CORPORA = (".txt", ".raw", ".tokens", "")

_NEVER_DATA = re.compile(
    r"_success|thumbs\.db|desktop\.ini|dataset_infos?\.json|~\$.*|.*~|_(common_)?metadata|(md5|sha\d+)sums(\.txt)?"
    r"|(licen[cs]e([-_](mit|apache|bsd|[al]?gpl|cc|data|code)[\w.-]*)?|copying|notice)(\.(txt|md|rst))?"
    r"|.*\.(bak|env|key|pem|dvc|crc|md5|sha\d+|pyc|png|jpe?g|gif|webp|ico|bmp|tiff?|mp[34]|wav|flac|mov|woff2?|ttf)"
)
# These can be the data in a folder of documents or of code, but not beside records.
_PAPERS = re.compile(
    r"(readme|notes?|todo|changelog|changes|authors|citation|contributing|requirements)(\.(txt|md|rst|cff|bib))?"
    r"|(metadata|manifest|config|schema|stats|state|dataset_dict)\.json|makefile|dockerfile"
)
_TOOLS = re.compile(r".*\.(py|sh|ipynb|r|sql|js|ya?ml|toml|cfg|ini|lock|log|pdf|svg)")

_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|val|valid|validation|dev|eval)(?:set|data)?"
)


def data_among(files: list[FilePin]) -> list[FilePin]:
    """Leaves out the files that are plainly no data, unless there are no others."""
    files = [file for file in files if not _NEVER_DATA.fullmatch(_name(file))] or files
    tools = [file for file in files if _TOOLS.fullmatch(_name(file))]
    content = [file for file in files if not _PAPERS.fullmatch(_name(file))]
    records = [file for file in content if suffix_of(file["path"]) in RECORD_SUFFIXES]
    if records and (len(records) >= len(tools) or _size(records) > _size(tools)):
        content = [file for file in content if not _TOOLS.fullmatch(_name(file))]
    names = [PurePosixPath(file["path"]).name for file in content]
    if (records and (2 * len(records) >= len(content) or 2 * _size(records) > _size(content))) or splits_of(names):
        return content
    if content and not any(suffix_of(name) == ".md" for name in names):
        return [file for file in files if _name(file) != "readme.md"]
    return files


def splits_of(paths: list[str]) -> dict[str, str]:
    """Maps each path that names a held-out split to that split, provided that another path names the train split.

    `blood_test.txt` beside `train_times.txt` is no split. So the other words in the name of a text file must be those
    of a train file, as in `wiki.test.raw`.
    """
    named = {path: found for path in paths if (found := _named(path))}
    twins = {rest for split, rest in named.values() if split == "train"}
    if not twins:
        return {}
    return {
        path: split
        for path, (split, rest) in named.items()
        if split != "train" and (rest in twins or suffix_of(path) in RECORD_SUFFIXES)
    }


def _named(path: str) -> tuple[str, tuple[str, ...]] | None:
    """Returns the split that the path names, and that name's other words. A bare `test` goes before `test_cases`."""
    *folders, name = PurePosixPath(COMPRESSION_SUFFIX.sub("", path)).parts
    stem = [PurePosixPath(name).stem] if suffix_of(path) in (*RECORD_SUFFIXES, *_CORPORA) else []
    if _SPLIT_WORD.fullmatch(suffix_of(path)[1:]):  # As in `wiki.test`.
        stem = [name]
    found = []
    for part in (*folders, *stem):
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)]
        splits = {match.lastgroup or "validation" for match in map(_SPLIT_WORD.fullmatch, words) if match}
        if splits:  # `train_val` is for training.
            split = next(each for each in ("train", "test", "validation") if each in splits)
            found.append((split, tuple(word for word in words if not _SPLIT_WORD.fullmatch(word))))
    return min(reversed(found), key=lambda each: bool(each[1]), default=None)


def _name(file: FilePin) -> str:
    return PurePosixPath(file["path"]).name.lower()


def _size(files: list[FilePin]) -> int:
    return sum(file["size"] for file in files)
