"""`stallwatch demo`."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def main(arguments: Namespace) -> int:
    from lit_stallwatch._demo import run_demo  # only now, so that `--help` doesn't wait for torch

    run_demo()
    return 0
