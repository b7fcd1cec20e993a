"""The local files that params name."""

from pathlib import PurePosixPath

from lmloom.params.functions import function_in
from lmloom.params.schema import Params


def named_paths(params: Params) -> list[str]:
    """Returns every setting that may be a local file, folder or glob. A Hub id among them just matches no file."""
    model, tokenize, metrics = params.model, params.tokenize, params.evaluate.answers.entries
    paths = [model.base, model.config, model.weights, tokenize.tokenizer, tokenize.merges, tokenize.template]
    paths += [params.train.resume_from, params.train.deepspeed.config, params.train.accelerate]
    paths += [each.json.schema for each in metrics if each.json]
    functions = [each.python for each in metrics]
    for source in params.sources.values():
        for given in source.path.values() if isinstance(source.path, dict) else [source.path]:
            paths += given if isinstance(given, list) else [given]
        paths += [source.dataset, *(path for each in source.filters for path in each.deps)]
        functions += [each.python for each in source.filters]
    # A function's file may import the files beside it.
    paths += [str(PurePosixPath(function_in(each).file).parent / "*.py") for each in functions if each]
    return [path for path in dict.fromkeys(paths) if path and "://" not in path and "\n" not in path]
