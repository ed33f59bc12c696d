"""The choice of GPUs on one host. Pure: no sockets, clock or files."""

from benchfleet.placement.groups import Group
from benchfleet.placement.misses import Miss
from benchfleet.placement.need import GpuNeed, describe
from benchfleet.placement.ranking import Choice
from benchfleet.placement.shape import Shape, shape_of

__all__ = ["Choice", "GpuNeed", "Group", "Miss", "Shape", "describe", "shape_of"]
