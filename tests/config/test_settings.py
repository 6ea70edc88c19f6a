"""Settings: their order, how people write them, and what is refused."""

import re
import traceback
from pathlib import Path

import pytest
from rich.pretty import pretty_repr

from fetchd.config import (
    Credential,
    Settings,
    Watch,
    layers,
    load_settings,
    parse_duration,
    parse_size,
    read_layers,
)
from fetchd.config.readers import setting_readers
from fetchd.errors import UsageError

ROOT = Path(__file__).parents[2]
SECRET = "hunter2"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


@pytest.fixture
def load(tmp_path):
    return lambda text: load_settings(write(tmp_path / "config.toml", text))


def test_the_nearest_place_wins(monkeypatch):
    users, systems = layers.settings_files(None)
    write(systems, "connections = 1\nretries = 1\nmax_size = 1\nlimit_rate = 1")
    write(users, "connections = 2\nretries = 2\nmax_size = 2")
    monkeypatch.setenv("FETCHD_CONNECTIONS", "3")
    monkeypatch.setenv("FETCHD_RETRIES", "3")
    found = load_settings(connections=4, retries=None)
    assert (found.connections, found.retries, found.max_size, found.limit_rate) == (4, 3, 2, 1)
    assert [layer.origin for layer in read_layers()][2:] == [str(users), str(systems)]


def test_a_named_file_replaces_the_users_and_must_exist(monkeypatch, tmp_path):
    write(layers.settings_files(None)[0], "retries = 2")
    monkeypatch.setenv("FETCHD_CONFIG", str(write(tmp_path / "a.toml", "connections = 7")))
    assert load_settings() == Settings(connections=7)
    with pytest.raises(UsageError, match=r"absent\.toml: Cannot read"):
        load_settings(tmp_path / "absent.toml")


def test_unknown_and_empty_variables_are_ignored(monkeypatch):
    monkeypatch.setenv("FETCHD_NO_SUCH_THING", "1")
    monkeypatch.setenv("FETCHD_CACHE_DIR", " ")
    assert load_settings() == Settings()


def test_a_bad_variable_or_flag_is_named(monkeypatch):
    with pytest.raises(UsageError, match="--limit-rate: 'fast' is not a size"):
        load_settings(limit_rate="fast")
    monkeypatch.setenv("FETCHD_OFFLINE", "maybe")
    with pytest.raises(UsageError, match="FETCHD_OFFLINE: 'maybe'"):
        load_settings()


def test_paths_are_absolute_and_start_from_their_file(load, tmp_path):
    settings = load('cache_dir = "cache"\nca_bundle = "~/ca.pem"')
    assert (settings.cache_dir, settings.ca_bundle) == (tmp_path / "cache", Path.home() / "ca.pem")
    assert load_settings(cache_dir="here").cache_dir == Path.cwd() / "here"


def test_a_file_as_people_save_it_reads_like_a_clean_one(load):
    clean = 'max_size = "2GB"\noffline = true\n[[watch]]\nurl = "hf://a/b"\ninclude = ["x*"]\n'
    messy = (
        '\ufeff Max-Size=" 2 gb "\r\nOFFLINE="Yes"\r\n[[Watch]]\r\nURL=" hf://a/b"\r\ninclude="x*"'
    )
    watch = Watch("hf://a/b", include=("x*",))
    assert load(messy) == load(clean) == Settings(max_size=2 * 10**9, offline=True, watch=(watch,))


def test_lists_in_variables_are_comma_separated(monkeypatch):
    monkeypatch.setenv("FETCHD_ALLOWED_HOSTS", "a.example, b.example")
    assert load_settings().allowed_hosts == ("a.example", "b.example")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conections = 3", "'conections' is not a setting. Did you mean 'connections'?"),
        ("connections = 0", "connections: 0 is not a whole number of 1 or more"),
        ("connections = true", "connections: True is not a whole number"),
        ("retries = 1\nRetries = 2", "retries is set twice"),
        ("idle_timeout = 0", "idle_timeout: The time must be longer than zero"),
        ("max_size = 20GB", "not valid TOML"),
        ("[[watch]]\ninterval = '1h'", "watch: table 1 has no 'url'"),
        ("[[watch]]\nurl = 'a'\nintervall = 1", "Did you mean 'interval'?"),
        ("[[watch]]\nurl = 'a'\nwithout = '!*.json'", "cannot start with '!'"),
        ("[[watch]]\nurl = 'a'\noffline = true", "Move it above the first [[heading]]"),
        ("[[credentials]]\nprefix = ''\nheaders = {}", "prefix: Expected a URL"),
        ("retries = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(load, text, message):
    with pytest.raises(UsageError, match=rf"config\.toml: .*{re.escape(message)}"):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        f"token = {SECRET}",
        f"token = ['{SECRET}']",
        f'token = "{SECRET}\\n{SECRET}"',
        f"credentials = '{SECRET}'",
        f"[[credentials]]\nprefix = 'https://a/'\nheaders = 'Authorization: {SECRET}'",
        f"[[credentials]]\nprefix = 'https://a/'\nheaders = {{ 'Key: {SECRET}' = '' }}",
    ],
)
def test_errors_never_quote_a_secret(load, text):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_no_repr_shows_a_secret():
    credential, watch = Credential("https://a/", {"Key": SECRET}), Watch(f"https://a/?k={SECRET}")
    values = [Settings(token=SECRET), credential, watch, *read_layers(token=SECRET)]
    assert SECRET not in repr(values) + pretty_repr(values)


def test_every_setting_can_be_set_and_is_documented():
    assert set(setting_readers(Path())) == set(Settings.__struct_fields__)
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"| `{name}` |" not in page] == []


def test_the_example_file_states_the_defaults_and_its_examples_load(load):
    text = (ROOT / "config/fetchd.toml").read_text()
    assert load(text) == Settings()
    uncommented = load(re.sub(r"(?m)^#(?=[a-z\[])", "", text))
    assert uncommented.credentials[0].headers.keys() == {"Authorization"}
    assert uncommented.max_size == 200 * 10**9


@pytest.mark.parametrize(
    ("text", "size"),
    [("20GB", 20 * 10**9), ("20GiB", 20 * 2**30), ("1.5gb", 15 * 10**8), (" 7 ", 7), ("2 k", 2000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5GB", "1e9", "20 gigs", "1.5", "9" * 400])
def test_what_is_not_a_size(text):
    with pytest.raises(UsageError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("12H", 43200), (" 7 days", 604800), ("1h30m", 5400), ("250ms", 0.25)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "d", "-1h", "1 month", "1h30"])
def test_what_is_not_a_duration(text):
    with pytest.raises(UsageError, match="is not a duration"):
        parse_duration(text)
