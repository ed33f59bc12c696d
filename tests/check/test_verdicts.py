"""The check's plan and verdicts, on made-up fleets of real GPUs whose jobs report what a test says."""

from itertools import combinations, count

import pytest
from msgspec.structs import asdict, replace

from benchfleet.check import plan
from benchfleet.check.report import Report
from benchfleet.check.survey import Survey
from benchfleet.check.verdicts import Judgement
from benchfleet.check.view import report_table
from benchfleet.jobfile import load_job
from benchfleet.server.scheduler.pairing import rounds_of_pairs
from benchfleet_proto.api import GpuView, NodeView
from benchfleet_proto.record import Metric, NodeShare, Reason
from benchfleet_proto.shapes import load_shape
from tests.support.records import attempt, job

_addresses = count(1)


def node(name, shape="pcie-4", model="H100", network=None, **states):
    """`gpu1="drained"` sets a GPU's state."""
    topology = load_shape(shape)
    gpus = [GpuView(**asdict(gpu) | {"model": model, "simulated": False}) for gpu in topology.gpus]
    gpus = [
        replace(gpu, state=state, reason=state) if (state := states.get(f"gpu{gpu.index}")) else gpu for gpu in gpus
    ]
    address, state = f"host{next(_addresses)}", states.get("state", "ready")
    return NodeView(name=name, state=state, gpus=gpus, links=topology.links, address=address, network=network)


def fleet(size, shape="pcie-4"):
    return [node(f"n{at}", shape) for at in range(size)]


class Check:
    """`outcome(name, metric)` gives a part's speed as a share of the usual, `wrong`, or the category of its failure."""

    def __init__(self, nodes, outcome=lambda name, metric: 1, levels=None, disturbances=()):
        self._outcome, self._disturbances = outcome, list(disturbances)
        self.survey, self.batches, self.notes = Survey(nodes, on_drained=False), [], []
        for stage in ("gpu", "node", "network"):
            for batch in plan.batches(stage, self.survey, self.survey.nodes, self.notes):
                self.batches.append(batch)
                for record in filter(self.survey.is_wanted, getattr(self, f"_{stage}_jobs")(batch)):
                    self.survey.take(stage, record)
        self.judgement = Judgement(self.survey, levels or {})
        self.levels = (levels or {}) | self.judgement.new_levels
        self.parts = {part.name: part for part in self.judgement.parts}
        self.not_ok = {name: part.verdict for name, part in self.parts.items() if part.verdict != "ok"}
        self.drained = [part.name for part in self.judgement.to_drain]

    def _gpu_jobs(self, batch):
        for name in batch.nodes:
            for gpu in self.survey.nodes[name].gpus:
                figures = [(f"{name}:{gpu.index}", metric) for metric in ("matmul", "memory", "to_gpu", "from_gpu")]
                yield self._job({"node": name, "gpu": str(gpu.index)}, {name: [gpu]}, figures)

    def _node_jobs(self, batch):
        for name in batch.nodes:
            gpus = self._usable(name, batch)
            links = [(f"{name}:{one.index},{other.index}", "copy") for one, other in combinations(gpus, 2)]
            yield self._job({"node": name}, {name: gpus}, [*links, (name, "all_reduce")])

    def _network_jobs(self, batch):
        places = {name: tuple((self.survey.nodes[name].network or "").split("/")) for name in batch.nodes}
        for pair in (pair for pairs in rounds_of_pairs(places) for pair in pairs):
            gpus = {name: self._usable(name, batch) for name in pair}
            yield self._job({"node": ",".join(pair)}, gpus, [(",".join(pair), "all_reduce")])

    def _usable(self, name, batch):
        return [gpu for gpu in self.survey.nodes[name].gpus if gpu.state == "free"][: batch.gpus]

    def _job(self, params, gpus, figures):
        metrics, cause = [Metric(name="ready", value=1)], None
        for name, metric in figures:
            outcome, labels = self._outcome(name, metric), {"gpu": name.partition(":")[2]} if ":" in name else {}
            if isinstance(outcome, str) and outcome != "wrong":
                metrics, cause = metrics * (outcome != "user_error"), outcome
                break
            cause = "wrong_result" if outcome == "wrong" else cause
            metrics.append(Metric(name=metric, value=100 * (1 if outcome == "wrong" else outcome), labels=labels))
            metrics.append(Metric(name="wrong_values", value=outcome == "wrong", labels=labels))
        shares = [
            NodeShare(
                node=name,
                gpus=tuple(gpu.index for gpu in own),
                gpu_model=own[0].model,
                network=self.survey.nodes[name].network,
            )
            for name, own in gpus.items()
        ]
        ran = replace(attempt(cause=cause, disturbances=self._disturbances), nodes=shares)
        return job(*metrics, on=ran, params=params)


