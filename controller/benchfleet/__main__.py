import sys

from benchfleet.cli.main import main

sys.exit(main())
