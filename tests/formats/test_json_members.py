"""An object that is read a member at a time is held to all that `parse_json` demands."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchd.errors import FormatError
from fetchd.formats import checks
from fetchd.formats.checks import json_members, parse_json
from fetchd.model.limits import MAX_JSON_DEPTH

TOKENS = ["{", "}", "[", "]", ",", ":", '"a"', '"b"', "1", " ", "\n", "\x0c", '"a":1', '"b":{}']


class Usual(msgspec.Struct):
    a: str


def outcome(read):
    try:
        document = read()
    except FormatError:
        return None
    return list(document.items()) if isinstance(document, dict) else None


def assert_agree(text):
    expected = outcome(lambda: parse_json(text.encode(), "url"))
    members = json_members(text.encode(), "url", "header", Usual)
    assert outcome(lambda: msgspec.to_builtins(dict(members))) == expected
    return expected


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=6), st.sampled_from(["", "}", "} ", "}}"]))
def test_any_text_gives_the_same_members_or_is_refused_too(tokens, end):
    assert_agree("{" + "".join(tokens) + end)


@pytest.mark.parametrize("indent", [None, 2])
def test_members_keep_their_order(indent):
    document = {"z": {"a": [1, 2]}, "é": None, "": "}"}
    assert assert_agree(json.dumps(document, indent=indent)) == list(document.items())


@pytest.mark.parametrize("text", ['{"a":1,"a":1}', '{"a":1,}', '{"a":1}x', "[]", "", "{1:2}"])
def test_what_is_no_sound_object_is_refused(text):
    assert assert_agree(text) is None


@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH - 1, MAX_JSON_DEPTH, 100_000])
def test_the_depth_limit_is_the_same(depth):
    members = assert_agree('{"a":' + "[" * depth + "]" * depth + "}")
    assert (members is None) == (depth >= MAX_JSON_DEPTH)


@pytest.mark.parametrize("run_length", [20, 50, 1 << 16])
@pytest.mark.parametrize(
    "odd",
    [
        '"3":{"a":"again"}',
        r'"\u0033":{"a":"again"}',
        '"x":{"a":"1","a":"2"}',
        '"x":{"a":"","more":{"b":{},"c":1}}',
        '"x":{"a":"},"}',
        '"},":{"a":1}',
        '"x":{"a":"","b":' + "[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH + "}",
        '"x" : {"a":"é"}',
        '"x":{"a":""},',
    ],
    ids=lambda odd: odd[:30],
)
def test_an_odd_member_among_usual_ones(odd, run_length, monkeypatch):
    monkeypatch.setattr(checks, "_RUN_LENGTH", run_length)
    usual = [f'"{number}":{{"a":""}}' for number in range(12)]
    for place in range(len(usual) + 1):
        assert_agree("{" + ",".join([*usual[:place], odd, *usual[place:]]) + "}")


def test_usual_members_are_decoded_together():
    text = msgspec.json.encode({str(number): Usual("") for number in range(20_000)})
    kinds = [type(value) for _, value in json_members(text, "url", "header", Usual)]
    assert kinds.count(Usual) > 19_900
