// The way of a write: from the floating IP, through the proxies, to the primary and on to its replicas.

import { badge, h, secondsBetween, update } from "./dom.js";

const WINDOW_SECONDS = 300;
const SERVING = ["synced", "online"];
const USUAL_STATES = [...SERVING, "donor", "desynced", "joining", "recovering"];

// `wires` lead to this node from others: a list of [node, kind].
const node = (name, id, wires, ...children) => h(name, { "data-node": id, "data-wires": JSON.stringify(wires) }, children);
const placeOf = (reading, readings) => WINDOW_SECONDS - secondsBetween(reading.time, readings.at(-1).time);

function host(agent) {
  const state = agent.proxy_healthy ? badge("up", "ok") : badge(agent.connected ? "proxy down" : "no agent", "page");
  return node(
    `div.node.${agent.proxy_healthy ? "ok" : "page"}`,
    `host ${agent.name}`,
    agent.vip ? [[`vip ${agent.vip}`, agent.holds_vip ? "live" : "idle"]] : [],
    h("h3", agent.name, " ", h("span.dim", agent.site ?? "")),
    h("p.badges", state, agent.holds_vip && badge("holds the IP", "notice"), agent.drained && badge("drained", "warning"), agent.paused && badge("paused", "warning"), agent.pinned && badge("pinned", "warning")),
    h("p.dim", agent.writer ? `writes to ${agent.writer}` : "no writer"),
  );
}

function lagChart(server, readings, limit) {
  const lags = readings.map((one) => one.lag_seconds[server.name]);
  const top = Math.max(limit * 1.25, ...lags.filter((one) => one != null));
  const y = (lag) => (29 - (28 * lag) / top).toFixed(1);
  const points = readings.map((one, at) => (lags[at] == null ? "" : `${lags[at - 1] == null ? "M" : "L"}${placeOf(one, readings).toFixed(1)} ${y(lags[at])}`));
  return h(
    "svg.chart",
    { viewBox: `0 0 ${WINDOW_SECONDS} 30`, preserveAspectRatio: "none", role: "img" },
    h("title", `Lag in the last five minutes. The dashed line is max_lag, ${limit} s.`),
    h("line.limit", { x1: 0, x2: WINDOW_SECONDS, y1: y(limit), y2: y(limit) }),
    h("path", { d: points.join("") }),
  );
}

function troublesOf(server) {
  return [
    !server.reachable && !server.transfer_since && badge("unreachable", "page"),
    server.member_state && !server.transfer_since && !USUAL_STATES.includes(server.member_state) && badge(server.member_state, "page"),
    server.stalled && badge("stalled", "page"),
    server.role === "primary" && server.read_only && badge("read-only", "page"),
    server.role === "quarantined" && badge("quarantined", "page"),
    server.errant && badge("errant", "warning"),
    server.applier_error && badge("applier stopped", "warning"),
    server.needs_rebuild && badge("needs a rebuild", "warning"),
  ].filter(Boolean);
}

function buttons(cluster, server) {
  const button = (action, text) => h("button", { "data-action": action, "data-cluster": cluster.name, "data-server": server.name }, text);
  const mayLead = server.role === "replica" && [null, cluster.primary].includes(server.source) && server.reachable && !server.maintenance && ["manual", "auto"].includes(cluster.mode);
  const isAway = server.maintenance?.phase === "away";
  return h("p.buttons", mayLead && button("switchover", "Promote…"), isAway ? button("return", "End maintenance…") : button("maintenance", "Maintenance…"));
}

