"""Lets threads start under coverage on Python 3.11.

There, `sys.settrace` raises if another thread is in an audit hook for its own call of it. The new
thread then dies before its work begins, and whoever waits for that work hangs. Some tests add
audit hooks, as does filelock, and a hook cannot be removed.
"""

import sys


def retry_settrace():
    settrace = sys.settrace

    def until_installed(function):
        while True:
            # No `suppress`: its `__exit__` would be the new function's first call.
            try:
                return settrace(function)
            except RuntimeError:
                continue

    sys.settrace = until_installed
