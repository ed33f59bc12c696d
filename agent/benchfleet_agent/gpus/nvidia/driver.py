"""A host's NVIDIA cards as a whole: starting NVML, numbering, links, and the stream of Xid events."""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any

import pynvml
from msgspec.structs import replace

from benchfleet_agent.gpus.card import Card, Device, Fault, Reading, Survey
from benchfleet_agent.gpus.host import Host, entries, read
from benchfleet_agent.gpus.lane import Lane
from benchfleet_agent.gpus.nvidia.card import NO_INSTANCE, XID_EVENT, Identity, NvidiaCard, address_of
from benchfleet_agent.gpus.nvidia.nvml import ask
from benchfleet_proto.topology import Gpu

EVENT_WAIT_SECONDS = 5

_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_PEER_READ = 0  # pynvml's constant for this is a tuple, which ctypes refuses.
_PEER_REFUSALS = range(1, 6)  # 0 is yes, and 6 is unknown.


class _AbsentCard(Card):
    def probe(self, with_processes: bool) -> Reading:
        return Reading(Fault("lost", "the GPU is on the PCI bus, but the driver could not start it"))


class Driver:
    def __init__(self, host: Host, on_xid: Callable[[], None]) -> None:
        """`on_xid` is called from another thread."""
        self._host = host
        self._on_xid = on_xid
        self._lane = Lane()
        self._closed = threading.Event()
        self._cards: list[NvidiaCard] = []
        self._absent: dict[str, _AbsentCard] = {}
        self._driver: str | None = None
        self._events: Any = None
        self._pcie: dict[tuple[NvidiaCard, NvidiaCard], tuple[str | None, bool]] = {}

    async def survey(self, seconds: float) -> Survey:
        """Takes at most three times `seconds`. What has answered once is not asked again."""
        try:
            if not self._cards:
                await self._lane.call(self._start, seconds)
        except TimeoutError:
            return Survey(problem=f"NVML did not start within {seconds:g} s", complete=False)
        except pynvml.NVMLError as error:
            return Survey(problem=f"NVML: {error}", complete=False)

        async def identify(card: NvidiaCard) -> None:
            with contextlib.suppress(TimeoutError):
                await card.lane.call(partial(card.identify, self._driver, self._events), seconds)

        await asyncio.gather(*(identify(card) for card in self._cards if not card.identity))
        survey = self._number(absent := self._find_absent())
        if self._cards and all(card.denied for card in self._cards):
            return Survey(problem="this user may not open /dev/nvidia*", complete=False)
        try:
            await self._lane.call(self._read_pairs, seconds)
        except TimeoutError:
            survey.complete = False
        self._link(survey)
        if absent or not self._cards:
            survey.complete = False
        return survey

    def close(self) -> None:
        # No nvmlShutdown: it would wait for a call that hangs, or free what that call is using.
        self._closed.set()
        for lane in [self._lane, *(card.lane for card in [*self._cards, *self._absent.values()])]:
            lane.close()

    def _start(self) -> None:
        if self._cards:
            return
        pynvml.nvmlInit()
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError:
            pynvml.nvmlShutdown()
            raise
        if not count:
            pynvml.nvmlShutdown()  # Only a fresh start looks for cards again.
            return
        with contextlib.suppress(pynvml.NVMLError):
            self._driver = pynvml.nvmlSystemGetDriverVersion()
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
            threading.Thread(target=self._listen, name="xid", daemon=True).start()
        self._cards = [NvidiaCard(self._host, position) for position in range(count)]

    def _listen(self) -> None:
        while not self._closed.is_set():
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, EVENT_WAIT_SECONDS * 1000)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    self._closed.wait(1)  # With a card lost, every wait may fail at once.
                continue
            instance = None if event.gpuInstanceId == NO_INSTANCE else event.gpuInstanceId
            for card in self._cards:
                if event.eventType & XID_EVENT and card.handle and address_of(card.handle) == address_of(event.device):
                    sliced = card.identity is not None and card.identity.slices is not None
                    card.xids[event.eventData, instance if sliced else None] = time.monotonic()
                    self._on_xid()

    def _find_absent(self) -> list[Gpu]:
        """Cards that the kernel's driver took on and NVML leaves out, though nothing denies them to us."""
        listed = [card.identity.gpu.pci if card.identity else None for card in self._cards if not card.denied]
        if not listed or None in listed:
            return []
        folder = self._host.root / "proc/driver/nvidia/gpus"
        absent = []
        for address in entries(folder):
            facts = dict(re.findall(r"^([\w ]+):[ \t]*(.*)$", read(folder / address / "information"), re.MULTILINE))
            ours = self._host.may_open(f"nvidia{facts.get('Device Minor')}") and facts.get("GPU Excluded") != "Yes"
            if ours and address.lower() not in listed:
                absent.append(Gpu(index=0, vendor="nvidia", pci=address.lower(), driver=self._driver))
        return absent

    def _number(self, absent: list[Gpu]) -> Survey:
        """Cards in PCI order, as nvidia-smi has them, then slices. A card that fails keeps its number."""
        places: list[tuple[Card, Identity | None]] = [(card, card.identity) for card in self._cards]
        for gpu in absent:
            address = gpu.pci or ""
            if address not in self._absent:
                self._absent[address] = _AbsentCard()
            before = sum(1 for _, known in places if not known or (known.gpu.pci or "") < address)
            places.insert(before, (self._absent[address], Identity(gpu)))
        # Numbers suit more programs than UUIDs do, but CUDA's match ours only while it can use every card.
        numbers_hold = not absent and all(known and known.slices is None for _, known in places)
        survey = Survey()
        next_slice = len(places)
        for index, (card, known) in enumerate(places):
            if known is None:
                if isinstance(card, NvidiaCard) and not card.denied:
                    survey.devices.append(Device(Gpu(index=index, vendor="nvidia"), card, str(index)))
                    survey.complete = False
            elif known.slices is None:
                name = str(index) if numbers_hold else known.gpu.uuid or str(index)
                survey.devices.append(Device(replace(known.gpu, index=index), card, name))
            else:
                for instance, gpu in known.slices:
                    survey.devices.append(Device(replace(gpu, index=next_slice), card, gpu.uuid or "", instance))
                    next_slice += 1
        survey.devices.sort(key=lambda device: device.gpu.index)
        if places and not survey.devices:
            survey.problem = "MIG is on and no slice exists; make some, or turn it off, and restart the agent"
        return survey

    def _read_pairs(self) -> None:
        whole = [card for card in self._cards if card.identity and card.identity.slices is None]
        for a, b in combinations(whole, 2):
            if (a, b) not in self._pcie:
                with contextlib.suppress(pynvml.NVMLError):
                    ancestor = ask("TopologyCommonAncestor", a.handle, b.handle)
                    refused = ask("P2PStatus", a.handle, b.handle, _PEER_READ) in _PEER_REFUSALS
                    self._pcie[a, b] = _ANCESTORS.get(ancestor), refused

    def _link(self, survey: Survey) -> None:
        for first, second in combinations(survey.devices, 2):
            a, b, pair = first.card, second.card, (first.gpu.index, second.gpu.index)
            if first.gpu.mig or second.gpu.mig:
                survey.no_peer_access.add(pair)
            elif isinstance(a, NvidiaCard) and isinstance(b, NvidiaCard) and a.identity and b.identity:
                link, refused = self._pcie.get((a, b), (None, False))
                if width := _nvlink_width(a.identity, b.identity):
                    link = f"NV{width}"
                if link:
                    survey.links[pair] = link
                if refused:
                    survey.no_peer_access.add(pair)


def _nvlink_width(a: Identity, b: Identity) -> int:
    direct = min(a.nvlinks[b.gpu.pci], b.nvlinks[a.gpu.pci]) if a.gpu.pci and b.gpu.pci else 0
    return direct + min(a.nvlinks[None], b.nvlinks[None])
