"""`python -m parity` is the command `gradtwin`."""

import sys

from parity._cli import main

sys.exit(main())
