import sys

from pytest_overfit.cli.main import main

sys.exit(main())
