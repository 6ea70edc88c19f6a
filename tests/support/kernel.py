"""A real IPython kernel, as a notebook drives it."""

import contextlib
import tempfile

import pytest


class Kernel:
    def __init__(self, manager, client):
        self.interrupt = manager.interrupt_kernel
        self._client = client

    def run(self, code, on_output=lambda _: None):
        """The contents of the cell's outputs, each with its "kind"."""
        outputs = []

        def keep(message):
            if message["msg_type"] not in ("status", "execute_input"):
                outputs.append(message["content"] | {"kind": message["msg_type"]})
                on_output(outputs[-1])

        self._client.execute_interactive(code, output_hook=keep, allow_stdin=False, timeout=120)
        return outputs


@contextlib.contextmanager
def running_kernel():
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel()
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
