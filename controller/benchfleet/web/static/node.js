// A node: its GPUs in full, their links, and its jobs.
"use strict";

function nodePage({ node, jobs }) {
  const owners = new Map(jobs.map((job) => [job.id, muted(` ${job.name}, ${job.owner}`)]));
  const row = (gpu) => [
    gpu.index,
    gpu.model,
    badge(gpu.state),
    gpu.job != null && [jobLink(gpu.job), owners.get(gpu.job)],
    rounded(gpu.utilisation, "%"),
    rounded(gpu.temperature, " °C"),
    rounded(gpu.power, " W"),
    joined([gibibytes(gpu.memory_used), gibibytes(gpu.memory)], " of "),
    gpu.numa,
    gpu.driver,
    gpu.reason,
  ];
  const titles = ["GPU", "Model", "State", "Held by", "Load", "Temperature", "Power", "Memory", "NUMA", "Driver", "Health"];
  const facts = [node.simulated && "simulated", node.address, node.network, plural(node.slots, "slot"), pairsText(Object.entries(node.labels))];
  return [
    h("h1", node.name, badge(node.state)),
    note(joined([...facts, node.disk_free != null && `${gibibytes(node.disk_free)} of disk free`])),
    node.reason && h("p.reason", node.reason),
    node.gpus.length > 0 && panel("GPUs", node.simulated && muted("simulated: the readings are made up"), table(titles, node.gpus.map(row))),
    node.links.length > 1 && panel("Links", null, linkMatrix(node)),
    jobs.length > 0 && panel("Jobs", null, jobTable(jobs, true)),
  ];
}

function linkMatrix(node) {
  const indices = node.gpus.map((gpu) => gpu.index);
  const barred = new Set(node.no_peer_access.flatMap(([a, b]) => [`${a},${b}`, `${b},${a}`]));
  const kind = (link) => (/^(NV|XGMI)/.test(link) ? "direct" : /^P/.test(link) ? "near" : "far");
  const cell = (link, a, b) => h("td", { class: kind(link) }, link === "X" ? "" : link, barred.has(`${a},${b}`) && "*");
  const rows = node.links.map((links, at) => h("tr", h("th", indices[at]), links.map((link, to) => cell(link, indices[at], indices[to]))));
  return [
    h("div.scroll", h("table.links", h("tbody", h("tr", h("th"), indices.map((index) => h("th", index))), rows))),
    note("Best first: NV and XGMI (wider is better), PIX, PXB, PHB, NODE, SYS.", barred.size > 0 && " * No peer access."),
  ];
}
