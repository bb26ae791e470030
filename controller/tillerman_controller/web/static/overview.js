// Every cluster. The controller puts the worst first.

import { get, path } from "./api.js";
import { badges, worst } from "./cluster.js";
import { h, panel, prose } from "./dom.js";
import { incidentList } from "./history.js";

function row(cluster) {
  const down = cluster.servers.filter((one) => !one.reachable).length;
  const lags = cluster.servers.filter((one) => one.role === "replica" && one.lag_seconds !== null).map((one) => one.lag_seconds);
  const facts = [`primary ${cluster.primary ?? "unknown"}`, `${cluster.servers.length - down} of ${cluster.servers.length} servers up`];
  if (lags.length) facts.push(`lag ${Math.max(...lags).toFixed(1)} s`);
  const [first, ...others] = cluster.conditions;
  return h(
    `a.panel.cluster.${cluster.health}`,
    { href: `#/clusters/${encodeURIComponent(cluster.name)}` },
    h("div.heading", h("h2", cluster.name), badges(cluster)),
    h("p.dim", facts.join(" · ")),
    first && h("p", prose(first.message), others.length > 0 && h("span.dim", ` (and ${others.length} more)`)),
  );
}

export async function overview() {
  const [{ clusters }, page] = await Promise.all([get(path("clusters")), get(path("incidents"), { limit: 8 })]);
  return {
    title: worst(clusters[0]) + "All clusters",
    body: [h("h1", "All clusters"), clusters.map(row), panel("Recent incidents", incidentList(page.incidents))],
  };
}
