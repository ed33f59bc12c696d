// Prints each result's metrics, with the official NATS client for JavaScript, and goes on where it last stopped.
//
//     npm install
//     node subscriber.mjs fleet/users/ann.toml CONSUMER
//
// An operator's or an admin's login makes the consumer if it is missing. For the subscriber's login, first run
// `benchfleet subscribe CONSUMER --create-only`. A viewer's login cannot pull from a consumer.

import { readFileSync } from "node:fs";

import { AckPolicy, JetStreamApiCodes, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";
import { parse } from "smol-toml";

const STREAM = "BENCHFLEET_RESULTS";

const [file, name] = process.argv.slice(2);
if (!name) {
  console.error("usage: node subscriber.mjs CREDENTIALS.toml CONSUMER");
  process.exit(2);
}

const creds = parse(readFileSync(file, "utf8"));
const connection = await connect({
  servers: creds.server.split(","),
  user: creds.user,
  pass: creds.password,
  tls: creds.ca && { ca: creds.ca },
  maxReconnectAttempts: -1,
});

const manager = await jetstreamManager(connection);
try {
  await manager.consumers.info(STREAM, name);
} catch (error) {
  if (error.code !== JetStreamApiCodes.ConsumerNotFound) throw error;
  await manager.consumers.add(STREAM, { durable_name: name, ack_policy: AckPolicy.Explicit });
}

const consumer = await jetstream(connection).consumers.get(STREAM, name);
const messages = await consumer.consume();
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => messages.stop());

for await (const message of messages) {
  const job = message.json();
  console.log(`job ${job.id} ${job.name} ${job.state}`);
  for (const metric of job.metrics) {
    console.log(`  ${JSON.stringify(metric.name)} ${metric.value} ${JSON.stringify(metric.unit)}`);
  }
  message.ack();
}
await connection.drain();
