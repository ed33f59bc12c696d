"""`add` and `remove` without root, under a real user manager. The laptop is another user of the guest."""

import json
import shlex

_MAKE_USERS = """
useradd -m laptop; useradd -m ann; loginctl enable-linger ann
runuser -l laptop -c 'ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/id_ed25519; ssh-keyscan localhost >~/.ssh/known_hosts'
install -D /home/laptop/.ssh/id_ed25519.pub /home/ann/.ssh/authorized_keys
"""
_GATED = "touch /tmp/added.started; until [ -e /tmp/added.released ]; do sleep 1; done"
_SYSTEMCTL = "systemctl --user -M ann@"


def test_a_user_unit_keeps_a_job_through_an_upgrade_and_a_crash_and_starts_at_boot(guest):
    def benchfleet(verb, arguments=""):
        return guest.run(f"runuser -l laptop -c {shlex.quote(f'benchfleet {verb} --json {arguments}')}")

    guest.run(_MAKE_USERS)
    assert json.loads(benchfleet("add", "far=ann@localhost"))["user_unit"]
    unit = guest.run("cd /home/ann/.config/systemd/user; echo *.service").strip()
    benchfleet("submit", f"--on far -- sh -c '{_GATED}'")
    guest.wait_for("[ -e /tmp/added.started ]")
    assert json.loads(benchfleet("add", "far"))["upgraded"]
    guest.run(f"kill -9 $({_SYSTEMCTL} show -p MainPID --value {unit}); touch /tmp/added.released")
    assert len(json.loads(benchfleet("wait", "1"))["attempts"]) == 1

    guest.reboot()
    assert json.loads(benchfleet("run", "--on far -- true"))["state"] == "succeeded"
    benchfleet("remove", "far")
    benchfleet("down")
    assert guest.run("find /home/ann -name 'benchfleet*'; ps -u ann -o args | grep benchfleet || true") == ""
