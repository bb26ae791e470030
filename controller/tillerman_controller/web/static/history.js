// Incidents, operations, the audit trail and the runbook.

import { get, path } from "./api.js";
import { badge, clock, duration, h, link, moment, more, panel, prose, secondsBetween, words } from "./dom.js";

const STATES = { succeeded: "ok", running: "notice", failed: "page", rolled_back: "warning" };

const lasted = (one) => (one.ended_at ? badge(`over after ${duration(secondsBetween(one.began_at, one.ended_at))}`, "ok") : badge("open", `${one.severity} strong`));
const list = (items, none) => (items.length ? h("ol.rows", items) : h("p.dim", none));

export const incidentList = (incidents) =>
  list(
    incidents.map((one) => h("li", h("time", moment(one.began_at)), h("span", link(`${one.cluster}: ${words(one.kind)}`, "incidents", one.id), " ", lasted(one)))),
    "There has been none.",
  );

export const eventList = (events, when = (one) => moment(one.time)) =>
  list(
    events.map((one) => h(`li.${one.severity}`, h("time", when(one)), h("span", prose(one.message), " ", one.operation && more("Steps", "operations", one.operation)))),
    "Nothing has happened.",
  );

// Each step's bar lies where the step did in the operation's time.
export function steps(operation) {
  const last = operation.steps.at(-1);
  const whole = Math.max(secondsBetween(operation.started_at, last.finished_at ?? last.started_at), 0.001);
  const row = (step) => {
    const took = step.finished_at && secondsBetween(step.started_at, step.finished_at);
    const bar = { x: (99.4 * secondsBetween(operation.started_at, step.started_at)) / whole, width: Math.max((99.4 * took) / whole, 0.6), height: 10 };
    const chart = h("svg", { viewBox: "0 0 100 10", preserveAspectRatio: "none" }, h("rect", bar));
    return h("li", h("b", step.name), h("span.took", took === null ? "running" : duration(took)), chart, h("span.dim.detail", step.detail));
  };
  return h("ol.steps", operation.steps.map(row));
}

export function operationPanel(one) {
  const { by, reason, accept_errant: errant, accept_data_loss: loss } = one.request;
  const what = ["rebuild", "rewind", "errant_repair"].includes(one.kind) ? `of ${one.target}` : `from ${one.old_primary} to ${one.target}`;
  const took = one.finished_at ? ` in ${duration(secondsBetween(one.started_at, one.finished_at))}` : "";
  return panel(
    [`${words(one.kind)} ${what} `, badge(words(one.state) + took, STATES[one.state])],
    h("p", `${moment(one.started_at)}, `, by === "tillerman" ? "automatic" : `asked for by ${by}`, reason && `: ${reason}`),
    errant && h("p.note.warning", `The errant set ${errant} was accepted.`),
    loss && h("p.note.warning", "A loss of data was accepted."),
    one.error && h("p.note.page", prose(one.error)),
    h("ul.dim", one.reasons.map((text) => h("li", prose(text)))),
    steps(one),
  );
}

// An alert's lines are "Label: text", and its commands are indented.
function alertText(text) {
  const line = (one) => {
    const [, label, rest] = one.match(/^([^:]+): (.*)$/) ?? [];
    return one.startsWith("    ") ? h("dd", h("code", one.trim())) : [h("dt", label), h("dd", prose(rest ?? one))];
  };
  return h("dl", text.split("\n").filter((one) => !/^(Incident|Runbook)/.test(one)).map(line));
}

export async function incident(id) {
  const one = await get(path("incidents", id));
  const since = (event) => `${clock(event.time)} +${duration(secondsBetween(one.began_at, event.time))}`;
  return {
    title: `Incident ${one.id}`,
    body: [
      h("div.heading", h("h1", link(one.cluster, "clusters", one.cluster), `: ${words(one.kind)}`), lasted(one), h("span.dim", moment(one.began_at)), link("Runbook", "runbook", one.runbook)),
      panel("The alert", one.opening ? alertText(one.opening) : h("p", prose(one.summary), h("span.dim", " No alert has been sent."))),
      one.closing && panel("Its end", alertText(one.closing)),
      one.operations.map(operationPanel),
      panel("Timeline", eventList(one.events, since)),
    ],
  };
}

export async function operation(id) {
  const one = await get(path("operations", id));
  return { title: words(one.kind), body: [h("h1", link(one.cluster, "clusters", one.cluster)), operationPanel(one)] };
}

export async function incidents() {
  const page = await get(path("incidents"), { limit: 100 });
  return { title: "Incidents", body: [panel("The newest 100 incidents", incidentList(page.incidents))] };
}

export async function audit() {
  const row = (one) => {
    const answer = one.code ? badge(one.code, "warning") : one.operation ? link("Steps", "operations", one.operation) : badge("done", "ok");
    const given = Object.entries(one.body ?? {}).filter(([, value]) => value).map(([key, value]) => ` ${key}=${value}`);
    return h("li", h("time", moment(one.time)), h("span", h("b", one.by), one.user && ` (${one.user})`, ` from ${one.address}: `, h("code", `${one.method} ${one.path}`, given), " ", answer));
  };
  const { calls } = await get(path("audit"), { limit: 100 });
  return { title: "Audit", body: [panel("The newest 100 requests for a change", list(calls.map(row), "There has been none."))] };
}

export async function runbook(name) {
  const { entries } = await get(path("runbook"));
  const text = Object.hasOwn(entries, name) ? entries[name] : "The runbook has no such entry.";
  const [meaning, ...actions] = text.split(/\n+\d\. /);
  return { title: words(name), body: [panel(`Runbook: ${words(name)}`, h("p", prose(meaning)), h("ol", actions.map((one) => h("li", prose(one)))))] };
}
