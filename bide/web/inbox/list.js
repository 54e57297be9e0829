// The list of what is waiting, with its filters and pages, kept up to date.

import { call } from "./api.js";
import { el, say, time, updateTimes } from "./dom.js";
import { text } from "./values.js";

const EVERY = 2500;
const [list, count, trouble, filters, showFilters, pager, page, newer, older] =
  ["list", "count", "trouble", "filters", "show-filters", "pager", "page", "newer", "older"]
    .map((id) => document.getElementById(id));

export const linkTo = (interrupt) => `#${new URLSearchParams({ run: interrupt.run_id, interrupt: interrupt.id })}`;

export class List {
  items = [];
  #rows = new Map();
  #tokens = [];
  #next = null;
  #turn = 0;
  #timer; #current; #onLoad;

  constructor(onLoad) {
    this.#onLoad = onLoad;
    const query = new URLSearchParams(location.search);
    for (const name of ["agent", "user_id", "label"]) filters.elements[name].value = query.getAll(name).join("\n");
    this.query = readFilters();
    const reveal = (on) => ([filters.hidden, showFilters.ariaExpanded] = [!on, String(on)]);
    reveal(this.query.size > 0);
    showFilters.onclick = () => reveal(filters.hidden);
    filters.onsubmit = (event) => (event.preventDefault(), this.#filter(readFilters()));
    filters.onreset = () => this.#filter(new URLSearchParams());
    newer.onclick = () => this.#turnTo(this.#tokens.slice(0, -1));
    older.onclick = () => this.#next && this.#turnTo([...this.#tokens, this.#next]);
  }

  async refresh() {
    clearTimeout(this.#timer);
    const turn = ++this.#turn;
    const query = new URLSearchParams([...this.query, ...this.#tokens.slice(-1).map((token) => ["page", token])]);
    const found = await call(`interrupts?${query}`).catch((error) => error);
    if (turn !== this.#turn) return;
    if (!document.hidden) this.#timer = setTimeout(() => this.refresh(), EVERY);
    if (found instanceof Error) {
      const passing = !(found.status < 500);
      if (!passing) this.#draw({ items: [], next: null });
      return say(trouble, found.message + (passing ? " The list may be out of date. Trying again…" : ""));
    }
    say(trouble, "");
    if (!found.items.length && this.#tokens.length) return this.#turnTo(this.#tokens.slice(0, -1));
    this.#draw(found);
    this.#onLoad();
  }

  mark(id) {
    this.#current = id;
    for (const [each, row] of this.#rows) row.firstChild.ariaCurrent = each === id ? "true" : null;
  }

  focus(id) {
    (this.#rows.get(id)?.firstChild ?? count).focus();
  }

  #filter(query) {
    this.query = query;
    history.replaceState(null, "", `${location.pathname}${query.size ? `?${query}` : ""}${location.hash}`);
    this.#turnTo([]);
  }

  #turnTo(tokens) {
    [this.#tokens, this.#next] = [tokens, null];
    return this.refresh();
  }

  /** Rows that stay are left in place, so that focus and scrolling are too. */
  #draw({ items, next }) {
    [this.items, this.#next] = [items, next];
    const rows = new Map(items.map((each) => [each.id, this.#rows.get(each.id) ?? row(each)]));
    for (const [id, each] of this.#rows) if (!rows.has(id)) each.remove();
    for (const [at, each] of [...rows.values()].entries()) {
      if (list.children[at] !== each) list.insertBefore(each, list.children[at] ?? null);
    }
    this.#rows = rows;
    this.mark(this.#current);
    const paged = Boolean(next) || this.#tokens.length > 0;
    const total = `${items.length}${paged ? "+" : ""}`;
    if (this.query.size) say(count, items.length ? `${total} waiting, filtered` : "Nothing matches");
    else say(count, items.length ? `${total} waiting` : "Nothing is waiting");
    document.title = items.length ? `(${total}) Approvals` : "Approvals";
    pager.hidden = !paged;
    [newer.ariaDisabled, older.ariaDisabled] = [String(!this.#tokens.length), String(!next)];
    say(page, `Page ${this.#tokens.length + 1}`);
    updateTimes();
  }
}

function readFilters() {
  const { agent, user_id: user, label } = filters.elements;
  const labels = label.value.split("\n").map((line) => ["label", line.replace(/\s*=\s*/, "=")]);
  const entries = [["agent", agent.value], ["user_id", user.value], ...labels];
  return new URLSearchParams(entries.map(([name, typed]) => [name, typed.trim()]).filter(([, typed]) => typed));
}

function row(interrupt) {
  const { reason, agent, tool, user_id: user, created_at: asked, expires_at: due } = interrupt;
  return el("li", {}, el("a", { href: linkTo(interrupt) },
    el("span.reason", {}, text(reason.slice(0, 300))),
    el("span.about", {}, text(agent), " · ", text(tool), user && [" · ", text(user)]),
    el("span.when", {}, time(asked), due && el("span.due", {}, " Expires ", time(due)))));
}