def only(part, outcome, metric=None):
    return lambda name, measured: outcome if name == part and metric in (None, measured) else 1


def touching(*nodes, outcome=0.6):
    return lambda name, _: outcome if ":" not in name and "," in name and {*nodes} & {*name.split(",")} else 1


def test_a_sound_fleet_passes_with_a_verdict_for_each_gpu_link_and_node():
    check = Check(fleet(3))
    assert (check.not_ok, check.drained, check.judgement.verdict) == ({}, [], "ok")
    assert len(check.parts) == 3 + 3 * 4 + 3 * 6 + 3
    for batch in check.batches:
        assert load_job(batch.job_file, batch.options).resources.on == ("n0", "n1", "n2")


@pytest.mark.parametrize(("outcome", "verdict"), [(0.85, "slow"), ("wrong", "failed"), ("kernel_fault", "failed")])
def test_a_bad_gpu_is_drained_alone(outcome, verdict):
    check = Check(fleet(3), only("n1:2", outcome, "matmul"))
    assert {name: word for name, word in check.not_ok.items() if word != "unrated"} == {"n1": verdict, "n1:2": verdict}
    assert (check.drained, check.judgement.verdict) == (["n1:2"], "failed")


def test_a_gpu_that_slows_its_links_and_its_nodes_all_reduce_is_drained_alone():
    check = Check(
        fleet(4), lambda name, _: 0.5 if name == "n1" or (name[:3] == "n1:" and "2" in name[3:] != "2") else 1
    )
    assert check.drained == ["n1:2"] and check.parts["n1:2"].reason == "each of its 3 links is slow or fails"


def test_one_bad_link_is_drained_by_its_ends():
    assert Check(fleet(3), only("n0:1,3", "wrong")).drained == ["n0:1", "n0:3"]


def test_a_node_whose_gpus_are_all_slow_is_drained_whole_even_if_it_is_one_of_two():
    assert Check(fleet(2), lambda name, _: 0.5 if name.startswith("n1") else 1).drained == ["n1"]


def test_peers_are_of_one_model_and_one_kind_of_link():
    nodes = [*fleet(2, "bridged-8"), node("old1", model="T4"), node("old2", model="T4")]
    bridges = {f"n{at}:{gpu},{gpu + 1}" for at in (0, 1) for gpu in (0, 2, 4, 6)}
    check = Check(nodes, lambda name, _: 0.1 if "old" in name else 10 if name in bridges else 1)
    assert set(check.not_ok.values()) == {"unrated"} and list(check.not_ok) == ["n0,n1", "old1,old2"]


def test_a_lone_gpu_is_unrated_and_then_held_to_its_past():
    first = Check(fleet(1, "single"))
    assert first.not_ok == {"n0": "unrated", "n0:0": "unrated"} and first.judgement.verdict == "ok"
    assert Check(fleet(1, "single"), levels=first.levels).not_ok == {}
    assert Check(fleet(1, "single"), lambda *_: 0.8, first.levels).drained == ["n0"]
    assert Check([node("n0", "single", "T4")], lambda *_: 0.1, first.levels).drained == []


def test_neither_a_lasting_fault_nor_a_slide_becomes_normal_until_it_is_accepted():
    levels, verdicts = {}, []
    for speed in (1, 0.94, 0.88, 0.88, 0.88):
        check = Check(fleet(1, "single"), lambda *_, speed=speed: speed, levels)
        levels = check.levels
        verdicts.append(check.parts["n0:0"].verdict)
    assert verdicts == ["unrated", "ok", "slow", "slow", "slow"]
    assert Check(fleet(1, "single"), lambda *_: 0.88, check.judgement.own_levels()).not_ok == {}


def test_a_gpu_that_was_slow_from_the_first_is_still_slow_when_checked_alone():
    first = Check(fleet(3, "single"), only("n0:0", 0.7))
    assert Check(fleet(1, "single"), only("n0:0", 0.7), first.levels).not_ok == {"n0": "slow", "n0:0": "slow"}


