// Make elements. Text goes in only as text nodes, and the page's security policy forbids any other way.

export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  if (classes.length) node.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value === true) node.setAttribute(key, "");
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const button = (label, onclick, style = "") => el(`button${style}`, { type: "button", onclick }, label);

/** Leaves the same text alone, so that a screen reader does not say it again. */
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const UNITS = [["day", 86_400], ["hour", 3_600], ["minute", 60]];
const relative = new Intl.RelativeTimeFormat("en");

function fromNow(moment) {
  const seconds = (new Date(moment) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  if (unit) return relative.format(Math.trunc(seconds / size), unit);
  return seconds > 2 ? "in under a minute" : "just now";
}

export const clock = (moment) => new Date(moment).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const time = (moment) => el("time", { datetime: moment, title: clock(moment) }, fromNow(moment));

export function updateTimes() {
  for (const node of document.querySelectorAll("time")) say(node, fromNow(node.dateTime));
}
