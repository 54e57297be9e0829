// Tie the list to the request in view, which the address names.

import { call } from "./api.js";
import { say } from "./dom.js";
import { List, linkTo } from "./list.js";
import { Request } from "./request.js";

const pane = document.getElementById("request");
const requests = new Map(); // Kept, so that half-written answers survive a look at another request.
const list = new List(openFirst);
const inbox = { changed: () => list.refresh(), next };
let current = null;
let arriving = true;

function route({ focus = true } = {}) {
  const address = new URLSearchParams(location.hash.slice(1));
  const [runId, id, before] = [address.get("run"), address.get("interrupt"), current];
  requests.get(before)?.rest();
  current = runId && id;
  document.body.classList.toggle("reading", Boolean(current));
  list.mark(current);
  if (!current) {
    pane.replaceChildren();
    return focus && list.focus(before);
  }
  if (!requests.has(id)) requests.set(id, new Request(runId, id, inbox));
  const request = requests.get(id);
  pane.replaceChildren(request.node);
  pane.parentNode.scrollTo(0, 0);
  request.watch(list.items.find((each) => each.id === id));
  if (focus) request.focus();
}

/** Only on arrival. Later, nothing may slide under a pointer that is about to approve. */
function openFirst() {
  if (!arriving || !list.items.length) return;
  arriving = false;
  if (!current && matchMedia("(width > 48rem)").matches) {
    history.replaceState(null, "", linkTo(list.items[0]));
    route({ focus: false });
  }
}

function next() {
  const other = list.items.find((each) => each.id !== current && each.can_answer);
  location.hash = other ? linkTo(other) : "";
}

if (JSON.rawJSON) {
  addEventListener("hashchange", () => route());
  document.addEventListener("visibilitychange", () => {
    requests.get(current)?.rest();
    if (document.hidden) return;
    requests.get(current)?.watch();
    list.refresh();
  });
  route({ focus: false });
  list.refresh();
  const { by } = await call("me");
  say(document.getElementById("me"), `Answering as ${by}`);
} else {
  say(document.getElementById("trouble"), "This browser would round large numbers. Please use a newer one.");
}
