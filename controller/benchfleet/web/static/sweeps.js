// Sweeps: their colours, their progress, and the list of them all.
"use strict";

const HUES = 6;
const MIN_SWEEPS_LISTED = 5;
const hues = new Map();

const isLive = (sweep) => sweep.queued + sweep.running > 0;

/** A sweep keeps its colour while it lives, and a new one takes the colour that is least used. */
function assignHues(sweeps) {
  const live = sweeps.filter(isLive).map((sweep) => sweep.submission).reverse();
  for (const id of hues.keys()) if (!live.includes(id)) hues.delete(id);
  for (const id of live.filter((id) => !hues.has(id))) {
    const uses = Array(HUES).fill(0);
    for (const hue of hues.values()) uses[hue] += 1;
    hues.set(id, uses.indexOf(Math.min(...uses)));
  }
}

const hueOf = (sweep) => (hues.has(sweep.submission) ? `hue${hues.get(sweep.submission)}` : "");

function sweepsPanel({ sweeps, unfinished_sweeps }) {
  const live = sweeps.filter(isLive);
  const ended = sweeps.filter((sweep) => !isLive(sweep)).slice(0, Math.max(MIN_SWEEPS_LISTED - live.length, 1));
  const hidden = unfinished_sweeps - live.length;
  return panel(
    "Sweeps",
    muted(`${count(unfinished_sweeps)} unfinished · `, h("a", { href: address("sweeps") }, "all")),
    h("ul.rows.sweeps", [...live, ...ended].map((sweep) => h("li", sweepProgress(sweep)))),
    !sweeps.length && note("Nothing has been submitted yet. Try ", h("code", "benchfleet run -- echo hello"), "."),
    hidden > 0 && note(`And ${count(hidden)} more unfinished.`),
  );
}

function sweepProgress(sweep) {
  const { succeeded, failed, cancelled } = sweep.outcomes;
  const uncounted = Math.max(sweep.ended - succeeded - failed - cancelled, 0);
  const parts = Object.entries({ succeeded, failed, cancelled, ended: uncounted, running: sweep.running, queued: sweep.queued });
  const present = parts.filter(([, jobs]) => jobs > 0);
  const summary = present.map(([state, jobs]) => `${count(jobs)} ${state}`).join(", ");
  const failures = [...sweep.first_failures.map((id) => jobLink(id)), failed > sweep.first_failures.length && "…"];
  return [
    h(
      "div.heading",
      h("h3", h("i.dot", { class: hueOf(sweep) }), sweepLink(sweep.submission, sweep.name), muted(` @${sweep.submission} · ${sweep.owner} `), sweep.kind && badge("running", sweep.kind)),
      h("span.figure", `${count(sweep.ended)} / ${count(sweep.ended + sweep.running + sweep.queued)}`),
    ),
    h("div.bar", { class: hueOf(sweep), role: "img", "aria-label": summary, title: summary }, present.map(([state, jobs]) => h("i", { class: state, style: `flex: ${jobs}` }))),
    note(
      joined([
        sweep.running && `${count(sweep.running)} running`,
        sweep.queued && `${count(sweep.queued)} queued`,
        sweep.paused && badge("paused", `${count(sweep.paused)} paused`),
        failed && [h("a.bad", { href: address("sweep", { id: sweep.submission, state: "failed" }) }, `${count(failed)} failed`), " (", joined(failures, ", "), ")"],
        cancelled && `${count(cancelled)} cancelled`,
        ago(sweep.submitted_at),
        succeeded && !sweep.kind && historyLink(sweep.name),
      ]),
    ),
  ];
}

function sweepsPage({ sweeps, older }, _, query) {
  const states = ["", "failed"];
  const label = (state) => (state ? "With failures" : "All");
  return [
    h("h1", "Sweeps"),
    h(
      "section.panel",
      h(
        "div.heading",
        tabs(states, query.state ?? "", (state) => address("sweeps", { filter: query.filter, state }), label),
        filterBox("sweeps", query, "Filter by name or owner"),
      ),
      h("ul.rows.sweeps", sweeps.map((sweep) => h("li", sweepProgress(sweep)))),
      !sweeps.length && note(older ? "None among these." : query.filter || query.state ? "No sweep matches." : "Nothing has been submitted yet."),
      older && h("nav.tabs", h("a", { href: address("sweeps", { ...query, before: older }) }, "Older")),
    ),
  ];
}
