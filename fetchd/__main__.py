"""`python -m fetchd` is the `fetchd` command."""

from fetchd.cli.main import main

main()
