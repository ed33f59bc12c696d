"""Checks of the folder that `init` made: that its servers' settings lead to its own files and to its store."""

import os
import shlex
from collections.abc import Iterator

from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.broker.store import holds_streams, is_out_of_sight
from benchfleet.deploy.doctor.finding import Finding, error_finding
from benchfleet.deploy.moving import find_store
from benchfleet_proto.errors import InputError


def check_folder(folder: FleetFolder) -> Iterator[Finding]:
    try:
        fleet = folder.read()
        store = find_store(fleet, folder.path)
    except InputError as error:
        yield error_finding("folder", error)
        return
    init = f"`{shlex.join(['benchfleet', 'init', str(folder.path)])}`"
    mend = f"stop nats-server, run {init}, and start it again"
    if folder.has_moved(fleet):
        yield Finding("folder", "fail", f"{folder.path} has moved, and its settings still name {fleet.folder}", mend)
    elif os.path.realpath(store) != os.path.realpath(fleet.store):
        yield Finding("folder", "fail", f"the fleet's jobs are in {store}, but it is set to use {fleet.store}", mend)
    elif folder.is_open_to_others():
        yield Finding("folder", "warn", f"other users may read the fleet's passwords in {folder.path}", f"run {init}")
    else:
        yield Finding("folder", "ok", f"{folder.path} is where its settings say")
    if holds_streams(store):
        yield Finding("store", "ok", f"the fleet's jobs are in {store}")
    elif fleet.has_stored and not is_out_of_sight(store):
        fix = "on the server's host, bring it back before nats-server starts, or name its place with `init --store-dir`"
        yield Finding("store", "fail", f"the fleet's jobs were in {store}, which now holds none", fix)
