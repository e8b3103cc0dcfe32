"""`python -m parity` is the command `gradtwin`."""

import sys

from parity._cli import main

if __name__ == "__main__":  # worker processes import this too
    sys.exit(main())
