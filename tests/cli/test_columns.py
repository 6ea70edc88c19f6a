import contextlib
import os
import pty
import termios

from hypothesis import given, settings
from hypothesis import strategies as st

from fetchd.cli.columns import table_lines, width_of, wrapped
from tests.support.checkpoints import deeplearn_files

ID = "3f9a1c0be27d"
HEADINGS = ["NAME", "ID", ">SIZE", "?MODIFIED", "~NOTES"]


def row(name, notes=""):
    return [name, ID, "1.2 GB", "5 minutes ago", notes]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.text("ab/.模", min_size=1, max_size=400), st.text("ab 模")), max_size=4),
    st.integers(20, 120),
)
def test_every_line_fits_and_every_id_is_whole(cells, room):
    lines = list(table_lines(HEADINGS, [row(*each) for each in cells], room))
    assert max(map(width_of, lines)) <= room
    assert sum(line.count(ID) for line in lines) == len(cells)


def test_a_long_name_moves_no_other_row():
    rows = [row("short"), row("模型")]
    for room in (80, None):
        alone = list(table_lines(HEADINGS, rows, room))
        assert list(table_lines(HEADINGS, [*rows, row("x" * 300)], room))[:3] == alone
        assert width_of(alone[1]) == width_of(alone[2])


def test_a_long_number_moves_no_other_row():
    headings, rows = ["NAME", ">MIN", ">MAX", ">MEAN"], [["weight", "-1", "1", "0"]]
    extremes = ["steps", str(-(2**63)), str(2**63 - 1), "0"]
    lines = list(table_lines(headings, [*rows, extremes], 40))
    assert [line.split() for line in lines[:2]] == [["NAME", "MIN", "MAX", "MEAN"], *rows]
    assert " ".join(lines[2:]).split() == extremes


def test_a_pipe_gets_each_row_whole_on_one_line():
    (_, line) = table_lines(HEADINGS, [row("x" * 500, "pinned")], None)
    assert line.split() == ["x" * 500, ID, "1.2", "GB", "5", "minutes", "ago", "pinned"]


def test_a_command_is_never_broken():
    command = f"`fetchd verify --repair {ID}`."
    assert wrapped(f"It is damaged. Run {command}", 20) == ["It is damaged. Run", f"  {command}"]


def test_on_a_terminal(ok, start_cli, origin, tensors):
    entry_id = ok("pull", origin.add_all("x" * 50, deeplearn_files(tensors))).split("/")[-2]
    for verb in (["ls"], ["verify"], ["pin", entry_id], ["prune"], ["rm", entry_id]):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        start_cli(*verb, stdout=theirs, env={"NO_COLOR": 1, "COLUMNS": ""})
        os.close(theirs)
        lines = []
        with open(ours) as terminal, contextlib.suppress(OSError):
            lines.extend(line.rstrip() for line in terminal)
        assert max(map(len, lines)) <= 80
        assert any(entry_id in line for line in lines)
