import json
from contextlib import closing

import pytest

from upwell_engine.errors import InvalidArgument
from upwell_server.batch.errors import BatchError
from upwell_server.batch.layouts import JsonLines
from upwell_server.batch.recipe import Recipe, checked_sampling
from upwell_server.batch.rows import Rows
from upwell_server.batch.source import Format, Source
from upwell_server.batch.tables import Quotes

TABLE = 'id,prompt\n007,"Café, ""hot"""\n1.50,"two\nlines "\n'
CELLS = [{"id": "007", "prompt": 'Café, "hot"'}, {"id": "1.50", "prompt": "two\nlines "}]


@pytest.fixture
def read(tmp_path):
    """Gives each row's request, and its line of output if it were answered."""

    def read(name, content, format=None, encoding=None, quotes=None, **options):
        path, recipe = tmp_path / name, Recipe(**options)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with closing(Source(path, recipe.columns, format, encoding, quotes)) as source:
            rows = Rows(source, recipe)
            listed = list(rows)
            assert rows.count == len(listed)
            read.notes, layout = " ".join(source.notes), JsonLines(rows.names)
            return [row.request for row in listed], [layout.spell(row, {"result": 1}) for row in listed]

    return read


def prompts(requests):
    return [None if isinstance(each, InvalidArgument) else each["prompt"] for each in requests]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.rstrip(),
        *(TABLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        'id,prompt\r\n007,"Café, ""hot"""\r\n1.50,"two\nlines "\r\n',
        'id,prompt\r007,"Café, ""hot"""\r1.50,"two\nlines "\r',
        'sep=;\nid;prompt\n007;"Café, ""hot"""\n1.50;"two\nlines "\n',
        'id\tprompt\n007\tCafé, "hot"\n1.50\t"two\nlines "\n',
        'id, prompt\n007, "Café, ""hot"""\n1.50, "two\nlines "\n',
        'Prompts, "March",\n,,\n\n id,prompt ,\n007,"Café, ""hot""",\n,,\n\n1.50,"two\nlines ",\n,,\n',
    ],
)
def test_a_table_gives_the_same_exact_cells_however_it_was_saved(read, content):
    requests, lines = read("in.csv", content)
    assert [json.loads(line) for line in lines] == [row | {"result": 1} for row in CELLS]
    assert prompts(requests) == [row["prompt"] for row in CELLS]


def test_a_column_is_found_in_any_case_and_keeps_its_name(read):
    requests, lines = read("in.csv", "ID;Review Text\n1;a, b\n", column="review text")
    assert prompts(requests) == ["a, b"]
    assert json.loads(lines[0]) == {"ID": "1", "Review Text": "a, b", "result": 1}


def test_commas_and_quotes_are_text_in_a_table_of_one_column(read):
    requests, _ = read("in.csv", 'PROMPT\na, b; c\n"d, e"\n"Hi" she said\n')
    assert prompts(requests) == ["a, b; c", "d, e", '"Hi" she said']


def test_a_bad_table_row_keeps_its_text_and_harms_no_other(read):
    requests, lines = read("in.csv", 'id,prompt\n1,a,b\n2,"c" d\n3\n4,e\n')
    assert prompts(requests) == [None, None, None, "e"]
    assert "3 cells" in str(requests[0]) and "quote" in str(requests[1]) and "empty" in str(requests[2])
    assert json.loads(lines[0])["input"] == "1,a,b"


def test_text_has_a_prompt_on_each_line_that_is_not_blank(read):
    requests, lines = read("in.txt", " a, b \r\n\r\n  \nc\u2028d\x0c".encode("utf-16"))
    assert prompts(requests) == [" a, b ", "c\u2028d\x0c"]
    assert len(b"".join(lines).decode().splitlines()) == 2


def test_a_stray_nul_does_not_make_a_file_binary(read):
    assert prompts(read("in.txt", "from a fixed-width export\0\n")[0]) == ["from a fixed-width export\0"]


