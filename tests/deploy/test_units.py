import shutil
import subprocess
from pathlib import Path

import pytest

UNITS = Path(__file__).parents[2] / "systemd"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("unit", ["benchfleet-controller.service", "benchfleet-nats.service"])
def test_systemd_has_nothing_to_say_about_the_unit(unit):
    result = subprocess.run(["systemd-analyze", "verify", UNITS / unit], capture_output=True, text=True)
    # An unknown key is only a warning, and other units of this host may have warnings of their own.
    assert (result.returncode, [line for line in result.stderr.splitlines() if unit in line]) == (0, [])
