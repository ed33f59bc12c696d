"""Run by the agent as `python -I -S __main__.py STATE_DIR NAME LISTENER_FD`."""

import os
import sys

# Last, so that nothing installed beside this package can shadow the standard library.
sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from benchfleet_agent.keeper.server import Server

Server(sys.argv[1], sys.argv[2], int(sys.argv[3])).serve()