def test_jsonl_keeps_its_own_spelling_and_isolates_bad_lines(read):
    exact = b'{"prompt":"a","price":1.10,"big":1e400}'
    bad = [b'{"prompt": "cut', b"[1]", b"{}", b'{"prompt": 5}', b'{"prompt": "\xff"}', b"[" * 100_000]
    requests, lines = read("in.jsonl", b"\r\n".join([b"\xef\xbb\xbf" + exact, *bad, b"", b'{"Prompt": "b"}']))
    assert prompts(requests) == ["a", *[None] * len(bad), "b"]
    assert lines[0].startswith(exact[:-1])
    assert all(json.loads(line)["result"] == 1 for line in lines)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id,text\n1,a\n", "column 'prompt'.*'id,text'.*--column"),
        ("in.csv", "id,id,prompt\n1,2,a\n", "2 columns named 'id'"),
        ("in.csv", "Prompt\nid,prompt\n1,a\n", "line 1 and line 2 could both be the header"),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n3,"c"\n', "quote in the row on line 2"),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), "line 2 is not valid utf-8.*--encoding"),
        ("in.csv", b"PK\x03\x04\x14\x00\x06\x00", "not text"),
        ("in.txt", "id\tprompt\n1\ta\n", "--format csv or --format text"),
        ("in.txt", '{"prompt": "a"}\n', "--format jsonl or --format text"),
        ("in.txt", '[\n{"prompt": "a"}\n]', "--format jsonl or --format text"),
        ("in.json", '[\n{"prompt": "a"},\n', "does not end"),
        ("in.json", '[{"prompt": "a"}, [1]', "does not end"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3 is not valid JSON"),
        ("in.json", '["a"]\n["b"]\n', "line 1 is not valid JSON"),
        ("in.csv", "prompt,temperature\na,hot\nb,cold\n", "temperature must be a number.*--data"),
        ("in.jsonl", '{"prompt": "a", "tools": [{"name": "f"}]}', "tools are supported only.*--data"),
        ("in.csv", "prompt,stop\na,['x']\n", "stop must be valid JSON"),
        ("in.jsonl", '{"text": "a"}\n', r"no field 'prompt', only \['text'\].*--column"),
        ("in.jsonl", '{"prompt": "a", "messages": []}\n', "both a prompt and messages"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(BatchError, match=cause):
        read(name, content)


def test_flags_settle_what_is_ambiguous(read):
    content = "id\tprompt\n1\tcafé\n".encode("cp1252")
    assert prompts(read("in.txt", content, Format.CSV, "cp1252")[0]) == ["café"]
    assert prompts(read("in.txt", content, Format.TEXT, "utf-8")[0]) == ["id\tprompt", None]


def test_input_fields_with_our_names_are_kept(read):
    _, lines = read("in.jsonl", '{"prompt": "a"}\n{"prompt": "b", "result": "x", "upwell_error": "y"}\n')
    assert [json.loads(line) for line in lines] == [
        {"prompt": "a", "upwell_upwell_result": 1},
        {"prompt": "b", "result": "x", "upwell_error": "y", "upwell_upwell_result": 1},
    ]


def test_a_template_only_substitutes_fields(read):
    template = r'{Text} {n} {{text}} as {"a": {"b": 1}} \1'
    requests, _ = read("in.jsonl", '{"text": "{n}\\\\1", "n": [1]}\n{"n": 2}\n', template=template)
    assert prompts(requests) == [r'{n}\1 [1] {text} as {"a": {"b": 1}} \1', None]
    for reach in ("{text.__class__}", "{text[0]}", "{text!r}"):
        with pytest.raises(BatchError, match="has no field"):
            read("in.jsonl", '{"text": "a"}\n', template=reach)
    with pytest.raises(BatchError, match="must name a field"):
        Recipe(template="Summarise: {}")


def test_a_file_that_changes_during_the_job_stops_it(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("a\nb\n")
    with closing(Source(path, ["prompt"])) as source:
        records = source.records()
        next(records)
        path.write_text("a\nb\nc\n")
        with pytest.raises(BatchError, match="changed"):
            next(records)


def test_a_rows_own_options_match_in_any_case():
    request = Recipe().request({"Prompt": "a", "Max_Tokens": 3, "SAMPLING_PARAMETERS": {"seed": 1}})
    assert request["sampling"] == {"max_tokens": 3, "temperature": 0, "seed": 1}


STRAY = ['"Good pan', "Too small", 'The lid is 9"']


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("in.tsv", "prompt", "{}"),
        ("in.tsv", "id\tprompt", "1\t{}"),
        ("in.tsv", "prompt\tid", "{}\t1"),
        ("in.csv", "id\tprompt\tnote", "1\t{}"),
        ("in.csv", "id,prompt", "1,{}"),
        ("in.csv", "id;prompt;note", "1;{};x"),
    ],
)
def test_stray_quotes_swallow_no_row(read, name, header, row):
    content = "\r\n".join([header, *map(row.format, STRAY), ""])
    with pytest.raises(BatchError, match=r"quote on line 2 may be text.*--quotes text"):
        read(name, content)
    assert prompts(read(name, content, quotes=Quotes.TEXT)[0]) == STRAY
    assert len(read(name, content, quotes=Quotes.CSV)[0]) == 1


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("in.csv", 'prompt\n"a\nb"\nc\n', "a\nb"),
        ("in.csv", 'id,prompt\n1,"Hi\nWell, fine"\n2,"a, b"\n', "Hi\nWell, fine"),
        ("in.tsv", 'id\tprompt\n1\t"if a:\n\tb(""c"")"\n2\td\n', 'if a:\n\tb("c")'),
    ],
)
def test_a_cell_of_several_lines_is_read_and_told(read, name, content, first):
    requests, _ = read(name, content)
    assert len(requests) == 2 and requests[0]["prompt"] == first
    assert "several lines in 1 of the rows, first on line 2" in read.notes


