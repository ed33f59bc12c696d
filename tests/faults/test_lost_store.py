"""The broker comes back with less than it acknowledged. That must cost no more than what was lost."""

import shutil
import signal

import pytest

from tests.support.gated import WHOLE_LOG, GatedJob
from tests.support.waiting import until


@pytest.mark.parametrize("controller_survives", [True, False], ids=["from memory", "from agents"])
@pytest.mark.parametrize("store", ["shortened", "empty"])
def test_running_jobs_are_adopted_and_ids_are_not_used_again(cluster, store, controller_survives):
    controller, broker, backup = cluster.add_controller(), cluster.broker, cluster.folder / "backup"
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    early = GatedJob(cluster).started()
    broker.kill(signal.SIGTERM)
    shutil.copytree(broker.store, backup)
    broker.start()
    cluster.await_nodes("n1")
    finished = GatedJob(cluster)
    finished.succeeds()
    goes_on, ends = GatedJob(cluster).started(), GatedJob(cluster).started()
    queued = GatedJob(cluster, gpus=4) if controller_survives else None

    broker.kill()
    ends.end()
    shutil.rmtree(broker.store)
    if store == "shortened":
        backup.rename(broker.store)
    if not controller_survives:
        controller.kill()
        shutil.rmtree(controller.state_dir)
        controller.start()
    broker.start()

    cluster.await_nodes("n1")
    until(lambda: {early.id, goes_on.id, ends.id} <= {record.id for record in cluster.client.jobs()})
    later = GatedJob(cluster, gpus=0)
    assert later.id > (queued or ends).id
    jobs = [job for job in (ends, early, goes_on, queued, later) if job]
    for job in jobs:
        job.succeeds()
    assert len(finished.starts) == 1
    assert sorted(result["id"] for result in cluster.stored_results()) == sorted(job.id for job in jobs)


def test_a_journal_that_lost_more_than_the_results_did_makes_no_second_result(cluster):
    controller, broker = cluster.add_controller(), cluster.broker
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    job = GatedJob(cluster).started()
    journal, backup = next(broker.store.rglob("BENCHFLEET_JOURNAL")), cluster.folder / "backup"
    broker.kill(signal.SIGTERM)
    shutil.copytree(journal, backup)
    broker.start()
    record = job.succeeds()

    controller.kill()
    broker.kill(signal.SIGTERM)
    shutil.rmtree(journal)
    backup.rename(journal)
    broker.start()
    controller.start()
    cluster.await_nodes("n1")
    GatedJob(cluster).succeeds()
    assert [result["id"] for result in cluster.stored_results()] == [1, 2]
    assert (cluster.client.show(job.id), cluster.client.logs(job.id), len(job.starts)) == (record, WHOLE_LOG, 1)


def test_a_standby_never_mends_the_store_from_what_it_knew_long_ago(cluster):
    first = cluster.add_controller()
    first.await_event("active")
    cancelled = GatedJob(cluster)
    second = cluster.add_controller()
    first.freeze()
    second.await_event("active")
    cluster.client.cancel(cancelled.id)
    first.thaw()
    first.await_event("deposed")

    second.kill()
    cluster.broker.kill()
    shutil.rmtree(cluster.broker.store)
    cluster.broker.start()
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    GatedJob(cluster).succeeds()
    assert (cancelled.starts, cluster.client.status().jobs) == ([], {"queued": 0, "running": 0})
