// Show what has been said in a run so far.

import { call, runPath, same } from "./api.js";
import { el, say } from "./dom.js";
import { show, text } from "./values.js";

const SHORT = 600;

export function conversation(runId) {
  const list = el("ol.conversation");
  const trouble = el("p.help");
  let shown = [];
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    try {
      const messages = await call(`${runPath(runId)}/messages`);
      if (turn !== latest) return;
      // Only what changed is drawn again, so that what the reader has unfolded or selected stays.
      let kept = 0;
      while (kept < shown.length && same(shown[kept], messages[kept])) kept++;
      while (list.children.length > kept) list.lastChild.remove();
      for (const each of messages.slice(kept)) list.append(message(each));
      shown = messages;
      say(trouble, "");
    } catch (error) {
      say(trouble, `The conversation could not be read. ${error.message}`);
    }
  }

  return { node: el("section", {}, el("h3", {}, "Conversation so far"), list, trouble), refresh };
}

function message({ role, content, tool_calls: calls = [], name, status }) {
  const who = { user: "User", assistant: "Agent" }[role] ?? `Result of ${name}${status === "ok" ? "" : ` (${status})`}`;
  const words = typeof content === "string" ? content : content.map(part).join("\n");
  return el(`li.${role}`, {},
    el("div.who", {}, text(who)),
    words && folded(words),
    calls.map((each) =>
      el("details", {}, el("summary", {}, "Calls ", el("code", {}, text(each.name))), show(each.arguments))));
}

const part = (each) => each.text ?? `[${each.type} ${each.filename ?? each.url ?? each.media_type}]`;

function folded(words) {
  if (words.length <= SHORT) return show(words);
  const summary = `${words.slice(0, 120)}… (${words.length.toLocaleString()} characters)`;
  return el("details", {}, el("summary", {}, text(summary)), show(words));
}
