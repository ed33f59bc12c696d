// Choosing the page from the address, keeping it fresh, and saying so when it is not.
"use strict";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 8000;
const LOST_AFTER_SECONDS = 4;
const TOKEN = new URLSearchParams(location.search).get("token");
const PAGES = { fleet: fleetPage, node: nodePage, sweep: sweepPage, job: jobPage, history: historyPage };

const element = (id) => document.getElementById(id);
let turn = 0;
let timer;
let last = {};

function route() {
  const [, name, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page: Object.hasOwn(PAGES, name) ? name : "fleet", query: Object.fromEntries(new URLSearchParams(search)) };
}

async function ask(source, query = {}) {
  const url = `data/${source}?${new URLSearchParams({ ...query, token: TOKEN })}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  if (!response) throw new Error("`benchfleet dashboard` does not answer; start it again, and open its new link");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const { page, query } = route();
  let answers, failure;
  try {
    answers = await Promise.all([ask("overview"), ask(page, page === "fleet" ? {} : query)]);
  } catch (error) {
    failure = error.message;
  }
  if (mine !== turn) return;
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (failure) return showLoss("Lost the dashboard", failure);
  const [overview, answer] = answers;
  last = { page, overview, answer, heard: Date.now() - 1000 * (overview.age ?? NaN) };
  const silent = overview.waited > LOST_AFTER_SECONDS && "the controller does not answer";
  showLoss("Lost the cluster", overview.problem ?? silent);
  draw();
}

function showLoss(what, why) {
  const since = last.heard ? ` What you see is ${duration((Date.now() - last.heard) / 1000)} old.` : "";
  document.body.classList.toggle("stale", Boolean(why));
  render(element("alert"), why && h("p", h("b", what), `: ${why.trim().replace(/\.$/, "")}.${since}`));
  render(element("pulse"), why ? badge("lost", "not live") : badge("ready", "live"));
}

function draw() {
  const { page, query } = route();
  const { overview, answer } = last;
  if (last.page !== page) return;
  const problem = !overview.problem && answer.problem && h("p.reason", answer.problem);
  const restoreLog = holdLogPosition();
  if (overview.value && answer.value) {
    assignHues(overview.value.sweeps);
    render(element("page"), problem, PAGES[page](answer.value, overview.value, query));
  } else {
    render(element("page"), problem || note("Loading…"));
  }
  restoreLog();
  document.title = [page !== "fleet" && `${page} ${query.id ?? query.name}`, "benchfleet"].filter(Boolean).join(" · ");
}

element("go").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = event.target.where.value.trim();
  const [, at, id] = text.match(/^(@?)(\d+)$/) ?? [];
  location.hash = id ? address(at ? "sweep" : "job", { id }) : text ? address("history", { name: text }) : "#/";
  event.target.reset();
});
addEventListener("hashchange", () => {
  if (route().page !== last.page) scrollTo(0, 0);
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
