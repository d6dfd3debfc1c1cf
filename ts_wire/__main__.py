"""`python -m ts_wire` runs the same tool as `ts-wire`."""

import sys

from ts_wire.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
