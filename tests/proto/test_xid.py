from benchfleet_proto.categories import DEFAULT_ACTIONS
from benchfleet_proto.xid import XIDS


def test_every_category_exists_and_only_a_failure_makes_a_gpu_unfit():
    assert {xid.category for xid in XIDS.values()} <= DEFAULT_ACTIONS.keys()
    assert {xid.category for xid in XIDS.values() if xid.unfit} == {"gpu_hardware", "gpu_hang"}


def test_what_a_faulty_program_can_cause_leaves_the_gpu_in_service():
    assert not any(XIDS[code].unfit for code in (13, 31, 43, 45, 68, 109))


def test_codes_that_are_often_confused():
    assert XIDS[63][:2] == ("none", False)
    assert XIDS[64][:2] == ("gpu_hardware", True)
    assert XIDS[94][:2] == ("gpu_hardware", False)
    assert XIDS[95][:2] == XIDS[120][:2] == XIDS[79][:2] == ("gpu_hardware", True)
