"""The HTTP API, access control, background pulls and systemd glue."""
