// The queue, with the reason that each line waits.
"use strict";

/** Retries, and the jobs of `same_node` or `each`, stand in lines of their own, often for one and the same reason. */
function alike(lines) {
  const merged = new Map();
  for (const line of lines) {
    const key = JSON.stringify([line.name, line.owner, line.priority, line.reason]);
    if (merged.has(key)) merged.get(key).count += line.count;
    else merged.set(key, { ...line });
  }
  return [...merged.values()];
}

function queuePanel({ lines, line_count, queued }) {
  const row = (line) =>
    h(
      "li",
      h(
        "div.heading",
        h("h3", jobLink(line.job, line.name), muted(` ${line.owner}`, line.priority !== 0 && ` · priority ${line.priority}`)),
        h("span.figure", plural(line.count, "job")),
      ),
      note(badge(line.reason.code), ` Job ${line.job}: ${line.reason.text}`),
    );
  return panel(
    "Queue",
    muted(`${count(queued)} waiting`),
    h("ul.rows.queue", alike(lines).map(row)),
    !lines.length && note(queued ? "They back off before their next attempts." : "Nothing waits."),
    line_count > lines.length && note(`And ${plural(line_count - lines.length, "more line")} of jobs with other needs.`),
  );
}
