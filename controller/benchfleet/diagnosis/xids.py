"""Rules for the Xid lines of NVIDIA's driver, made from the table that the agent uses too."""

from benchfleet.diagnosis.rule import RuleEntry
from benchfleet_proto.xid import XIDS

# The kernel writes "Xid (PCI:0000:01:00): 79, ...". Monitors and people write "Xid 79" or "XID error: 79".
_BEFORE_CODE = r"\bXid( \([^)]*\):|( errors?| code)?[:=]?) ?"


def xid_entries() -> list[RuleEntry]:
    by_meaning: dict[tuple[str, str], list[int]] = {}
    for code, xid in XIDS.items():
        if xid.category != "none":
            by_meaning.setdefault((xid.category, xid.meaning), []).append(code)
    entries = [
        RuleEntry(
            id=f"xid-{codes[0]}",
            pattern=_pattern(codes),
            category=category,
            example=f"NVRM: Xid (PCI:0000:01:00): {codes[0]}, pid=1",
            advice=f"The driver logged an Xid: {meaning}. Read `dmesg` around it, and test the GPU if it comes back.",
        )
        for (category, meaning), codes in by_meaning.items()
    ]
    unlisted = RuleEntry(
        id="xid-other",
        pattern=r"NVRM: Xid\b",
        unless=_pattern([code for code, xid in XIDS.items() if xid.category == "none"]),
        category="gpu_hardware",
        strength="weak",
        example="NVRM: Xid (PCI:0000:01:00): 999, pid=1",
    )
    return [*entries, unlisted]


def _pattern(codes: list[int]) -> str:
    return rf"{_BEFORE_CODE}({'|'.join(map(str, codes))})\b"
