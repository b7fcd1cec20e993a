"""`lmloom compare`, and its three forms of output."""

import json
import re
from typing import TYPE_CHECKING, Annotated

import typer

import lmloom
from lmloom.api.progress import Display
from lmloom.base.errors import UserError
from lmloom.base.events import printable
from lmloom.cli import display
from lmloom.cli.options import MODEL_FORMS, AsJson, Assignments, Model, ParamsFile, TrustRemoteCode, parse_overrides

if TYPE_CHECKING:
    from lmloom.api.compare import Comparison

WORSE = 3
"""The exit status for a worse model. A run that fails exits with 1 or 2."""
_SAYS = {"better": "is better than", "worse": "is worse than", "unclear": "is not clearly better or worse than"}


def compare(
    model: Model,
    against: Annotated[str, typer.Option(metavar="MODEL", help=f"The model to beat. {MODEL_FORMS}")],
    as_json: AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request's comment.")] = False,
    params: ParamsFile = None,
    assignments: Assignments = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Say whether a model is better or worse than another model.

    Both models are measured on the test records that neither was trained on. The command changes nothing. It exits
    with status 3 if MODEL is worse.
    """
    if as_json and markdown:
        raise UserError("--json and --markdown are two forms of the same result. Give only one of them.")
    overrides = parse_overrides(assignments)
    with Display() as progress:
        result = lmloom.compare(
            model,
            against,
            params_file=params,
            overrides=overrides,
            trust_remote_code=trust_remote_code,
            on_event=progress.show,
        )
    if as_json:
        print(json.dumps(result, indent=2))
    elif markdown:
        print(printable(_as_markdown(result)))
    else:
        if result["figures"]:
            display.show(result, _rows)
            print()
        print(printable("\n".join([_headline(result), *_remarks(result)])))
    raise typer.Exit(WORSE if result["outcome"] == "worse" else 0)


def _headline(result: "Comparison") -> str:
    return f"{result['outcome'].title()}: {result['model']} {_SAYS[result['outcome']]} {result['against']}."


def _remarks(result: "Comparison") -> list[str]:
    count = result["left_out"]
    left_out = [f"Test records that are left out, since either model was trained on them: {count:,}."] if count else []
    return [f"{result['reason'][0].upper()}{result['reason'][1:]}.", *left_out, *result["notes"]]


def _rows(result: "Comparison") -> display.Rows:
    from lmloom.evaluation.metrics import label_of
    from lmloom.params.answers import LOSS

    yield "Metric", result["model"], result["against"], "Gain", f"{100 * result['confidence']:g}% interval", "Records"
    for name, each in result["figures"].items():
        label, form, unit = ("Bits per byte", ".4f", "%") if name == LOSS else (label_of(name), ".1%", " points")
        values = ["-" if value is None else format(value, form) for value in (each["model"], each["against"])]
        gain = "-" if each["gain"] is None else f"{100 * each['gain']:+z.1f}{unit}"
        interval = " to ".join(f"{100 * end:+z.1f}" for end in each["interval"] or ())
        yield label, *values, gain, interval + unit if interval else "-", f"{each['records']:,}"


def _as_markdown(result: "Comparison") -> str:
    parts = [f"### {_escaped(_headline(result))}"]
    if result["figures"]:
        header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in _rows(result))
        parts.append("\n".join([header, "|---" + "|---:" * 5 + "|", *rows]))
    return "\n\n".join([*parts, *map(_escaped, _remarks(result))])


def _escaped(text: str) -> str:
    """The names of branches and sources stay text: they make no markup or link, and notify nobody."""
    plain = re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[@#]|:(?=//)", "\\g<0>&#8203;", plain)
