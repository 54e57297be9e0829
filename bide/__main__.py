"""`python -m bide` is the `bide` command."""

from bide.cli import main

main(prog_name="bide")
