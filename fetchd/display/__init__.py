"""Progress on a terminal or in a notebook, for the command and the library alike."""
