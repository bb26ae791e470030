// Signing in, choosing the view, refreshing it, and saying when it is stale.

import { act } from "./actions.js";
import { Problem, get, path, token } from "./api.js";
import { cluster } from "./cluster.js";
import { h, link, update } from "./dom.js";
import { audit, incident, incidents, operation, runbook } from "./history.js";
import { overview } from "./overview.js";
import { drawWires } from "./topology.js";

const REFRESH_MS = 1000;
const STALE_MS = 3500;
const [main, form, stale, freshness, signOut] = ["main", "#sign-in", "#stale", "#freshness", "#sign-out"].map((one) =>
  document.querySelector(one),
);
let caller = null;
let shownAt = null;
let visit = 0;

function chooseView() {
  const [kind, name] = location.hash.split("/").slice(1).map(decodeURIComponent);
  const views = name ? { clusters: cluster, incidents: incident, operations: operation, runbook } : { incidents, audit };
  return [Object.hasOwn(views, kind) ? views[kind] : overview, name];
}

async function render() {
  caller ??= await get(path("caller"));
  const [view, name] = chooseView();
  try {
    return await view(name, caller.role === "operator");
  } catch (error) {
    if (![404, 422].includes(error.status)) throw error;
    return { title: "Not found", body: [h("p.panel", error.message, ". ", link("All clusters"))] };
  }
}

// Each visit to a view has one loop, and a newer visit ends it.
async function keepShowing(own) {
  while (own === visit) {
    try {
      const { title, body } = await render();
      if (own !== visit) return;
      document.title = `${title} · tillerman`;
      update(main, body.flat().filter(Boolean));
      drawWires();
      shownAt = Date.now();
      signOut.textContent = `Sign out ${caller.name}`;
    } catch (error) {
      if (error instanceof Problem && [401, 403].includes(error.status)) return askForToken(error.message);
      // The banner tells of it.
      if (!(error instanceof Problem || error instanceof DOMException)) console.warn(error);
    }
    showFreshness();
    await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  }
}

function showFreshness() {
  const age = shownAt === null ? 0 : Date.now() - shownAt;
  const isStale = age > STALE_MS;
  document.body.classList.toggle("stale", isStale);
  stale.hidden = !isStale;
  stale.textContent = `Stale: the controller has not answered for ${Math.round(age / 1000)} s. What is below may no longer be true.`;
  freshness.textContent = shownAt === null ? "" : isStale ? "stale" : "live";
}

function askForToken(problem) {
  token.forget();
  [caller, shownAt, form.hidden, signOut.hidden] = [null, null, false, true];
  visit += 1;
  main.replaceChildren();
  form.querySelector(".error").textContent = problem;
  form.elements.token.focus();
  showFreshness();
}

function start() {
  if (!token.get()) return askForToken("");
  [form.hidden, signOut.hidden] = [true, false];
  shownAt ??= Date.now();
  main.replaceChildren();
  keepShowing((visit += 1));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const given = form.elements.token.value.trim();
  form.reset();
  if (!/^[!-~]+$/.test(given)) return askForToken("a token has only ASCII characters, and no spaces");
  token.set(given);
  start();
});
main.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  if (button && !document.body.classList.contains("stale")) act({ ...button.dataset });
});
signOut.addEventListener("click", () => askForToken(""));
addEventListener("hashchange", start);
addEventListener("resize", drawWires);
setInterval(showFreshness, REFRESH_MS / 2);
start();
