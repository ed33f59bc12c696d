"""Whether this host has the submitter's files, and noticing that a job's folder has gone while it waited."""

import os

from msgspec.structs import replace

from benchfleet_agent.attempt import Record
from benchfleet_agent.slurm import own_allocation
from benchfleet_proto.hosts import EVERY_NODE, home_of
from benchfleet_proto.messages import Assign
from benchfleet_proto.spec import uses_submitters_folder


def as_from_afar(assignment: Assign) -> Assign:
    """The assignment without what a local cluster's job assumes of its host: the shell's paths and folder."""
    origin = assignment.origin
    home = None if origin.home_of_folder == EVERY_NODE else origin.home_of_folder
    tuning = {name: value for name, value in origin.tuning_env.items() if name not in origin.local_tuning}
    return replace(assignment, origin=replace(origin, search_env={}, tuning_env=tuning, home_of_folder=home))


def why_missing(record: Record) -> str | None:
    """Say why the job cannot start, if this host has lost the folder. A host that never had it uses scratch."""
    origin = record.assignment.origin
    if not (record.in_scratch and origin.folder and uses_submitters_folder(record.assignment.spec)):
        return None
    try:
        os.stat(f"{origin.folder}/")
    except (FileNotFoundError, NotADirectoryError):
        if origin.home_of_folder == EVERY_NODE or origin.home_of_folder == home_of(origin.folder):
            if own_allocation():
                return (
                    f"this compute node does not have the folder {origin.folder!r}, from which the job was submitted; "
                    "submit it from a folder that the nodes share"
                )
            return (
                f"the folder {origin.folder!r}, from which the job was submitted, has been moved or deleted; "
                "put it back and retry the job, or submit it again from the new place"
            )
    except (OSError, ValueError):
        pass  # It may well be there, out of this agent's sight.
    return None