def test_what_is_wrong_with_the_whole_fleet_drains_nothing():
    slower = Check(fleet(3), lambda *_: 0.7, Check(fleet(3)).levels)
    broken = Check(fleet(3), lambda _, metric: "collective_timeout" if metric == "all_reduce" else 1)
    assert [(check.judgement.verdict, check.drained) for check in (slower, broken)] == [("failed", [])] * 2


@pytest.mark.parametrize("category", ["user_error", "unsupported", "driver", "gpu_oom", "node_lost"])
def test_missing_software_is_no_fault_of_the_hardware(category):
    check = Check(fleet(3), lambda name, _: category if name.startswith("n2") else 1)
    assert (check.parts["n2"].verdict, check.drained, check.judgement.verdict) == ("unchecked", [], "incomplete")
    assert check.batches[-1].nodes == ["n0", "n1"]


def test_a_gpu_that_was_slow_beside_a_stranger_is_not_judged():
    check = Check(fleet(3), only("n0:0", 0.5), disturbances=[Reason("foreign_process", "pid 7 used GPU 0")])
    assert (check.parts["n0:0"].verdict, check.drained) == ("unchecked", [])


@pytest.mark.parametrize(("outcome", "verdict"), [(0.6, "slow"), ("collective_timeout", "failed")])
@pytest.mark.parametrize("size", [3, 9])
def test_a_node_with_a_bad_network_is_drained_and_its_partners_are_not(size, outcome, verdict):
    check = Check(fleet(size), touching("n1", outcome=outcome))
    assert {name: word for name, word in check.not_ok.items() if "," not in name} == {"n1": verdict}
    assert check.drained == ["n1"] and check.parts["n0,n1"].reason == "n1 is to blame"
    assert {figure.peer_median for part in check.parts.values() for figure in part.figures} <= {100, None}


def test_a_slow_switch_drains_no_node():
    check = Check([node(f"n{at}", network=f"top/leaf{at // 3}") for at in range(9)], touching("n3", "n4", "n5"))
    assert [name for name in check.not_ok if "," not in name] == ["top/leaf1"] and check.drained == []


def test_what_is_out_of_use_is_named_and_gets_no_job():
    nodes = [node("a", gpu0="drained", gpu1="foreign", gpu2="quarantined"), node("b"), node("c", state="lost")]
    check = Check([*nodes, node("d", state="draining")])
    verdicts = [check.parts[name].verdict for name in ("a:0", "a:1", "a:2", "a:3", "c", "d")]
    assert verdicts == ["skipped", "unchecked", "failed", "ok", "unchecked", "skipped"] and check.drained == []
    assert [batch[1:] for batch in check.batches] == [
        (["a", "b"], False, None),
        (["b"], False, 4),
        (["a", "b"], False, 1),
    ]


def test_a_large_fleets_table_keeps_to_its_nodes_and_its_faults():
    check = Check(fleet(40), only("n7:1", 0.5, "memory"))
    table = report_table(Report(verdict="failed", parts=check.judgement.parts), every_part=False)
    assert len(table.rows) == 41 and "memory is 50% below its peers' 100" in table.text()


def test_simulated_gpus_are_one_cpu_so_only_all_of_a_nodes_can_be_slow():
    nodes = [replace(one, simulated=True) for one in fleet(3)]
    survey = Survey(nodes, on_drained=False)
    for one, speeds in zip(nodes, ([100] * 4, [40, 100, 60, 90], [40] * 4), strict=True):
        metrics = [Metric(name="matmul", value=speed, labels={"gpu": str(at)}) for at, speed in enumerate(speeds)]
        survey.take("gpu", job(*metrics, params={"node": one.name}))
    assert {part.nodes for part in Judgement(survey, {}).parts if part.verdict == "slow"} == {("n2",)}


@pytest.mark.parametrize(("simulated", "verdict"), [(True, "ok"), (False, "failed")])
def test_cpus_that_are_all_busier_than_at_the_last_check_are_held_to_their_peers_alone(simulated, verdict):
    nodes = [replace(one, simulated=simulated) for one in fleet(3)]
    busy = {"levels": Check(nodes).levels, "disturbances": [Reason("cpu_contention", "it waited for a core")]}
    assert Check(nodes, lambda *_: 0.4, **busy).judgement.verdict == verdict
    assert Check(nodes, lambda name, _: 0.1 if name.startswith("n1:") else 0.4, **busy).drained == ["n1"]
