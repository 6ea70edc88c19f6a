"""The version, apart from the package's front so that any room can import it."""

VERSION = "0.2.0"
