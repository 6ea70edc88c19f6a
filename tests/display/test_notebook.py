"""Library calls in a real IPython kernel."""

import pytest

from tests.support.kernel import running_kernel


@pytest.fixture
def kernel(cache_dir):
    with running_kernel() as kernel:
        kernel.run("import asyncio, fetchd")
        yield kernel


def html_of(output):
    return output.get("data", {}).get("text/html", "")


@pytest.mark.parametrize(
    ("call", "bars"),
    [
        ("fetchd.load_checkpoint_sync(one)", 1),
        ("await asyncio.gather(fetchd.load_checkpoint(one), fetchd.get(two))", 2),
    ],
)
def test_a_cell_has_one_output_that_moves_and_goes(kernel, stalled, origin, call, bars):
    kernel.run(f"one, two = {stalled('<b>.safetensors')!r}, {stalled('two.safetensors')!r}")

    def resume_once_seen(output):
        if html_of(output).count("of 2.0 MB") == bars:
            origin.resume()

    first, *updates, printed = kernel.run(f"_ = {call}\nprint('done')", resume_once_seen)

    assert first["kind"] == "display_data"
    assert {each["kind"] for each in updates} == {"update_display_data"}
    assert all(each["transient"] == first["transient"] for each in updates)
    seen = "".join(map(html_of, [first, *updates]))
    assert "<progress value=" in seen
    assert "<b>" not in seen
    assert html_of(updates[-1]) == ""
    assert printed["text"] == "done\n"
    assert kernel.run("_ = fetchd.load_checkpoint_sync(one, offline=True)") == []


def test_an_interrupt_takes_the_bar_away(kernel, stalled):
    def interrupt(output):
        if output["kind"] == "display_data":
            kernel.interrupt()

    *_, last, error = kernel.run(f"fetchd.pull_sync({stalled('a.safetensors')!r})", interrupt)

    assert (last["kind"], html_of(last)) == ("update_display_data", "")
    assert error["ename"] == "KeyboardInterrupt"
