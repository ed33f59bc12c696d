"""The storm of `test_simulation`, while nodes also leave or are removed, and new agents take their names."""

import pytest

from benchfleet.server.scheduler import changes
from benchfleet.server.scheduler.snapshot import snapshot
from benchfleet_proto.changes import Change
from benchfleet_proto.messages import Condition, Heartbeat
from tests.server.scheduler.test_simulation import STORMY_SECONDS, World, visible
from tests.support.bench import replayed


class ChangingWorld(World):
    departures = 0

    def disturb(self):
        agent = self.chance.choice(list(self.agents.values()))
        if self.chance.random() > 0.02 or agent.name not in self.core.state.fleet.nodes:
            if any(node.in_service for node in self.core.state.fleet.nodes.values()):
                super().disturb()
            return
        if self.chance.random() < 0.5:
            self.core.forget(agent.name, "x")
        else:
            last = Heartbeat(
                incarnation=agent.incarnation,
                session=agent.session,
                sequence=next(agent.sequence),
                inventory_digest="digest",
                condition=Condition(leaving="its time was up"),
                is_last=True,
            )
            agent.send(lambda core: core.hear_beat(agent.name, last))
        self.departures += 1
        self.ever_lost.add(agent.name)
        agent.reboot()
        agent.away_until = self.now + self.chance.uniform(0, 8)


@pytest.mark.parametrize("seed", range(2))
def test_no_job_is_lost_stuck_or_started_twice_while_nodes_come_and_go(seed):
    world = ChangingWorld(seed)
    while world.now < STORMY_SECONDS:
        world.tick()
    world.stormy = False
    world.commit()
    state = world.core.state
    assert visible(replayed(world.journal)) == visible(state) == visible(replayed(snapshot(state)))
    changes.change_jobs(world.core.context, [(1, state.next_id)], Change(paused=False), "x")
    while world.core.state.jobs:
        world.tick()
        assert world.now < 6 * STORMY_SECONDS, "jobs are stuck"
    assert world.results.keys() == world.acknowledged and world.departures > 3
    assert set(world.starts.values()) == {1}, "an attempt was started twice"
