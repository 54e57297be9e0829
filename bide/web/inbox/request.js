// One request: what is asked, what became of it, and its run as it goes on.

import { call, parse, runPath, same } from "./api.js";
import { conversation } from "./conversation.js";
import { decision } from "./decision.js";
import { button, clock, el, say, time } from "./dom.js";
import { pairs, show, text } from "./values.js";

export class Request {
  #runId; #id; #inbox; #talk;
  #interrupt; #asked; #controls; #answer; #stream; #cursor; #timer;
  #sending = false;
  #sent = null;
  #heading = el("h2", { tabindex: -1 }, "Loading…");
  #facts = el("div");
  #outcome = el("div.outcome", { role: "status", tabindex: -1 });
  #problem = el("p.notice.bad", { role: "alert" });

  /** `inbox.changed()` is called when the list is out of date, and `inbox.next()` opens another request. */
  constructor(runId, id, inbox) {
    [this.#runId, this.#id, this.#inbox, this.#talk] = [runId, id, inbox, conversation(runId)];
    const card = el("div.card", {}, this.#heading, this.#facts, this.#problem, this.#outcome);
    this.node = el("article", {}, card, this.#talk.node);
  }

  /** Follow the run. Only the request in view does, since a browser allows a site few connections. */
  async watch(listed) {
    if (listed) this.#draw(listed);
    const after = this.#cursor ? `?${new URLSearchParams({ after: this.#cursor })}` : "";
    const stream = (this.#stream = new EventSource(`${runPath(this.#runId)}/events${after}`));
    stream.onmessage = (message) => this.#hear(parse(message.data));
    // A browser rejoins a cut stream by itself, but gives up on an error status, as a proxy sends during a deploy.
    stream.onerror = () => setTimeout(() => {
      if (this.#stream === stream && stream.readyState === stream.CLOSED && !this.#answer) this.watch();
    }, 3000);
    this.#talk.refresh();
    if (!this.#interrupt) await this.#find();
  }

  rest() {
    this.#stream?.close();
    this.#stream = null;
  }

  focus() {
    this.#heading.focus({ preventScroll: true });
  }

  async #find() {
    try {
      const open = (await call(runPath(this.#runId))).interrupts.find((each) => each.id === this.#id);
      if (open) this.#draw(open);
      else if (!this.#interrupt) say(this.#heading, "This request is not waiting for an answer.");
    } catch (error) {
      say(this.#heading, error.status === 404 ? "There is no such request." : error.message);
      if (error.status === 404) this.rest();
    }
  }

  #hear(event) {
    this.#cursor = event.cursor;
    if (event.type === "interrupt" && event.interrupt.id === this.#id) this.#asked = event.interrupt;
    if (event.type === "answer" && event.interrupt_id === this.#id) {
      this.#answer = event;
      if (this.#asked) this.#draw(this.#asked);
      this.#conclude();
      this.#inbox.changed();
    }
    if (event.type !== "text" && event.type !== "output") {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.#talk.refresh, 150);
    }
  }

  #draw(interrupt) {
    if (this.#interrupt) return;
    this.#interrupt = interrupt;
    const { facts, controls } = decision(interrupt, (verb, body) => this.#send(verb, body));
    const { agent, tool, user_id: user, labels, created_at: asked, expires_at: due } = interrupt;
    const readOnly = el("p.notice", {}, "You can see this request, but you may not answer it.");
    this.#controls = interrupt.can_answer ? controls : readOnly;
    this.#heading.replaceChildren(text(interrupt.reason));
    this.#facts.replaceWith(el("div", {},
      el("p.lead", {}, el("b", {}, text(agent)), " asked ", time(asked), ", in a call to ", el("code", {}, text(tool))),
      due && el("p.deadline", {}, "Expires ", time(due), ` (${clock(due)}), unless it is answered.`),
      el("ul.tags", { "aria-label": "User and labels" },
        [...(user ? [["user", user]] : []), ...Object.entries(labels)].map(([name, value]) =>
          el("li", {}, el("span", {}, text(name)), " ", text(value)))),
      facts, this.#controls));
    this.node.append(el("footer", {}, pairs([["Run", text(interrupt.run_id)], ["Interrupt", text(interrupt.id)]])));
  }

  async #send(verb, body) {
    if (this.#sending) return;
    this.#sending = true;
    this.#controls.ariaBusy = "true";
    say(this.#problem, "");
    try {
      await call(`${runPath(this.#runId)}/interrupts/${encodeURIComponent(this.#id)}/${verb}`, body);
      this.#sent = verb === "reject" ? "rejected" : "approved";
    } catch (error) {
      const unsure = error.status < 500 ? "" : " Your answer may not have arrived. It is safe to send it again.";
      say(this.#problem, error.message + unsure);
    }
    this.#sending = false;
    this.#controls.ariaBusy = null;
    this.#conclude();
    this.#inbox.changed();
  }

  /** While an answer is on its way, only the reply to it can tell whether the one that won is this person's. */
  #conclude() {
    const answer = this.#answer;
    if (this.#sending || !(answer || this.#sent)) return;
    const hadFocus = [this.#controls, this.#outcome].some((node) => node?.contains(document.activeElement));
    const outcome = this.#sent ?? answer.outcome;
    const did = outcome === "approved" && this.#interrupt?.answer_schema ? "answered" : outcome;
    const edits = Object.entries(answer?.arguments ?? {}).filter(
      ([name, value]) => !same(value, answer.shown[name]));
    const details = [
      ...edits.map(([name, value]) => [`${name} changed to`, show(value)]),
      ...(did === "answered" && answer ? [["Answer", show(answer.value)]] : []),
      ...(answer?.reason ? [["Reason", show(answer.reason)]] : []),
    ];
    say(this.#problem, "");
    this.#outcome.className = `outcome ${this.#sent ? "mine" : "theirs"}`;
    this.#outcome.replaceChildren(
      el("p", {}, text(this.#sent ? `You ${did} this.` : verdict(answer, did))),
      details.length ? pairs(details) : "",
      button("Next request", this.#inbox.next));
    if (this.#controls) {
      // What they typed stays in view when someone else was first.
      this.#controls.disabled = true;
      this.#controls.hidden = Boolean(this.#sent) || !this.#interrupt.can_answer;
    }
    this.node.querySelector(".deadline")?.remove();
    if (hadFocus) this.#outcome.focus();
  }
}

function verdict({ outcome, by, at }, did) {
  if (outcome === "expired") return `This expired unanswered on ${clock(at)}.`;
  if (outcome === "withdrawn") return `This was withdrawn on ${clock(at)}, when its run was stopped.`;
  return `Already ${did} by ${by ?? "someone who gave no name"} on ${clock(at)}. The first answer counts.`;
}
