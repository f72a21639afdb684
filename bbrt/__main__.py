import sys

from bbrt.cli import main

sys.exit(main())
