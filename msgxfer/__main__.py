"""`python -m msgxfer` is the `msgxfer` command."""

import sys

from msgxfer.cli import main

if __name__ == "__main__":
    sys.exit(main())
