"""Entry point of the `dsh` executable and of `python -m dsh_cli`."""

import gc

lazy from dsh_cli.cli.main import main


def start() -> None:
    """Run the command line. The import of `main` is lazy, so that it happens after the GC threshold is raised."""
    gc.set_threshold(200_000)  # Start-up allocates many objects and produces little garbage.
    main()


if __name__ == "__main__":
    start()
