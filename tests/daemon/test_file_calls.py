"""The daemon shares the test's loop, so a file call in a handler is one on this thread."""

from tests.support.loop_watcher import no_file_calls


async def test_the_api_makes_no_file_call_on_the_loop(daemon, source, caplog):
    """Log lines are written from the loop, and there is one if the cancellation comes in time."""
    caplog.set_level("CRITICAL", "fetchd.daemon")
    await daemon.pull(source)  # The test's own client and origin get ready here.
    with no_file_calls():
        checkpoint = (await daemon.pull(source))["id"]
        path = f"/v1/checkpoints/{checkpoint}"
        job = await daemon.pull(checkpoint, wait=False)
        replies = [
            await daemon.ask("DELETE", f"/v1/pulls/{job['id']}"),
            await daemon.ask("POST", "/v1/descriptions", json={"url": source}),
            await daemon.ask("POST", "/v1/links", json={"checkpoint": checkpoint}),
            await daemon.ask("PATCH", path, json={"pinned": True}),
            *[await daemon.get(each) for each in ("/", "/metrics", "/v1/checkpoints", path)],
            await daemon.ask("DELETE", path),
        ]
        await daemon.service.reload(lambda: daemon.service.settings)
    assert all(reply.ok for reply in replies)
