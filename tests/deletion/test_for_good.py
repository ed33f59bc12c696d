"""After a deletion, no byte of the job is in any file of the broker, the controllers or the nodes."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchfleet import InputError
from tests.support.broker import Broker, BrokerCluster, old_nats_server_path
from tests.support.cluster import Cluster
from tests.support.waiting import until

MARKER = "plumbago7"


def holders(folder, marker=MARKER):
    """The files that have the marker in their bytes or their names."""
    found = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if marker in str(path) or (path.is_file() and marker.encode() in path.read_bytes()):
                    found.append(str(path.relative_to(folder)))
    return sorted(found)


def stored_copies(cluster):
    """Stored job files are packed, so a search of the bytes would miss them."""
    return [one for one in cluster.stored_specs() if MARKER in repr(one)]


def marked_job():
    Path("shipped.txt").write_text(f"{MARKER} shipped\n")
    script = (
        f"cat shipped.txt | tee out.txt left.txt; echo ::metric {MARKER} 5 t/s; seq -f '{MARKER} %g' 9000; echo $word"
    )
    return {
        "name": MARKER,
        "command": script,
        "env": {"WORD": MARKER},
        "matrix": {"word": [f"{MARKER}-a", f"{MARKER}-b"]},
        "files": ["shipped.txt"],
        "artifacts": ["out.txt"],
        "setup": f"echo {MARKER} | tee built",
    }


def test_nothing_is_left_or_comes_back(cluster):
    active, client = cluster.add_controller(), cluster.client
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    standby = cluster.add_controller()
    (kept,) = client.run(["echo", "kept"], name="kept")
    records = client.run(marked_job())
    assert [record.state for record in records] == ["succeeded"] * 2
    for name in ("first", "second"):
        assert client.reparse(MARKER, {"metrics": {name: {"pattern": f"{MARKER} (9000)"}}}).changed == 2
    client.accept(MARKER, note=MARKER)
    until(lambda: holders(standby.state_dir))
    places = " ".join(holders(cluster.folder))
    for place in ("JOURNAL", "RESULTS", "REVISIONS", "ACCEPTED", "LOGS", "FILES", "ARTIFACTS", "kept/", "workspaces/"):
        assert place in places
    assert stored_copies(cluster)

    assert client.delete(MARKER).count == 2
    until(lambda: not holders(standby.state_dir))
    assert holders(cluster.folder) == [] and not stored_copies(cluster)

    def check():
        assert [record.id for record in client.jobs()] == [kept.id] == [one["id"] for one in cluster.stored_results()]
        assert client.logs(kept) == b"kept\n"
        with pytest.raises(InputError, match=f"job {records[0].id} has been deleted"):
            client.show(records[0].id)

    active.kill()
    standby.await_event("active")
    check()
    standby.kill()
    cluster.broker.kill()
    cluster.agents[0].kill()
    shutil.rmtree(active.state_dir)
    cluster.broker.start()
    active.start().await_event("active", 2)
    check()
    assert client.submit(["true"]).submission == records[-1].id + 1
    assert holders(cluster.folder) == []


def test_a_server_that_erases_in_place(tmp_path):
    with contextlib.closing(
        Cluster(tmp_path, Broker(tmp_path / "broker", binary=old_nats_server_path()).start())
    ) as old:
        old.add_controller()
        old.add_agent("n1")
        old.await_nodes("n1")
        old.client.run(["true"])
        old.client.delete(old.client.run(marked_job() | {"name": "old"}))
        assert holders(tmp_path) == []


def test_three_servers_keep_nothing_in_their_replication_logs(tmp_path):
    with contextlib.closing(Cluster(tmp_path, BrokerCluster(tmp_path / "three").start())) as three:
        three.add_controller()
        three.add_agent("n1")
        three.await_nodes("n1")
        (kept,) = three.client.run(["echo", "kept"])
        records = three.client.run(marked_job() | {"name": "three"})
        assert any("$SYS" in path for path in holders(tmp_path))
        three.client.delete(records)
        until(lambda: not holders(tmp_path))  # A follower may be a moment behind.
        three.client.run(["true"])
        assert three.client.logs(kept) == b"kept\n" and len(three.stored_results()) == 2


def test_no_id_is_used_again_even_if_the_journal_is_lost(cluster):
    controller = cluster.add_controller()
    controller.await_event("active")
    receipt = cluster.client.submit(["true"], repeat=3)
    cluster.client.cancel(receipt)
    cluster.client.delete(receipt)
    controller.kill()
    cluster.broker.kill()
    shutil.rmtree(controller.state_dir)
    shutil.rmtree(next(cluster.broker.store.rglob("BENCHFLEET_JOURNAL")))
    cluster.broker.start()
    controller.start().await_event("active", 2)
    assert cluster.client.submit(["true"]).submission == 4


def test_a_node_that_was_away_deletes_its_copies_when_it_is_back(cluster):
    controller, agent = cluster.add_controller("--node-timeout=2s"), cluster.add_agent("n1")
    cluster.await_nodes("n1")
    Path("shipped.txt").write_text(MARKER)
    script = "cp shipped.txt left.txt; until [ -e $0 ]; do sleep 0.05; done; cat shipped.txt"
    receipt = cluster.client.submit({"command": ["sh", "-c", script, str(Path("go").absolute())], "files": ["*.txt"]})
    until(lambda: any("left.txt" in path for path in holders(agent.state_dir)))
    agent.kill()
    Path("go").touch()
    cluster.await_state(receipt.submission, "queued")
    cluster.client.cancel(receipt)
    done = cluster.cli("delete", receipt.submission, "--yes")
    assert done.returncode == 0 and b"when they are back: n1" in done.stderr
    assert holders(agent.state_dir)
    controller.kill()
    controller.start()
    agent.start()
    until(lambda: b"n1" not in cluster.cli("delete", receipt.submission).stderr and not holders(cluster.folder))


@pytest.mark.parametrize("victim", ["controller", "broker"])
def test_a_kill_in_the_middle_is_made_up_for(cluster, victim):
    controller, client = cluster.add_controller(), cluster.client
    controller.await_event("active")
    for name, repeat in (("sweep", 1), ("sweep", 300)):
        client.cancel(client.submit(["echo", MARKER * (repeat > 1)], name=name, repeat=repeat))
    command = cluster.command("delete", "sweep", "--yes")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
        until(lambda: 0 < cluster.count_of("BENCHFLEET_RESULTS") < 300 and cluster.count_of("BENCHFLEET_DELETIONS"))
        part = controller if victim == "controller" else cluster.broker
        part.kill()
        first.kill()
    part.start()
    again = cluster.cli("delete", "sweep", "--yes")
    assert again.returncode == 0 and b"sweep (@2) has been deleted" in again.stderr
    assert [record.id for record in client.jobs()] == [one["id"] for one in cluster.stored_results()] == [1]
    assert holders(cluster.folder) == []
