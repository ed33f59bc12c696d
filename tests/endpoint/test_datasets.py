"""Reading `--dataset`. Nothing is sent here."""

import gzip
import itertools
import json
import math
import tracemalloc

import pytest

from benchfleet.cli.main import parse_arguments
from benchfleet.endpoint.datasets import dataset, files
from benchfleet.endpoint.flags import make_plan
from benchfleet.endpoint.workload import survey
from benchfleet.endpoint.workload.survey import Survey
from benchfleet_proto.errors import InputError

MOONCAKE = """{"timestamp": 1000, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}
{"timestamp": 3500, "input_length": 40, "output_length": 9, "hash_ids": [0]}
"""
BURSTGPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,1200,7,1207,Conversation log
6,ChatGPT,33,0,33,Conversation log
7.5,GPT-4,40,9,49,API log
"""
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.0000000,1200,7
2023-11-17 00:00:01.5000000,40,9
"""
CHAT = [("gpt", "left from a split"), ("human", "héllo"), ("gpt", "four words of answer"), ("human", "more")]
SHAREGPT = json.dumps(
    [{"id": "a", "conversations": [{"from": who, "value": text} for who, text in CHAT]}, {"conversations": []}],
    indent=1,
)
SAVINGS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "empty lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def surveyed(saved):
    def survey_of(content, *flags):
        file = [] if content is None else [f"--dataset={saved(content)}"]
        return Survey(
            make_plan(parse_arguments("endpoint", ["--benchmark-name=a", "--endpoint-url=[::1]", *file, *flags]))
        )

    return survey_of


def requests_of(rows):
    return [(row.seconds, row.turns[0].input_tokens, row.turns[0].output_tokens) for row in rows]


def texts_of(survey):
    return [[[one["content"] for one in turn.messages] for turn in row.turns] for row in survey.dataset.rows()]


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        BURSTGPT,
        AZURE,
        "".join(reversed(MOONCAKE.splitlines(keepends=True))),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()]),
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n5,,43,A,1200,7\n7.5,x,2,A,40,9\n",
        "sep=;\nMy trace;;\n;;\nREQUEST_TOKENS; timestamp ;response tokens\n1.200;5;7\n;;\n40;7,5;9,0\n",
        '"Timestamp"\t"Request tokens"\t"Response tokens"\n5\t"1,200"\t7\n7.5\t40.0\t9\n',
        AZURE.replace("2023-11-16", "11/16/2023").replace("2023-11-17 00", "17.11.2023 0"),
        "Timestamp;Request tokens;Response tokens\n1.125;1200;7\n3.625;40;9\n",
        "timestamp;input_length;output_length\n500;1200;7\n3.000;40;9\n",
        'timestamp,input_length,output_length\n"1,000",1200,7\n"3,500",40,9\n',
        AZURE.replace("23:59:59.0000000", "22:59:59-01:00").replace("01.5000000", "01.5Z"),
        AZURE.replace("\n2023-11-17", "\n\ufeffTIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-17"),
    ],
)
def test_each_trace_in_its_own_units(surveyed, text):
    assert requests_of(surveyed(text, "--replay").timetable(1)) == [(0, 1200, 7), (2.5, 40, 9)]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("text", [MOONCAKE, BURSTGPT, AZURE, SHAREGPT, "één, two\n[INST] three\n"])
def test_a_file_reads_the_same_however_it_was_saved(surveyed, text, saving):
    assert surveyed(SAVINGS[saving](text)).digest == surveyed(text).digest


@pytest.mark.parametrize(
    "content",
    [
        "[1] a, b\n{c}\n",
        'prompt\n[1] a, b\n"{c}"\n',
        'id,Prompt\n1,"[1] a, b"\n2,{c}\n',
        'text,id\n"[1] a, b",1\n{c},2\n',
        ["[1] a, b", "{c}"],
        [{"prompt": "[1] a, b"}, {"prompt": " "}, {"Text": "{c}"}],
        '["[1] a, b", "{c}"]',
        [{"messages": [{"role": "user", "content": text}]} for text in ("[1] a, b", "{c}")],
        [[{"role": "user", "content": text}] for text in ("[1] a, b", "{c}")],
        [{"prompt": [{"role": "user", "content": text}]} for text in ("[1] a, b", "{c}")],
        [{"Conversations": [{"From": "Human ", "Value": text}]} for text in ("[1] a, b", None, "{c}")],
    ],
)
def test_prompts_in_any_layout(surveyed, content):
    assert texts_of(surveyed(content)) == [[["[1] a, b"]], [["{c}"]]]


