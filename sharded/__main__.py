"""`python -m sharded` is the `sharded` command."""

import sys

from sharded.cli import main

if __name__ == "__main__":
    sys.exit(main())
