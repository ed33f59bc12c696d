import pytest

from tests.support.fake_controller import AgentProcess, FakeController


@pytest.fixture
async def controller(broker):
    fake = await FakeController().start(broker.url)
    yield fake
    await fake.nats.close()


@pytest.fixture
def make_agent(broker, tmp_path):
    made = []

    def make(*flags, state=tmp_path / "state", **options):
        made.append(AgentProcess(broker.url, state, "--node", "n1", *flags, **options))
        return made[-1]

    yield make
    for process in made:
        process.close()
        assert "Traceback" not in process.output.read_text()
        assert not any(errors.read_text() for errors in process.state.glob("keeper.log"))


@pytest.fixture
async def agent(controller, make_agent):
    return await controller.meet(make_agent())