@pytest.mark.parametrize("first", ['{"a": 1} is what?', '["b", "a"]: sort it', "Guess my age, output length, or both"])
def test_a_sentence_is_not_taken_for_json_or_a_header(surveyed, first):
    assert texts_of(surveyed(f"{first}\nwhy, then\nhow\n")) == [[[first]], [["why, then"]], [["how"]]]


def test_messages_are_sent_as_the_api_spells_them(surveyed):
    [row] = surveyed([{"Messages": [{"Role": "Human", "Content": "a"}], "output_len": 7}]).dataset.rows()
    assert (row.turns[0].messages, row.turns[0].output_tokens) == ([{"role": "user", "content": "a"}], 7)


def test_conversations_are_split_at_their_answers(surveyed):
    assert texts_of(surveyed(SHAREGPT)) == [[["héllo"]]]
    assert texts_of(surveyed(SHAREGPT, "--turns=5")) == [[["héllo"], ["more"]]]
    roles = ("system", "user", "assistant", "user", "assistant")
    chat = [{"messages": [{"role": role, "content": text} for role, text in zip(roles, "abcde", strict=True)]}]
    assert texts_of(surveyed(chat)) == [[["a", "b", "c", "d"]]]
    assert texts_of(surveyed(chat, "--turns=2")) == [[["a", "b"], ["d"]]]
    assert texts_of(surveyed("a\nb\nc\n", "--turns=2")) == [[["a"], ["b"]], [["c"]]]


def test_half_a_surrogate_pair_is_replaced(surveyed):
    assert texts_of(surveyed('{"prompt": "a \\ud83d"}')) == [[["a ?"]]]


def test_rows_that_are_left_out_are_counted(surveyed):
    notes = list(surveyed(BURSTGPT, "--max-length=1206").notes())
    assert notes[1] == "rows that are left out: 1 over --max-length, 1 with 0 tokens, as failed requests have"


