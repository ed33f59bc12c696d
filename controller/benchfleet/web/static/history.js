// A metric across submissions: a chart for each cell, with changes of driver or build marked.
"use strict";

const MAX_AXIS_LABELS = 6;

function historyPage({ metrics, metric, charts, notes }, _, query) {
  return [
    h("h1", query.name, muted("history")),
    note("Each point is a submission's median, with the range of its launches. A dashed line marks a change of conditions."),
    tabs(metrics, metric, (metric) => address("history", { ...query, metric })),
    panel(
      metric ?? "No results",
      filterBox("history", query, "Filter cells"),
      h("div.charts", charts.map(historyChart)),
      !charts.length && note(metric ? "No cell matches." : "No job of this name has succeeded yet."),
      notes.map((text) => note(text)),
    ),
  ];
}

function historyChart({ title, unit, better, points }) {
  const xs = [...points.keys()];
  const every = Math.ceil(points.length / MAX_AXIS_LABELS);
  const xTicks = xs.filter((at) => (points.length - 1 - at) % every === 0).map((at) => [at, `@${points[at].submission}`]);
  const describe = (point) =>
    [`@${point.submission}: ${quantity(point.median, unit)}, ${plural(point.launches, "launch", "launches")}`, point.at, ...point.changes].join("\n");
  const draw = (x, y) => [
    points.map((point, at) => point.changes.length > 0 && h("line.change", { x1: x(at - 0.5), x2: x(at - 0.5), y1: PLOT.top, y2: PLOT.height - PLOT.bottom })),
    h("path.trace", { d: trace(xs, points.map((point) => point.median), x, y) }),
    points.map((point, at) =>
      h(
        "a",
        { href: address("job", { id: point.job }) },
        h("title", describe(point)),
        h("line.range", { x1: x(at), x2: x(at), y1: y(point.low), y2: y(point.high) }),
        h("circle", { cx: x(at), cy: y(point.median), r: 3.5 }),
      ),
    ),
  ];
  const latest = joined([quantity(points.at(-1).median, unit), better && `${better} is better`]);
  const changed = points.filter((point) => point.changes.length);
  return h(
    "figure",
    h("figcaption", title, " ", muted(latest)),
    chart({ label: title, xs, ys: points.flatMap((point) => [point.low, point.high]), xTicks }, draw),
    h("ul.changes", changed.map((point) => h("li", sweepLink(point.submission), " ", point.changes.join("; ")))),
  );
}
