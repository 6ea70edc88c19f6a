"""The public calls, and the bridge that gives each a blocking twin."""