def test_smaller_blocks_are_recognised(surveyed):
    assert surveyed([{"input_length": 130, "output_length": 1, "hash_ids": [1, 2, 3]}]).dataset.block_tokens == 64


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MOONCAKE + '\n{"timestamp": 1, "input_len\n' + MOONCAKE, "line 4: it is not valid JSON"),
        (MOONCAKE + '{"timestamp": 1\n' + MOONCAKE, "line 3: it is not valid JSON"),
        ("oops\n" + MOONCAKE, "line 1: it is not valid JSON"),
        (MOONCAKE.replace(": 40", ": -4"), "line 2: -4 is not a count of tokens"),
        (MOONCAKE.replace(": 40", ": true"), "line 2: True is not a count of tokens"),
        (MOONCAKE.replace("3500", "NaN"), "line 2: its timestamp nan is not a plain number"),
        (MOONCAKE.replace("[0]", "[0, 1]"), "line 2: 2 hash_ids of 512 tokens do not fit in 40"),
        (MOONCAKE.replace("[0]", "[[0]]"), "line 2: its hash_ids are not a list"),
        (BURSTGPT.replace(",40,", ",many,"), "line 4: 'many' is not a count of tokens"),
        (BURSTGPT.replace(",40,9", ",4,0,9"), "line 4: it has 7 cells"),
        (BURSTGPT.replace("GPT-4", '"GPT-4'), "line 4: its quotes do not pair up"),
        (AZURE.replace(",9", ""), "line 3: it has no count of output tokens"),
        (AZURE.replace("2023-11-17 00:", ""), "line 3: its timestamp '00:01.5000000' is not a date and time"),
        (AZURE.replace("2023-11-17", "01/02/2024"), "line 3: its timestamp '01/02/2024"),
        (AZURE.partition("\n")[2], "no header names its columns"),
        (AZURE.partition("\n")[0], "it is empty"),
        (SHAREGPT.replace('"value": "more"', '"value": 1'), "line 2: each turn of its conversation needs"),
        ("// exported today\n" + SHAREGPT, "line 1: it is not valid JSON"),
        (SHAREGPT[:-1], "was it cut short"),
        ([{"prompt": "a"}, {"messages": [{"role": "user"}]}], "line 2: each of its messages needs"),
        ([{"prompt": "a"}, {"title": "b"}], "line 2: it has no prompt"),
        ([{"prompt": ""}], "every row is left out: 1 with no prompt"),
        ('{"prompt": ' + "[" * 100_000, "line 1: its JSON is nested too deeply"),
        ("a\nb\né\n".encode("cp1252"), "line 3: it is not UTF-8"),
        (b"PAR1\x15\x00\x15", "not a text file"),
        (gzip.compress(MOONCAKE.encode())[:-9], "damaged or cut short"),
        ("\n", "it is empty"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_row_is_named_by_its_line(surveyed, content, message):
    with pytest.raises(InputError, match=message):
        surveyed(content)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_json_is_the_same_however_it_is_cut(size):
    pieces = (SHAREGPT[at : at + size] for at in range(0, len(SHAREGPT), size))
    assert list(files.JsonValues(pieces, in_array=True)) == list(zip((2, 23), json.loads(SHAREGPT), strict=True))


def test_a_large_array_on_one_line_is_streamed(surveyed, monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED_ROWS", 10)
    row = {"conversations": [{"from": "human", "value": "word " * 4000}]}
    large = surveyed(json.dumps([row] * 1000), "--concurrency=1")
    tracemalloc.start()
    try:
        assert sum(1 for _ in large.dataset.rows()) == 1000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert "over 10 rows" in next(large.notes())


@pytest.mark.parametrize("order", [sorted, reversed, lambda times: sorted(times, key=lambda at: at * 7919 % 1000)])
@pytest.mark.parametrize(("flags", "count"), [(["--requests=5"], 5), (["--duration=4s"], 8), ([], 1000)])
def test_a_part_of_a_trace_is_its_earliest(surveyed, order, flags, count):
    text = "Timestamp,Request tokens,Response tokens\n" + "".join(f"{at},1,1\n" for at in order(range(9, 1009)))
    assert [row.seconds for row in surveyed(text, "--replay=2", *flags).timetable(2)] == list(range(count))


def test_a_nearly_sorted_trace_is_not_read_to_its_end(surveyed, monkeypatch):
    monkeypatch.setattr(dataset, "ROWS_THAT_SHOW_ORDER", 200)
    text = "Timestamp,Request tokens,Response tokens\n" + "".join(f"{at ^ 1},1,1\n" for at in range(330)) + "bad\n"
    assert len(surveyed(text, "--replay", "--requests=3").dataset.timetable(math.inf)) == 3


def test_the_digest_follows_the_workload_and_not_the_load(surveyed):
    same = ["--seed=1", "--concurrency=3", "--rate=2", "--requests=1", "--header=A: b", "--isl=2000", "--model=m"]
    assert len({surveyed(None, flag).digest for flag in same}) == 1
    assert len({surveyed(MOONCAKE, flag).digest for flag in [*same, "--osl=4"]}) == 1
    assert surveyed(MOONCAKE, "--replay=2").digest == surveyed(MOONCAKE.replace("1000", "1000.0"), "--replay").digest
    flags = ["--isl=9", "--std=1", "--osl=9", "--turns=2", "--prefix-tokens=9", '--extra-body={"top_p": 1}', "--seed=1"]
    others = itertools.chain(
        (surveyed(None, flag) for flag in flags),
        (surveyed(text) for text in (MOONCAKE, MOONCAKE.replace("[0]", "[5]"), AZURE, "a", "b")),
        (surveyed(text, "--replay") for text in (MOONCAKE, MOONCAKE.replace("3500", "3501"))),
        [surveyed(None, "--prefix-tokens=9", "--prefixes=2"), surveyed("a", "--osl=9")],
    )
    assert len({other.digest for other in others}) == 16


def test_the_digest_covers_rows_that_only_the_fastest_level_reaches(surveyed):
    flags = "--replay=1,4", "--duration=1s"
    assert surveyed(MOONCAKE, *flags).digest != surveyed(MOONCAKE.replace(": 40", ": 41"), *flags).digest