function database(cluster, server, readings, mayAct) {
  const isPrimary = server.role === "primary";
  const limit = cluster.reader_groups.default.max_lag;
  const writers = cluster.agents.filter((one) => one.writer === server.name);
  const isRead = cluster.agents.some((one) => Object.values(one.reader_groups).flat().includes(server.name));
  const isDraining = !isRead && cluster.agents.some((one) => one.draining.includes(server.name));
  const troubles = troublesOf(server);
  const isLagging = server.lag_seconds > limit;
  const wires = writers.map((one) => [`host ${one.name}`, one.holds_vip || !one.vip ? "live" : "idle"]);
  if (server.source) wires.push([`server ${server.source}`, troubles.length ? "broken" : "copy"]);
  if (server.member_state && !isPrimary) wires.push([`server ${cluster.primary}`, troubles.length ? "broken" : "copy"]);
  const state = (server.transfer_since || USUAL_STATES.includes(server.member_state)) && server.member_state;
  const role = server.member_state && !isPrimary ? "member" : server.role;
  const away = server.rebuild ? `${server.rebuild.kind}ing` : server.maintenance && (server.maintenance.phase === "away" ? "maintenance" : server.maintenance.phase);
  return node(
    `div.node.${away || (state && !SERVING.includes(state)) ? "notice" : troubles.length ? "page" : isLagging ? "warning" : "ok"}`,
    `server ${server.name}`,
    wires,
    h("h3", server.name, " ", h("span.dim", role === "unknown" ? "" : role)),
    h("p.dim", server.address, server.site && `, site ${server.site}`),
    server.outside_channels.map((one) => h("p.dim", `fed by ${one.source}`, one.name && ` on ${one.name}`, !one.running && " (stopped)")),
    server.consumers.map((one) => h("p.dim", `binlog read by ${one}`)),
    h("p.badges", troubles, state && badge(state, SERVING.includes(state) ? "" : "notice"), away && badge(away, "notice"), isPrimary && server.read_only === false && badge("writable", "ok"), server.acker && badge("acker"), isRead && badge("reads"), isDraining && badge("old sessions still read", "notice"), server.spare && badge("spare")),
    !isPrimary && server.lag_seconds !== null && [h(`p.lag.${isLagging ? "warning" : ""}`, `lag ${server.lag_seconds.toFixed(1)} s`), lagChart(server, readings, limit)],
    mayAct && !isPrimary && buttons(cluster, server),
  );
}

// The primary is at 0, its replicas at 1, and a chained replica below its source.
function depthOf(server, servers, passed = []) {
  const source = servers.find((one) => one.name === server.source);
  if (server.role === "primary") return 0;
  return source && !passed.includes(source) ? 1 + depthOf(source, servers, [...passed, server]) : 1;
}

export function topology(cluster, readings, mayAct) {
  const vips = [...new Set(cluster.agents.map((one) => one.vip).filter(Boolean))];
  const card = (server) => database(cluster, server, readings, mayAct);
  const tiers = [
    vips.map((vip) => node("div.vip", `vip ${vip}`, [], vip)),
    cluster.agents.map(host),
    ...[...cluster.servers, null].map((_, depth) => cluster.servers.filter((one) => depthOf(one, cluster.servers) === depth).map(card)),
  ];
  return h("div.topology", tiers.filter((one) => one.length).map((nodes) => h("div.tier", nodes)), h("svg.wires", { "aria-hidden": "true" }));
}

// Only the browser knows where the cards have come to lie.
export function drawWires() {
  const canvas = document.querySelector("svg.wires");
  if (!canvas) return;
  const origin = canvas.getBoundingClientRect();
  const nodes = new Map([...document.querySelectorAll("[data-node]")].map((one) => [one.dataset.node, one]));
  const point = (element, edge) => {
    const box = element.getBoundingClientRect();
    return [Math.round(box.left + box.width / 2 - origin.left), Math.round(box[edge] - origin.top)];
  };
  const wires = [...nodes.values()].flatMap((to) =>
    JSON.parse(to.dataset.wires)
      .filter(([from]) => nodes.has(from))
      .map(([from, kind]) => {
        const [[x1, y1], [x2, y2]] = [point(nodes.get(from), "bottom"), point(to, "top")];
        return h(`path.${kind}`, { d: `M${x1} ${y1}C${x1} ${(y1 + y2) / 2} ${x2} ${(y1 + y2) / 2} ${x2} ${y2}` });
      }),
  );
  update(canvas, wires);
}

export function readinessStrip(readings) {
  const marks = (ready) => readings.filter((one) => one.ready === ready).map((one) => `M${(placeOf(one, readings) - 1.2).toFixed(1)} 0h1.2v10h-1.2z`);
  return h(
    "figure",
    h("svg.strip", { viewBox: `0 0 ${WINDOW_SECONDS} 10`, preserveAspectRatio: "none" }, h("path.ok", { d: marks(true).join("") }), h("path.warning", { d: marks(false).join("") })),
    h("figcaption.dim", `Ready to fail over in ${readings.filter((one) => one.ready).length} of the last ${readings.length} seconds`),
  );
}
