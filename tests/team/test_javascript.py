"""The example for the official JavaScript client, which gets only an address, a password and the CA."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / ".tools/javascript/node_modules"

pytestmark = pytest.mark.skipif(not (shutil.which("node") and PACKAGES.exists()), reason="`make test` installs them")


@pytest.mark.parametrize("who", ["operator", "ann", "ada", "subscriber"])
def test_the_example_goes_on_where_it_stopped(team, tmp_path, who):
    (tmp_path / "node_modules").symlink_to(PACKAGES)
    script = shutil.copy(ROOT / "examples/javascript/subscriber.mjs", tmp_path)
    if who == "subscriber":
        team.ann.create_consumer(who)

    def printed_until(job):
        with subprocess.Popen(["node", script, team.fleet.creds(who), who], stdout=subprocess.PIPE, text=True) as node:
            try:
                lines = []
                while not lines or not lines[-1].startswith(f"job {job.id} "):
                    lines.append(node.stdout.readline())
                    assert lines[-1], "it has ended"
                node.terminate()
                return "".join(lines) + node.stdout.read()
            except BaseException:
                node.kill()
                raise

    first, second = (["echo", f"::metric speed {speed} t/s"] for speed in (1, 2))
    (job,) = team.bob.run(first, name="js")
    assert f'job {job.id} js succeeded\n  "speed" 1 "t/s"\n' in printed_until(job)
    (job,) = team.bob.run(second, name="js")
    assert printed_until(job).startswith(f'job {job.id} js succeeded\n  "speed" 2 "t/s"\n')
