import sys

from chanwise.cli import main

sys.exit(main())
