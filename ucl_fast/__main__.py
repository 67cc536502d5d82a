import sys

from ucl_fast.cli import main

sys.exit(main())
