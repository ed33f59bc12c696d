"""Each part is killed or restarted in mid-run."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from benchfleet import Client
from benchfleet.bus import jetstream
from benchfleet_proto import subjects
from tests.support.gated import WHOLE_LOG, GatedJob, on_bus
from tests.support.waiting import until


def test_jobs_go_on_and_are_adopted_whatever_is_killed(cluster):
    controller, agent, broker = cluster.add_controller(), cluster.add_agent("n1"), cluster.broker
    cluster.await_nodes("n1")
    throughout = GatedJob(cluster).started()
    queued = GatedJob(cluster, gpus=4, priority=-1)
    with Client(cluster.url) as watcher, ThreadPoolExecutor() as threads:
        assert watcher.show(throughout.id).state == "running"
        followed = threads.submit(lambda: b"".join(watcher.iter_logs(throughout.id, follow=True)))
        try:
            ended = []
            for how, victims in [
                (signal.SIGKILL, [agent]),
                (signal.SIGKILL, [controller]),
                (signal.SIGKILL, [broker]),
                (signal.SIGTERM, [agent, controller, broker]),
                (signal.SIGKILL, [broker, controller, agent]),
            ]:
                meanwhile = GatedJob(cluster).started()
                for victim in victims:
                    victim.kill(how)
                meanwhile.end()
                if len(victims) > 1 and how == signal.SIGKILL:
                    shutil.rmtree(controller.state_dir)
                for victim in victims:
                    victim.start()
                ended.append(meanwhile.succeeds())
                assert throughout.is_alive()
            throughout.succeeds()
        finally:
            cluster.client.cancel(throughout.id)
        assert followed.result(30) == WHOLE_LOG
    queued.succeeds()
    assert cluster.client.jobs(*(record.id for record in ended)) == ended
    assert sorted(result["id"] for result in cluster.stored_results()) == list(range(1, 8))


def test_a_submit_that_is_sent_again_makes_no_second_job(cluster, proxy):
    controller = cluster.add_controller()
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    ledger = cluster.folder / "ledger"
    with Client(proxy.url) as client, ThreadPoolExecutor() as threads:
        client.status()
        proxy.partition(replies_only=True)
        receipt = threads.submit(client.submit, ["sh", "-c", f"echo ran >> {ledger}"], repeat=2)
        until(lambda: len(cluster.stored_results()) == 2)
        # The repeat reaches a controller that knows the first only from the broker.
        controller.kill()
        shutil.rmtree(controller.state_dir)
        controller.start()
        cluster.await_nodes("n1")
        proxy.heal(reset=True)
        assert list(receipt.result(60).ids) == [1, 2]
    assert [record.id for record in cluster.client.jobs()] == [1, 2]
    assert ledger.read_text() == "ran\nran\n"


def test_the_broker_is_away_past_its_duplicate_window_and_the_reconnect_limit(cluster, proxy):
    cluster.add_controller("--node-timeout=5s")
    cluster.add_agent("n1", server=proxy.url)
    cluster.await_nodes("n1")

    async def shorten_windows(connection):
        for stream in (subjects.JOURNAL_STREAM, subjects.RESULTS_STREAM, subjects.LOGS_STREAM):
            config = (await jetstream.stream_info(connection, stream)).config
            await jetstream.call(connection, f"STREAM.UPDATE.{stream}", config | {"duplicate_window": 10**9})

    on_bus(cluster.url, shorten_windows)
    goes_on, ends = GatedJob(cluster).started(), GatedJob(cluster).started()
    # The agent never hears that these chunks were stored, so it sends them again after the outage.
    proxy.partition(replies_only=True)
    ends.end()
    cluster.broker.kill()
    proxy.heal(reset=True)
    default_reconnect_limit = 60
    until(lambda: proxy.turned_away > default_reconnect_limit, timeout=60)
    cluster.broker.start()
    assert [job.succeeds().warnings for job in (ends, goes_on)] == [[], []]
