// The arguments of a request, and the controls that approve, edit, answer or reject it.

import { kindOf, same } from "./api.js";
import { button, el } from "./dom.js";
import { complain, schemaForm } from "./form.js";
import { show } from "./values.js";

/** `send(verb, body)` is given what the person decides. */
export function decision(interrupt, send) {
  const { arguments: shown, answer_schema: schema, data } = interrupt;
  const answer = schema && schemaForm(schema, undefined, "Answer");
  const verb = answer ? "Send answer" : "Approve";
  const hasArguments = Object.keys(shown).length > 0;
  const editing = el("section", { hidden: true }, el("h3", {}, "Your changes"));
  let editor = null;

  // The second half of a double click was aimed at whatever was here before.
  const approve = el("button.primary", { onclick: (event) => event.detail > 1 && event.preventDefault() }, verb);
  const edit = button("Edit arguments", () => setEditing(!editor));
  const reject = button("Reject…", () => setRejecting(true), ".danger");
  const editable = hasArguments || Object.keys(interrupt.arguments_schema.properties ?? {}).length > 0;
  const actions = el("div.actions", {}, approve, editable && edit, reject);
  const reason = el("textarea", { rows: 2 });
  const rejection = el("form.rejection", { hidden: true, onsubmit: submitting(sendRejection) },
    el("label", {}, "Why? The agent is told what you write.", reason),
    el("div.actions", {},
      el("button.primary.danger", {}, "Reject"), button("Go back", () => setRejecting(false), ".quiet")));
  rejection.addEventListener("keydown", (event) => event.key === "Escape" && setRejecting(false));

  function setEditing(on) {
    editor?.node.remove();
    editor = on ? schemaForm(interrupt.arguments_schema, shown, "Arguments") : null;
    editing.hidden = !on;
    edit.textContent = on ? "Discard changes" : "Edit arguments";
    approve.textContent = on ? `${verb} with changes` : verb;
    if (on) editing.appendChild(editor.node).querySelector("input, select, textarea, button").focus();
  }

  function setRejecting(on) {
    [rejection.hidden, actions.hidden] = [!on, on];
    (on ? reason : reject).focus();
  }

  function sendRejection() {
    send("reject", { reason: reason.value.trim() || null });
  }

  function changes() {
    const edited = editor.read();
    const lost = Object.keys(shown).find((name) => edited?.[name] === undefined);
    if (kindOf(edited) !== "object" || lost !== undefined) {
      // An edit is merged over what was shown, so an argument that is left out would still be used.
      const message = `The arguments are one object, and none can be removed${lost ? `: put ${lost} back` : ""}.`;
      throw Object.assign(new Error(message), { control: editor.node.querySelector("input, select, textarea") });
    }
    return Object.fromEntries(Object.entries(edited).filter(([name, value]) => !same(value, shown[name])));
  }

  function sendApproval() {
    if (actions.hidden) return; // Enter in a field must not approve while they are writing a rejection.
    try {
      send("resume", { arguments: editor && changes(), value: answer?.read() });
    } catch (error) {
      complain(error);
    }
  }

  return {
    facts: [
      hasArguments && el("section", {}, el("h3", {}, "Arguments"), el("div.box", {}, show(shown))),
      data !== null && el("section", {}, el("h3", {}, "Details"), el("div.box", {}, show(data))),
    ],
    controls: el("fieldset.controls", { "aria-label": "Your decision" },
      el("form", { novalidate: true, onsubmit: submitting(sendApproval) },
        editing, answer && el("section", {}, el("h3", {}, "Your answer"), answer.node), actions),
      rejection),
  };
}

const submitting = (action) => (event) => {
  event.preventDefault();
  action();
};
