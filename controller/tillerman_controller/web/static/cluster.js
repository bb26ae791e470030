// One cluster: what is wrong, its topology, and what would happen if its primary died.

import { get, path } from "./api.js";
import { badge, h, link, moment, more, panel, prose, words } from "./dom.js";
import { eventList, incidentList, steps } from "./history.js";
import { readinessStrip, topology } from "./topology.js";

const HEALTH = { ok: "healthy", warning: "needs attention", page: "in trouble" };
const OLD_LOOK_SECONDS = 10;

// For the tab's title, where it can be seen from another tab.
export const worst = (cluster) => ({ ok: "", warning: "! ", page: "!! " })[cluster.health];

export function badges(cluster) {
  const { ready, expected_outage_seconds: outage } = cluster.failover_ready;
  return h(
    "span.badges",
    badge(HEALTH[cluster.health], `${cluster.health} strong`),
    badge(cluster.protected ? "protected" : "unprotected", cluster.protected ? "ok" : "warning"),
    badge(ready ? "ready to fail over" : "not ready to fail over", ready ? "ok" : "warning"),
    ready && outage && badge(`in about ${outage.toFixed(1)} s`),
    badge(`${cluster.mode} mode`),
    cluster.topology !== "replication" && badge(words(cluster.topology)),
    cluster.pause && badge("paused", "warning"),
    cluster.silence && badge("silenced", "warning"),
    cluster.age_seconds > OLD_LOOK_SECONDS && badge(`stale: last seen ${Math.round(cluster.age_seconds)} s ago`, "page strong"),
  );
}

const hold = (what, { by, until, reason }) => h("p.note.notice", `${what} by ${by} until ${moment(until)}`, reason && `: ${reason}`);

function notes(cluster) {
  const away = cluster.servers.filter((one) => one.maintenance?.phase === "away");
  const running = [cluster.operation, ...cluster.servers.map((one) => one.rebuild)].filter(Boolean);
  return h(
    "div",
    cluster.conditions
      .filter((one) => one.kind !== "not_ready")
      .map((one) => h(`p.note.${one.severity}`, h("b", words(one.kind)), ": ", prose(one.message), " ", more("Runbook", "runbook", one.runbook))),
    cluster.pause && hold("Paused", cluster.pause),
    cluster.silence && hold("Silenced", cluster.silence),
    away.map((one) => hold(`${one.name} was put into maintenance`, one.maintenance)),
    running.map((one) => panel(["Running: ", link(words(one.kind), "operations", one.id)], steps(one))),
  );
}

function ifItDied(forecast, readings) {
  const loss = forecast.lossless ? "No acknowledged write would be lost." : "Acknowledged writes could be lost.";
  const outcome = forecast.candidate ? [h("b", forecast.candidate), ` would be promoted. ${loss}`] : h("b", "Nothing would be promoted.");
  return panel(
    `If ${forecast.primary ?? "the primary"} died now`,
    h("p", outcome),
    h("ul.dim", forecast.reasons.map((one) => h("li", prose(one)))),
    readinessStrip(readings),
  );
}

export async function cluster(name, mayAct) {
  const [now, forecast, { readings }, { incidents }, { events }] = await Promise.all([
    get(path("clusters", name)),
    get(path("clusters", name, "forecast")),
    get(path("clusters", name, "trend")),
    get(path("incidents"), { cluster: name, limit: 5 }),
    get(path("events"), { cluster: name, limit: 30 }),
  ]);
  const isManaged = ["manual", "auto"].includes(now.mode);
  const switchover = mayAct && isManaged && h("button.primary", { "data-action": "switchover", "data-cluster": name }, "Switch over…");
  return {
    title: worst(now) + name,
    body: [
      h("div.heading", h("h1", name), badges(now), switchover),
      notes(now),
      h(
        "div.columns",
        h("section.panel", topology(now, readings, mayAct)),
        h("div", ifItDied(forecast, readings), panel("Incidents", incidentList(incidents))),
      ),
      panel("History", eventList(events.filter((one) => one.severity !== "info").slice(0, 10))),
    ],
  };
}
