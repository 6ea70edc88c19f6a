"""Whether obstore may make requests in this process. The package imports this before any fork.

obstore's runtime does not survive a fork. The child lacks its threads, so a request never ends.
Worse, it shares the parent's epoll instance: each socket that the child opens hands the parent a
pointer into the child's heap, which the parent follows and writes through in its own.
"""

import os
import sys

ADVICE = "obstore cannot make requests after a fork: start workers with the spawn method."

_has_inherited = False


def has_inherited_obstore() -> bool:
    return _has_inherited


def _note_fork() -> None:
    global _has_inherited
    _has_inherited = "obstore" in sys.modules  # The program may have used it without fetchd.


os.register_at_fork(after_in_child=_note_fork)
