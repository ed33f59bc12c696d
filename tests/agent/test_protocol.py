"""Orders that are lost, late, repeated or broken."""

import msgspec

from benchfleet_agent.keeper import protocol
from benchfleet_agent.outbox import Outbox
from benchfleet_proto import messages, subjects
from benchfleet_proto.messages import Describe, Exit, Forget, Kill, Offer, Probe, Refuse, Report
from tests.support.fake_controller import assignment, is_alive
from tests.support.waiting import eventually


async def test_beats_carry_the_inventory_until_it_is_welcomed(controller, make_agent):
    controller.welcomes = False
    await controller.meet(make_agent("--simulate", "pcie-4", "--gpus", "1,2", "--label", "rack=a", "--start-drained"))
    inventory = (await controller.next_beat()).inventory
    assert [gpu.index for gpu in inventory.topology.gpus] == [1, 2]
    assert (inventory.slots, inventory.labels, inventory.start_drained) == (2, {"rack": "a"}, True)
    assert inventory.address == "127.0.0.1"

    controller.welcomes, controller.heartbeat_seconds = True, 0.1
    await eventually(lambda: controller.beats[-1].inventory is None)
    controller.welcomes = False
    await controller.send(Probe(), session=None)
    await eventually(lambda: controller.beats[-1].inventory)
    sequences = [beat.sequence for beat in controller.beats]
    assert sequences == sorted(set(sequences))


async def test_an_attempt_runs_once_and_is_reported_until_forgotten(controller, agent, tmp_path):
    job = assignment(f"echo ran >>{tmp_path}/ledger; until test -e {tmp_path}/go; do sleep 0.01; done", job=41)
    await controller.send(job, job, Forget(job.token), Describe(job.token))
    assert await eventually(lambda: controller.offers.get(job.token)) == job
    beat = await controller.next_beat()
    assert [(held.token, held.cluster, held.ended) for held in beat.attempts] == [(job.token, "c1", False)]
    assert beat.highest_job == 41

    (tmp_path / "go").touch()
    first = await controller.exit_of(job)
    controller.exits.clear()
    await controller.send(job)
    assert await controller.exit_of(job) == first

    await controller.send(Forget(job.token))
    await eventually(lambda: not controller.beats[-1].attempts)
    controller.exits.clear()
    await controller.send(job)
    assert (await controller.exit_of(job)).stop == "lost"
    assert (tmp_path / "ledger").read_text() == "ran\n"


async def test_orders_that_must_not_start_anything(controller, agent, tmp_path):
    killed, deposed, elsewhere, anyone = (assignment(f"touch {tmp_path}/ran") for _ in range(4))
    controller.epoch = 5
    await controller.send(Kill(killed.token, "cancelled"))
    assert (await controller.exit_of(killed)).stop == "cancelled"
    await controller.send(killed)
    await controller.send(deposed, epoch=4)
    await controller.send(elsewhere, session="another")
    await controller.send(anyone, session=None)
    ending, _ = await controller.run("true")
    beat = await controller.next_beat()
    assert ([held.token for held in beat.attempts], beat.epoch) == ([ending.token], 5)
    assert not (tmp_path / "ran").exists()

    controller.cluster, controller.epoch = "c2", 1
    await controller.run("true")
    assert (await controller.next_beat()).cluster == "c2"


async def test_malformed_messages_cost_only_themselves(controller, agent):
    for garbage in (
        b"",
        b"\xc1",
        b'{"seq": 1}',
        b"\x81\xa1x" + b"\x91" * 100_000,
        msgspec.msgpack.encode({"epoch": -1}),
    ):
        await controller.nats.publish(subjects.orders("n1"), garbage)
    job = assignment("true")
    await controller.send({"type": "FromTheFuture"}, {"type": "Forget", "token": "../../x"}, job)
    assert (await controller.exit_of(job)).steps[0].exit_code == 0
    assert '"dropped": 1' in agent.output.read_text()


async def test_a_refused_agent_ends_its_attempts_and_says_why(controller, agent):
    job = assignment("echo $$; exec sleep 300")
    await controller.send(job)
    while not (pid := (await controller.logs(job))[0]):
        await controller.next_beat()
    await controller.send(Refuse("the name is in use by the agent at host-b"))
    await eventually(lambda: agent.process.poll() is not None)
    assert agent.process.returncode == 2 and "host-b" in agent.output.read_text()
    assert not is_alive(int(pid))


def test_reports_stay_under_the_message_limit():
    outbox = Outbox()
    for _ in range(5):
        outbox.report(Offer(assignment("x" * 500_000)))
    for number in range(2000):
        outbox.report(Exit(token=f"{number:016x}", detail="y" * 2000))
    batches = list(outbox.take_batches())
    assert sum(map(len, batches)) == 2005
    assert all(len(msgspec.msgpack.encode(Report(session="s", sequence=1, items=items))) < 2**20 for items in batches)


def test_the_keeper_keeps_the_times_that_the_protocol_promises():
    assert (protocol.QUIET_SECONDS, protocol.KILL_GRACE_SECONDS) == (
        messages.QUIET_SECONDS,
        messages.KILL_GRACE_SECONDS,
    )
