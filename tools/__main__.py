"""`python -m tokenloom.tools`, which is how torchrun starts the command."""

import sys

from tokenloom.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
