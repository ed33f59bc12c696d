"""A stand-in for nvidia-smi's queries. Any other use, such as one that sets something, is written to `refused`."""

import sys
from pathlib import Path

HOST = Path(__file__).parents[1]
FLAWS = (HOST / "flaws").read_text().split()
FIELDS = {
    "uuid": ("uuid", str),
    "name": ("name", lambda name: f"{name} NVL" if "other_name" in FLAWS else name),
    "driver_version": ("../driver/version", str),
    "pci.bus_id": ("pci", str),
    "compute_cap": ("capability", lambda number: f"{int(number) / 10}"),
    "compute_mode": ("uuid", lambda _: "Default"),
    "mig.mode.current": ("mig", lambda mode: "Enabled" if int(mode) else "Disabled"),
    "pcie.link.gen.max": ("max_generation", str),
    "pcie.link.width.max": ("max_width", str),
    "fabric.clusterUuid": ("cluster", str),
    "fabric.cliqueId": ("clique", lambda clique: str(int(clique) + ("other_clique" in FLAWS))),
    "memory.total": ("memory", lambda size: str(int(size) >> 20)),
    "memory.used": ("used", lambda size: str(int(size) >> 20)),
    "utilization.gpu": ("utilisation", str),
    "power.draw": ("power", lambda milliwatts: f"{int(milliwatts) / 1000:.2f}"),
    "enforced.power.limit": ("power_limit", lambda milliwatts: f"{int(milliwatts) / 1000:.2f}"),
    "temperature.gpu": ("temperature", str),
    "clocks.sm": ("clock1", str),
}


def field(card, name):
    file, convert = FIELDS[name]
    return convert((card / file).read_text()) if (card / file).exists() else "[N/A]"


def answer(arguments):
    cards = sorted(HOST.glob("nvml/[0-9]"))
    match [part for argument in arguments for part in argument.split("=")]:
        case ["-L"] | ["-q"]:
            return [f"GPU {card.name}: {field(card, 'name')} (UUID: {field(card, 'uuid')})" for card in cards]
        case ["topo", "-m"]:
            rows = [[f"GPU{a.name}", *(" X " if a == b else "PHB" for b in cards), "0-1", "0"] for a in cards]
            return map("\t".join, [["", *(row[0] for row in rows), "CPU Affinity", "NUMA Affinity"], *rows])
        case ["--query-gpu", "uuid", "--format", "csv,noheader,nounits"]:
            return [field(card, "uuid") for card in cards]
        case [query, names, "--id", uuid, "--format", "csv,noheader,nounits"]:
            (card,) = (card for card in cards if field(card, "uuid") == uuid)
            if query == "--query-gpu":
                return [", ".join(field(card, name) for name in names.split(","))]
            if (query, names) == ("--query-compute-apps", "pid"):
                return [process.partition(":")[0] for process in (card / "smi_computing").read_text().split()]
    (HOST / "refused").write_text(" ".join(arguments))
    sys.exit("Invalid combination of input arguments.")


if __name__ == "__main__":
    for line in answer(sys.argv[1:]):
        print(line)
