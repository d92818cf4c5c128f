"""`python -m ucm` is the `ucm` command."""

from ucm.cli.main import main

if __name__ == "__main__":
    main()