def test_lines_above_the_header_are_told(read):
    assert prompts(read("in.csv", "a\n\nb\nprompt\nc\n")[0]) == ["c"]
    assert "on line 4" in read.notes and "2 are skipped" in read.notes


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CELLS),
        json.dumps(CELLS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CELLS, indent="\t").encode("utf-16"),
        "\n" + "\n".join(json.dumps(row, indent=1) for row in CELLS),
    ],
)
def test_a_json_array_or_indented_objects_are_rows(read, content):
    requests, lines = read("in.json", content)
    assert [json.loads(line) for line in b"".join(lines).splitlines()] == [r | {"result": 1} for r in CELLS]
    assert prompts(requests) == [row["prompt"] for row in CELLS]


def test_an_array_keeps_its_spelling_and_isolates_bad_items(read):
    requests, lines = read("in.json", '[{"prompt": "a", "price": 1.10}, 5, {\n}, "b"]')
    assert prompts(requests) == ["a", None, None, "b"] and b"1.10" in lines[0]
    assert all(json.loads(line)["result"] == 1 for line in lines)
    assert read("in.json", " [ ]\n") == ([], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "in.jsonl",
            '{"prompt": "Hi", "temperature": 0.5, "n": 2, "system": "Be kind.", "stop": ["x", "\\n"],'
            ' "sampling_parameters": {"seed": 7, "n": 3}, "priority": "high"}\n{"prompt": "Ho", "n": null}',
        ),
        (
            "in.csv",
            "Prompt;Temperature;N;System;stop;sampling_parameters;priority\n"
            'Hi;0,5;2;Be kind.;["x", "\\n"];{"seed": 7, "n": 3};high\nHo; ;;;;;low\n',
        ),
    ],
)
def test_a_rows_own_settings_apply_and_empty_ones_leave_the_flags(read, name, content):
    (own, plain), _ = read(name, content, system="Be brief.", sampling={"temperature": 2, "top_k": 4})
    expected = {"max_tokens": 256, "top_k": 4, "temperature": 0.5, "n": 2, "seed": 7, "stop": ("x", "\n")}
    assert checked_sampling(own["sampling"]).to_dict() == expected
    assert plain["sampling"] == {"max_tokens": 256, "temperature": 2, "top_k": 4}
    assert [each["messages"][0]["content"] for each in (own, plain)] == ["Be kind.", "Be brief."]


def test_a_row_may_use_openais_names_and_a_bad_setting_fails_only_its_row(read):
    rows = [
        {"n": 0},
        {"max_completion_tokens": 3, "response_format": {"type": "json_object"}, "stop": "[INST]"},
    ]
    (bad, good), _ = read("in.json", json.dumps([row | {"prompt": "a"} for row in rows]))
    assert "n must be an integer" in str(bad)
    grammar = {"structured_outputs": {"json_object": True}}
    assert good["sampling"] == {"max_tokens": 3, "temperature": 0, "stop": "[INST]"} | grammar


def test_a_column_that_the_template_or_data_names_is_no_setting(read):
    content = "Temperature,max_tokens,system,top_k\n31,5,solar,2\n"
    (request,), _ = read("in.csv", content, template="{temperature} {max_tokens}", data=["System"])
    assert request == {"prompt": "31 5", "sampling": {"max_tokens": 256, "temperature": 0, "top_k": "2"}}


def test_a_settings_name_may_have_spaces_or_hyphens(read):
    (request,), _ = read("in.csv", "prompt,Max Tokens,top-p,logprobs\na,5,0.5,FALSE\n")
    assert request["sampling"] == {"max_tokens": "5", "temperature": 0, "top_p": "0.5"}
    assert Recipe().request({"prompt": "a", "logprobs": False}) == Recipe().request({"prompt": "a"})
    with pytest.raises(BatchError, match="max_tokens, max tokens name one setting"):
        read("in.csv", "prompt,max_tokens,Max Tokens\na,5,6\n")
