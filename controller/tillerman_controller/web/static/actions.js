// An operator's changes. Nothing can be confirmed before the controller has shown its plan for exactly that request.

import { Problem, call, path } from "./api.js";
import { h, prose } from "./dom.js";

const dialog = document.querySelector("dialog");
const field = (label, attributes) => h("label", label, h("input", { autocomplete: "off", ...attributes }));
const reason = (required) => field("Reason", { name: "reason", maxlength: 200, required });

const ACTIONS = {
  switchover: ({ cluster, server }) => ({
    title: `Switch ${cluster} over`,
    fields: [reason(false)],
    send: (given, plan) => ["POST", path("clusters", cluster, "switchover"), { ...given, to: plan?.target ?? server, expected_epoch: plan?.epoch, dry_run: !plan }],
    describe: (plan) => [`Writes pause for a moment. ${plan.target} becomes the primary, and ${plan.old_primary} a replica`, ...plan.reasons],
    confirm: (plan) => `Promote ${plan.target}`,
  }),
  maintenance: ({ cluster, server }) => ({
    title: `Put ${server} into maintenance`,
    fields: [field("For how long", { name: "duration", value: "1h", required: true }), reason(true)],
    send: (given, plan) => ["POST", path("clusters", cluster, "servers", server, "maintenance"), { ...given, dry_run: !plan }],
    describe: (plan) => plan.plan,
    confirm: () => `Take ${server} out of service`,
  }),
  return: ({ cluster, server }) => ({
    title: `End the maintenance of ${server}`,
    fields: [],
    send: (_, plan) => ["DELETE", `${path("clusters", cluster, "servers", server, "maintenance")}?dry_run=${!plan}`],
    describe: (plan) => plan.plan,
    confirm: () => `Let ${server} return`,
  }),
};

// crypto.randomUUID is missing on plain HTTP.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function act(chosen) {
  const action = ACTIONS[chosen.action](chosen);
  const [preview, submit, close] = [h("div.preview", { role: "status" }), h("button.primary"), h("button", { type: "button" }, "Close")];
  const form = h("form", h("h2", action.title), h("fieldset", action.fields), preview, h("p.buttons", close, submit));
  let plan, key;

  function startOver() {
    [plan, key, submit.textContent] = [null, newKey(), "Preview"];
    preview.replaceChildren();
  }

  async function goOn() {
    const [method, url, body] = action.send(Object.fromEntries(new FormData(form)), plan);
    submit.disabled = form.querySelector("fieldset").disabled = true;
    try {
      const answer = await call(method, url, { body, key: plan && key });
      if (plan) {
        dialog.close();
        if (answer.steps) location.hash = `#/operations/${answer.id}`;
        return;
      }
      [plan, submit.textContent] = [answer, action.confirm(answer)];
      preview.replaceChildren(h("ul", action.describe(plan).map((line) => h("li", prose(line)))));
    } catch (error) {
      if (error instanceof Problem) startOver();
      const unknown = "The controller did not answer, and may have acted. It is safe to press the button again.";
      preview.replaceChildren(h("p.note.page", error instanceof Problem ? [h("b", `Refused (${error.code}): `), prose(error.message)] : unknown));
    } finally {
      submit.disabled = form.querySelector("fieldset").disabled = false;
      // A second press of Enter must not confirm what has not been read.
      close.focus();
    }
  }

  form.addEventListener("input", startOver);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    goOn();
  });
  // Nor must the second half of a double click.
  submit.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  close.addEventListener("click", () => dialog.close());
  startOver();
  dialog.replaceChildren(form);
  dialog.showModal();
}
