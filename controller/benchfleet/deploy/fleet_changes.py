"""Changes to a fleet that its servers must be restarted for: their version, their names, and where their files are."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchfleet.broker.binary import OLDEST_VERSION, NatsServer, Version, dotted, too_old
from benchfleet.broker.fleet import Fleet
from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.broker.network import Address
from benchfleet.broker.store import holds_streams, is_out_of_sight, reserved_bytes
from benchfleet.deploy.moving import check_new_store, find_store
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import format_size


def change_servers(
    folder: FleetFolder,
    fleet: Fleet,
    *,
    servers: Sequence[Address],
    store: Path | None,
    store_size: int | None,
    version: Version | None,
    installed: NatsServer | None,
) -> list[str]:
    """Apply what is given, and follow a folder that has moved. Returns a line for the user about each change."""
    changes = [*_upgrade(folder, fleet, version, installed), *_place_store(folder, fleet, store)]
    if store_size and store_size != fleet.store_size:
        if store_size < (reserved := reserved_bytes(Path(fleet.store))):
            raise InputError(
                f"the streams in {fleet.store} have reserved {format_size(reserved)}, and a server with less cannot "
                "serve them; give --store-size more, or first lower the controller's --log-storage"
            )
        fleet.store_size = store_size
        changes.append(f"a server now stores at most {format_size(store_size)}")
    if servers and list(servers) != fleet.servers:
        earlier = fleet.url
        fleet.move_to(servers)
        changes.append(f"it was at {earlier}. Its passwords and its store are the same, but credentials hold the name:")
        changes.append(f"  hand the files in {folder.path}/credentials, users and nodes out again,")
        changes.append("  and restart the controller and the agents; jobs go on")
    return changes


def _upgrade(folder: FleetFolder, fleet: Fleet, version: Version | None, installed: NatsServer | None) -> Iterator[str]:
    """Record the servers' version. A fleet on one that cannot read today's settings is refused until it upgrades."""
    earlier = fleet.nats_version
    if earlier >= OLDEST_VERSION:
        fleet.nats_version = version or earlier
        return
    if not (version := version or (installed and installed.version)):
        raise InputError(
            f"the nats-server that this fleet was set up for {too_old(earlier)}, so nothing was changed; "
            "run `benchfleet install-nats` and then this command, or add --nats-version if the server is upgraded"
        )
    fleet.nats_version = version
    yield f"the server now syncs each write, and must be {dotted(OLDEST_VERSION)} or later, which opens the same store"
    if installed:
        yield f"  {shlex.join([str(installed.path), '-c', str(folder.configs(fleet)[0])])}"
        yield "  under systemd, first copy that program to /usr/local/bin"


def _place_store(folder: FleetFolder, fleet: Fleet, wanted: Path | None) -> Iterator[str]:
    if wanted:
        check_new_store(fleet, folder.path, wanted)
        fleet.store_is_chosen = True
    store, earlier = wanted or find_store(fleet, folder.path), Path(fleet.store)
    moved, several = folder.has_moved(fleet), len(fleet.servers) > 1
    fleet.store = str(store)
    if not (moved or store != earlier):
        return
    if moved:
        yield f"its folder has moved from {fleet.folder}"
    if holds_streams(store):
        yield f"its jobs are in {store}" + (", which has not moved" if store == earlier else "")
    elif not (several or is_out_of_sight(store)):
        yield f"{store} holds no jobs: if the fleet has run any, bring its store there before the server starts"
    if several and store != earlier:
        yield f"on each server, move {earlier} to {store} while it is stopped"
    if store.is_relative_to("/etc"):
        usual = folder.default_store()
        yield f"the systemd unit cannot write there: move the store to {usual}, and name that with --store-dir"
