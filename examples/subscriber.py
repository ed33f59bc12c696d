"""Print each job's metrics as its result is published. It needs only nats-py.

    python examples/subscriber.py ~/.local/state/benchfleet/credentials/subscriber.toml
    python examples/subscriber.py nats://127.0.0.1:4222

It sees what is published while it runs, and may see a result twice, with the same id. For a subscriber that must
miss nothing, see `benchfleet subscribe`.
"""

import asyncio
import contextlib
import json
import ssl
import sys
import tomllib
from pathlib import Path

import nats


async def main(where: str) -> None:
    creds = {"server": where} if "://" in where else tomllib.loads(Path(where).read_text())
    tls = ssl.create_default_context(cadata=creds["ca"]) if "ca" in creds else None
    servers = creds["server"].split(",")
    connection = await nats.connect(servers, user=creds.get("user"), password=creds.get("password"), tls=tls)
    results = await connection.subscribe("benchfleet.results.>")
    await connection.flush()
    print("listening", file=sys.stderr, flush=True)
    async for message in results.messages:
        job = json.loads(message.data)
        print(f"job {job['id']} {job['name']} {job['state']}", flush=True)
        for metric in job["metrics"]:
            print(f"  {metric['name']!r} {metric['value']} {metric['unit']!r}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1]))
