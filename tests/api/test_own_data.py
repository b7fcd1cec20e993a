"""What `lmloom init --data` makes of a file. Most tests leave out Git and DVC, which tests/api/test_init.py covers."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st
from openpyxl import Workbook, load_workbook

import lmloom
from lmloom.api.own_data.draft import ParamsDraft
from lmloom.api.own_data.reading import read_sample
from lmloom.base.workspace import Workspace
from lmloom.params.load import load, parse
from tests import samples
from tests.data.test_containers import parquet, table
from tests.data.test_layouts import FILES
from tests.preferences import planted
from tests.projects import BIN, SHORT_SAMPLES, Project

HEADER = ["Ticket ID", "Subject", "Customer message", "Category", "Agent"]
COLUMNS = {"prompt": "Customer message", "completion": "Category"}
CATEGORIES = ("wool", "silk", "flax", "yarn")


def tickets(count):
    return [
        [f"T-{n}", f"Order {n}", f"{samples.sentences(n, 1)} {n}, {CATEGORIES[n % 4]}", CATEGORIES[n % 4], f"a{n % 3}"]
        for n in range(count)
    ]


def save(path, rows, header=HEADER, title=(), **dialect):
    if path.suffix == ".parquet":
        path.write_bytes(parquet([dict(zip(header, row, strict=True)) for row in rows]))
        return path
    if path.suffix != ".xlsx":
        path.write_text(
            table([*title[1:], header, *rows], header=title[0], **dialect) if title else table(rows, header)
        )
        return path
    book = Workbook()
    for row in (*title, header, *rows):
        book.active.append(row)
    book.save(path)
    return path


class Made:
    def __init__(self, folder, events):
        self.project, self.events = Project(folder), events
        self.params = load(folder / "params.yaml")[0]
        self.source = self.params.sources["data"]

    def said(self, subject):
        return "\n".join(each["message"] for each in self.events if subject in (each["stage"], each["kind"]))


@pytest.fixture
def init(tmp_path, monkeypatch, gpt2):
    monkeypatch.setattr("lmloom.api.init._set_up_version_control", lambda *_: [])
    monkeypatch.setattr("lmloom.api.init.require_own_files", lambda *_: None)
    monkeypatch.setattr("lmloom.api.own_data.forecast.forecast", lambda *_: None)

    def init(data, **options):
        folder, events = tmp_path / f"bot{len(list(tmp_path.glob('bot*')))}", []
        try:
            lmloom.init(folder, data=data, **{"model": str(gpt2), **options}, on_event=events.append)
        except lmloom.UserError:
            assert not folder.exists()
            raise
        return Made(folder, events)

    return init


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.usefixtures("in_process")
def test_a_workbook_of_tickets_becomes_a_promoted_model_with_no_edit(tmp_path, llama, monkeypatch):
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)
    data, events = save(tmp_path / "tickets.xlsx", tickets(120)), []
    for_a_random_model = {"model.lora": None, "train.learning_rate": 0.01, "ingest.near_duplicates": 1}
    for_a_random_model["train.samples"] = SHORT_SAMPLES
    lmloom.init(tmp_path, data=data, model=str(llama), **COLUMNS, overrides=for_a_random_model, on_event=events.append)
    made = Made(tmp_path, events)
    assert re.fullmatch(r"about \d+ (seconds|minutes) on this machine's CPU", made.said("Time"))
    verdict = made.project.stages().metrics("publish")
    assert (verdict["promoted"], verdict["gate"]["decided_by"]) == (True, "exact_match"), verdict["reason"]
    assert made.said("Split") == "{train} to train on, {validation} to validate, {test} to test".format(
        **made.project.metrics("ingest")
    )


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("t.xlsx", {}),
        ("t.xlsx", {"title": [["Tickets", "March"], []]}),
        ("t.csv", {}),
        ("t.csv", {"title": [["Tickets, March", "", "", "", ""], [""] * 5], "delimiter": ";"}),
    ],
)
def test_a_table_is_understood_however_it_was_saved(tmp_path, init, name, saving):
    data = save(tmp_path / name, tickets(300), **saving)
    with pytest.raises(lmloom.UserError, match=f"columns {', '.join(HEADER)}.\n.*\n  --prompt 'Customer message' --co"):
        init(data)
    made = init(data, prompt="customer MESSAGE", completion="category", system="Route: it #1")
    names = made.source.fields
    assert (names.prompt, names.completion, names.id, names.group) == (*COLUMNS.values(), "Ticket ID", None)
    assert (made.params.split.test, made.params.publish.decide_by) == (0.2, "exact_match")
    assert made.params.model.lora
    assert "4 labels" in made.said("Answer")
    assert re.fullmatch(r"system: Route: it #1\nuser: .+, (\w+)\nassistant: \1  <- learned", made.said("Example"))
    assert not made.said("warning")


@pytest.mark.parametrize(("objective", "row"), [("dpo", planted.pair), ("kto", planted.rated)])
def test_preferences_keep_the_learning_rate_and_the_metric_of_their_objective(tmp_path, init, objective, row):
    data = tmp_path / "feedback.jsonl"
    samples.write_jsonl(data, [row(number) for number in range(200)])
    made = init(data, overrides={"train.objective": objective, "ingest.near_duplicates": False})
    assert (made.params.train.learning_rate, made.params.publish.decide_by) == (5e-5, "preference")
    assert "Left out" not in {each["stage"] for each in made.events}
    marked = re.findall(r"sells (\w+ \w+) .*<- a (\w+) answer", made.said("Example"))
    assert len(marked) == (2 if objective == "dpo" else 1)
    assert set(marked) <= {(planted.LIKED, "good"), (planted.DISLIKED, "bad")}


def test_the_sheet_with_the_tickets_is_found_behind_a_cover_sheet(tmp_path, init):
    book = load_workbook(data := save(tmp_path / "t.xlsx", tickets(20)))
    book.create_sheet("About", 0).append(["Exported on", "Monday"])
    book.save(data)
    asked = []
    made = init(data, ask=lambda question: asked.append(question) or (question.prompt, question.completion))
    assert (list(asked[0].examples), "sheet `Sheet`" in asked[0].remark) == (HEADER, True)
    assert made.said("Read").startswith("20 rows")


@pytest.mark.parametrize(
    "header", [["No. 1: text", "yes"], ['Say "it", #2', "null"], ["a.b", "1.0"], ["Text {en}", "- [x]"], ["问", "A\nB"]]
)
def test_a_column_may_have_any_name(tmp_path, init, header):
    data = save(tmp_path / "t.xlsx", [row[2:4] for row in tickets(12)], header)
    made = init(data, prompt=header[0], completion=header[1])
    assert [made.source.fields.prompt, made.source.fields.completion] == [each.replace("\n", " ") for each in header]
    assert made.project.stages("ingest").metrics("ingest")["kept"] == 12


@given(
    st.text("aNo1e .:#-'\"\\{[,$\n\t\x00\u2028\ufeffé", min_size=1)
    | st.sampled_from(["No", "1e3", "a: b", "a #b", "2026-01-01", "~", "x ", "\x85😀"])
)
def test_the_users_text_stays_text_in_params(text):
    draft = ParamsDraft({})
    draft.choose("system", text, "a comment")
    draft.choose("filters", [{"field": text}])
    assert parse(draft.text(), "")["sources"]["data"] == {"system": text, "filters": [{"field": text}]}


def test_the_prompt_may_be_several_columns_or_a_template(tmp_path, init):
    rows = [dict(zip(HEADER, row, strict=True)) for row in tickets(20)]
    del rows[3]["Subject"]
    data = samples.write_jsonl(tmp_path / "t.jsonl", rows)
    for prompt, start in [
        (["subject", "Customer message"], "Order 0\n\n"),
        ("{Subject}: {Customer message}", "Order 0: "),
    ]:
        records = init(data, prompt=prompt, completion="Category").project.stages("ingest").all_records()
        questions = {each["id"]: json.loads(each["messages"])[0]["content"] for each in records}
        assert (len(questions), questions["T-0"]) == (20, start + rows[0]["Customer message"])


@pytest.mark.parametrize(
    ("column", "value", "identity", "group", "note"),
    [
        ("ID", lambda n: n, "ID", None, ""),
        ("Case no.", lambda n: n or None, None, None, "some rows have no value"),
        ("Ticket ID", lambda n: n // 2, None, "Ticket ID", "its values repeat"),
        ("Row", lambda n: n, None, None, ""),
        ("Customer ID", lambda n: n, None, "Customer ID", ""),
        ("Customer", lambda n: f"c{n % 30}", None, "Customer", ""),
        ("Customer", lambda n: f"c{n % 3}", None, None, "too many rows share"),
        ("Customer", lambda n: n % 30 or None, None, None, "some rows have no value"),
        ("Agent ID", lambda n: n % 30, None, None, ""),
    ],
)
def test_an_id_is_unique_and_filled_and_a_customer_is_a_group(tmp_path, init, column, value, identity, group, note):
    rows = [[value(n), *row[2:4]] for n, row in enumerate(tickets(60))]
    made = init(save(tmp_path / "t.csv", rows, [column, *HEADER[2:4]]), **COLUMNS)
    assert (made.source.fields.id, made.source.fields.group) == (identity, group)
    assert note in made.said("Note")


def test_rows_with_no_answer_are_skipped_today_and_when_the_file_grows(tmp_path, init):
    unanswered = [[None, None, f"New {n}", None, None] for n in range(40)]
    made = init(data := save(tmp_path / "t.csv", tickets(60) + unanswered[:20]), **COLUMNS)
    assert made.said("Left out") == "20 skipped (a row is skipped if `Category` is empty)"
    assert not re.search("left out|metadata", made.said("Note")), "the lines above the notes say both"
    assert made.source.fields.id == "Ticket ID"
    tested = {each["id"] for each in made.project.stages("ingest").records("test")}
    save(data, (tickets(200) + unanswered)[::-1])
    assert tested < {each["id"] for each in made.project.stages("ingest").records("test")}
    assert lmloom.init(made.project.root, data=data, model=made.params.model.base, **COLUMNS) == []


@pytest.mark.parametrize(
    ("count", "warning"), [(1, "will not promote it"), (14, "will not promote it"), (40, "only a large gain")]
)
def test_few_rows_are_told_what_the_gate_needs(tmp_path, init, count, warning):
    made = init(save(tmp_path / "t.csv", tickets(count)), **COLUMNS, overrides={"ingest.near_duplicates": 1})
    assert warning in made.said("warning")
    assert (made.project.stages("ingest").metrics("ingest")["test"] >= 10) == (count == 40)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_chats_and_logs_need_no_option(init, path):
    made = init(path)
    assert made.params.model.lora
    assert "<- learned" in made.said("Example") or "more turns" in made.said("Example")


def test_the_default_model_gets_a_template_that_keeps_tools(tmp_path, init):
    rows = [{"messages": samples.chat(f"What of {n}?", samples.sentences(n, 3))} for n in range(20)]
    rows[0]["messages"][1]["reasoning_content"] = "Think."
    made = init(samples.write_jsonl(tmp_path / "c.jsonl", rows), model=None, overrides={"split.test": 0})
    assert (made.params.tokenize.template, made.params.tokenize.may_omit) == ("chatml", ["reasoning"])
    assert made.params.publish.decide_by == "bits_per_byte"


def test_a_folder_of_text_keeps_its_own_test_split(tmp_path, init):
    samples.write_jsonl(tmp_path / "all" / "train.jsonl", samples.texts(50))
    samples.write_jsonl(tmp_path / "all" / "test.jsonl", samples.texts(12, 50))
    for data in (tmp_path / "all", tmp_path / "all" / "*.jsonl"):
        made = init(data)
        assert made.said("Split").endswith(" 12 to test")
        assert "split:" not in (made.project.root / "params.yaml").read_text()
        assert made.params.model.lora is None


@pytest.mark.exhaustive
def test_a_table_in_a_bucket_is_read(tmp_path, init, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    s3_server.client().mkdir("init")
    s3_server.client().pipe("init/in/t.xlsx", save(tmp_path / "t.xlsx", tickets(20)).read_bytes())
    server = {"s3.endpoint_url": s3_server.url}
    with pytest.raises(lmloom.UserError, match="--data: no object matches"):
        init("s3://init/out/*", overrides=server)
    with pytest.raises(lmloom.UserError, match="has the columns Ticket ID"):
        init("s3://init/in/*", overrides=server)
    made = init("s3://init/in/*", **COLUMNS, overrides=server)
    assert made.project.stages("ingest").metrics("ingest")["kept"] == 20


def test_only_the_start_of_a_large_file_is_read(tmp_path, init, monkeypatch):
    monkeypatch.setattr("lmloom.api.own_data.reading._MOST_ROWS", 100)
    rows = [[*row, "x" * 5000] for row in tickets(500)]
    data = save(tmp_path / "t.csv", rows, [*HEADER, "Notes"])
    data.write_text(data.read_text() + 'a,"broken" row\n')
    made = init(data, **COLUMNS)
    assert re.match(r"the first 2\d\d rows", made.said("Read"))
    assert made.source.fields.id is None
    assert "only the first rows were read" in made.said("Note")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.xlsx", b"no workbook", {}, "cannot be read as a workbook"),
        ("t.csv", b"", {}, "holds no records"),
        ("t.csv", b"Body,Team\n", {}, "no row below a header"),
        ("t.jsonl", b"{broken\n{too\n", {}, "2 of 2 records were rejected"),
        ("t.csv", b"prompt,completion\n" + b"caf\xe9,x\n" * 5, {}, "(?s)encoding.*--set KEY=VALUE"),
        ("t.csv", b"prompt,completion\na,b\nc,d\ne,f,g\nh,i,j\n", {}, "(?s)ingest.max_rejected.*--set KEY=VALUE"),
        ("t.csv", b"text,category\na b,c\n", {}, "--prompt text --completion category"),
        ("t.csv", b"Body,Team\na,b\n", {"prompt": "Bdy", "completion": "Team"}, "--prompt: .* Did you mean `Body`"),
        ("t.csv", b"Body,Team\na,b\n", {"prompt": "{Body}{Tem}", "completion": "Team"}, "no column `Tem`"),
        ("t.csv", b"Body,Team\na,b\n", {"prompt": "Body", "completion": "Tem"}, "--completion: .* mean `Team`"),
        ("t.csv", b"Body,Team\na,b\n", {"prompt": "Body", "completion": "body"}, "part of the prompt too.*$"),
        ("t.csv", b"Body,Team\na,\n", {"prompt": "Body", "completion": "Team"}, "empty in every row"),
        ("t.csv", b"Body,Team\n,b\n", {"prompt": "Body", "completion": "Team"}, "--prompt: .* empty in every row"),
        ("t.csv", b"Text,Category,Agent\nA late card,b,c\n", {}, "--prompt Text --completion Category"),
        ("t.csv", b"Conversation,Team\nA late card,b\n", {}, "--prompt Conversation --completion Team"),
        ("t.txt", b"Some prose.", {"system": "Be kind."}, "plain text, which has no system prompt"),
        ("t.txt", b"Some prose.", {"overrides": {"shet": "A"}}, "Did you mean `sheet`"),
    ],
)
def test_data_that_would_not_run_is_refused_before_anything_is_written(tmp_path, init, name, content, options, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lmloom.UserError, match=message):
        init(tmp_path / name, **options)


@pytest.mark.slow
def test_a_terminal_is_asked_for_the_columns_and_no_hub_is_needed(tmp_path):
    save(tmp_path / "tickets.csv", tickets(60))
    ours, theirs = pty.openpty()
    os.write(ours, b"9\n2, customer message\n3\n\n")  # A wrong number, two columns, one of those again, and the guess.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [BIN / "lmloom", "init", "bot", "--data", "tickets.csv"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdin=theirs, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        output = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with an error.
            while piece := terminal.read(4096):
                output += piece
    shown = output.decode()
    assert process.returncode == 0, shown
    for words in (
        "4  Category",
        "[Customer message]",
        "from 1 to 5",
        "does not read",
        "Hub cannot be reached",
        "Next:",
    ):
        assert words in shown
    names = load(tmp_path / "bot" / "params.yaml")[0].sources["data"].fields
    assert (names.prompt, names.completion) == (["Subject", "Customer message"], "Category")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("first", ["Ticket ID", "Ticket\nID"])
def test_a_line_break_in_the_header_is_named_with_a_space(init, tmp_path, name, first):
    header = [first, "Subject", "Customer\nmessage", "Category \n\n(pick one)", "Agent\nname"]
    data = save(tmp_path / name, [*tickets(40), header], header)
    with pytest.raises(lmloom.UserError, match=r"--prompt 'Customer message'"):
        init(data)
    made = init(data, prompt="Customer message", completion="Category (pick one)")
    assert (made.said("Read").split()[0], made.said("Left out"), made.source.fields.id) == ("40", "", "Ticket ID")


@pytest.mark.parametrize("prompt", [None, "Grüße", ["Subject", "Grüße"]])
def test_a_header_that_is_not_utf8_names_the_encoding(init, tmp_path, prompt):
    data = tmp_path / "a.csv"
    data.write_bytes(table(tickets(40), ["Nr", "Subject", "Grüße", "Category", "Agent"]).encode("cp1252"))
    with pytest.raises(lmloom.UserError, match=r"(?s)a.csv is not UTF-8.*encoding.*--set KEY=VALUE"):
        init(data, prompt=prompt, completion=prompt and "Category")
    assert init(data, prompt="Subject", completion="Category").said("Read").startswith("40 rows")


def test_an_answer_of_spaces_is_skipped_as_empty(init, tmp_path):
    rows = [[*row[:3], row[3] if n % 4 else " \xa0", row[4]] for n, row in enumerate(tickets(40))]
    assert init(save(tmp_path / "a.csv", rows), **COLUMNS).said("Left out").startswith("10 skipped (")


@pytest.mark.parametrize("name", ["feb.csv", "feb.xlsx", "feb.parquet"])
def test_a_table_that_lacks_the_answer_column_is_named(init, tmp_path, name):
    (folder := tmp_path / "months").mkdir()
    save(folder / "jan.csv", tickets(40))
    made = init(folder, **COLUMNS)
    save(folder / name, tickets(5), [*HEADER[:3], "Kategorie", "Agent"])
    with pytest.raises(lmloom.UserError, match=rf"--completion: \S+{name}\S* has no column `Category`"):
        init(folder, **COLUMNS)
    place = name if name.endswith("parquet") else rf"{name}\S*:1"
    with pytest.raises(lmloom.UserError, match=rf"{place}: sources.data.fields.completion names `Category`"):
        read_sample(made.source, made.params, Workspace.home(tmp_path))


def test_labels_in_several_spellings_bring_a_warning(init, tmp_path):
    rows = tickets(80)
    assert "letter case" not in init(save(tmp_path / "a.csv", rows), **COLUMNS).said("warning")
    for row in rows[40:]:
        row[3] = {"wool": "Wool", "silk": "silk "}.get(row[3], row[3])
    warning = init(save(tmp_path / "a.csv", rows), **COLUMNS).said("warning")
    assert all(each in warning for each in ("'Wool'", "'wool'", "'silk '", "counts 4 labels")), warning


def test_set_can_ask_for_a_new_model(init, tmp_path):
    data, overrides = save(tmp_path / "a.csv", tickets(40)), {"model.scratch": "tiny"}
    model = init(data, **COLUMNS, model=None, overrides=overrides).params.model
    assert (model.base, model.scratch, model.lora) == (None, "tiny", None)
    with pytest.raises(lmloom.UserError, match="Give only one"):
        init(data, **COLUMNS, overrides=overrides)


def test_no_cell_is_suggested_as_a_column_if_the_header_is_missing(init, tmp_path):
    first, *rows = (row[2:4] for row in tickets(40))
    with pytest.raises(lmloom.UserError, match=r"(?s)--prompt COLUMN .*the header may be missing"):
        init(save(tmp_path / "a.csv", rows, first))


@pytest.mark.parametrize("is_logged_at_each_turn", [True, False])
def test_records_are_grouped_only_where_that_pays(tmp_path, init, is_logged_at_each_turn):
    system = {"role": "system", "content": samples.sentences(0, 5)}
    chats = [samples.chat(*(f"{n} {samples.sentences(9 * n + turn, 2)}" for turn in range(8))) for n in range(60)]
    ends = (2, 4, 6, 8) if is_logged_at_each_turn else (8,)
    records = [{"messages": [system, *chat[:end]]} for chat in chats for end in ends]
    assert (
        init(samples.write_jsonl(tmp_path / "logs.jsonl", records)).params.train.group_by_prefix
        == is_logged_at_each_turn
    )
