"""`python -m freshrank`, which is the same as the `freshrank` command."""

from freshrank.cli import main

main()
