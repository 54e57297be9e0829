// Make a form from a JSON Schema. A field is `{node, read}`, and one that nobody touched reads as it was given.

import { kindOf, parse, same } from "./api.js";
import { button, el } from "./dom.js";

const MOST_ITEMS = 100;
const DEEPEST = 12;
const NUMBER = /^\+?(-?)0*(\d+(\.\d+)?([eE][+-]?\d+)?)$/;
const FORMATS = { date: "2030-12-31", "date-time": "2030-12-31T09:00:00Z", time: "09:00:00" };
let count = 0;

/** The fields, with a switch to plain JSON. `read` throws an error with a `control` if one holds nonsense. */
export function schemaForm(schema, value, name) {
  const place = { name, root: schema, required: true, depth: 0 };
  let asJson = false;
  let current = field(schema, value, place);
  const toggle = button("Use JSON", switchOver, ".quiet");

  function switchOver() {
    try {
      value = current.read({ draft: true });
    } catch (error) {
      return complain(error);
    }
    asJson = !asJson;
    const next = field(asJson ? {} : schema, value, place);
    current.node.replaceWith(next.node);
    current = next;
    toggle.textContent = asJson ? "Use the form" : "Use JSON";
  }

  return { node: el("div.form", {}, current.node, toggle), read: () => current.read({}) };
}

export function complain(error) {
  if (!error.control) throw error;
  error.control.setCustomValidity(error.message);
  error.control.reportValidity();
  error.control.setCustomValidity("");
}

function refuse(control, message) {
  throw Object.assign(new Error(message), { control });
}

/** Follow `$ref`, and see through the ways of saying "this, or null". */
function resolve(schema, root) {
  let nullable = false;
  for (let hops = 0; hops < DEEPEST; hops++) {
    const { $ref, anyOf, oneOf, allOf, ...own } = Object(schema);
    const all = anyOf ?? oneOf ?? allOf ?? (Array.isArray(own.type) ? own.type.map((type) => ({ type })) : []);
    const options = all.filter((each) => each.type !== "null");
    nullable ||= options.length < all.length;
    if ($ref) {
      schema = { ...$ref.split("/").slice(1).reduce((found, key) => found?.[key], root), ...own };
    } else if (options.length === 1) {
      if (Array.isArray(own.type)) delete own.type;
      schema = { ...options[0], ...own };
    } else {
      const takesText = options.some((each) => each.type === "string");
      return { ...own, nullable, takesText, ...(all.length && { type: undefined }) };
    }
  }
  return { nullable };
}

function field(given, value, place) {
  const schema = resolve(given, place.root);
  const type = schema.type === "integer" ? "number" : schema.type;
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : type === "boolean" ? [true, false] : null);
  const absent = value === undefined || (value === null && schema.nullable);
  if (choices && (absent || choices.some((each) => same(each, value)))) return choice(schema, choices, value, place);
  if (place.depth < DEEPEST && (absent || kindOf(value) === type)) {
    if (type === "string") return string(schema, value, place);
    if (type === "number") return number(schema, value, place);
    if (type === "object" && schema.properties) return group(object, schema, value, place);
    if (type === "array" && schema.items && !schema.prefixItems && !(value?.length > MOST_ITEMS)) {
      return group(list, schema, value, place);
    }
  }
  return json(schema, value, place);
}

const isOptional = (schema, value, place) => schema.nullable || (!place.required && value === undefined);

/** What an optional field gives when it is left empty. */
const nothing = (value, place) => (value === undefined && !place.required ? undefined : null);

/** One control with its label. `convert` turns its text into a value. */
function single(control, schema, value, place, convert, { hint, emptyIsValue } = {}) {
  const initial = control.value;
  const optional = isOptional(schema, value, place);
  const fallback = schema.default != null && value === undefined && `Default: ${JSON.stringify(schema.default)}.`;
  const help = [schema.description, hint, fallback].filter(Boolean).join(" ");
  const id = (control.id = `field-${++count}`);
  if (help) control.setAttribute("aria-describedby", `${id}-help`);
  control.setAttribute("aria-required", String(!optional));
  return {
    node: el("div.field", {},
      el("label", { for: id }, place.name), optional && el("span.optional", {}, "optional"),
      control, help && el("p.help", { id: `${id}-help` }, help)),
    read({ draft }) {
      if (control.value === initial && value !== undefined) return value;
      if (control.value.trim() || (emptyIsValue && !optional && value !== undefined)) return convert(control.value);
      if (optional) return nothing(value, place);
      return draft ? undefined : refuse(control, `${place.name} needs a value.`);
    },
  };
}

function choice(schema, choices, value, place) {
  const label = (each) => (typeof each === "string" ? each : { true: "Yes", false: "No" }[each] ?? JSON.stringify(each));
  const control = el("select", {},
    el("option", { value: "" }, isOptional(schema, value, place) ? "Not set" : "Choose…"),
    choices.map((each, index) => el("option", { value: index, selected: same(each, value) }, label(each))));
  return single(control, schema, value, place, (index) => choices[index]);
}

function string(schema, value, place) {
  const control = el("textarea", { rows: 1, placeholder: FORMATS[schema.format] }, value);
  // A textarea gives every line ending as LF.
  const ending = /\r\n/.test(value) && !/(?<!\r)\n/.test(value) ? "\r\n" : "\n";
  return single(control, schema, value, place, (typed) => typed.replaceAll("\n", ending), { emptyIsValue: true });
}

function number(schema, value, place) {
  const control = el("input", { autocomplete: "off", value: value == null ? "" : JSON.stringify(value) });
  const bounds = { minimum: "At least", exclusiveMinimum: "Above", maximum: "At most", exclusiveMaximum: "Below" };
  const hints = Object.keys(bounds).filter((key) => key in schema);
  const convert = (typed) => {
    const [, sign, digits] = NUMBER.exec(typed.trim().replace(/^([+-]?)\./, "$10.")) ?? [];
    return digits ? parse(sign + digits) : refuse(control, "Type a number such as 1250.5, with no commas or units.");
  };
  const hint = hints.map((key) => `${bounds[key]} ${JSON.stringify(schema[key])}.`).join(" ");
  return single(control, schema, value, place, convert, { hint });
}

function json(schema, value, place) {
  const control = el("textarea.json", { rows: 3, spellcheck: "false" }, JSON.stringify(value, null, 2));
  const convert = (typed) => {
    // The server reads a fraction as a float, which is sure of 15 digits. A Decimal takes any number of them as text.
    const isLong = /^-?\d+\.\d+$/.test(typed.trim()) && typed.replace(/\D/g, "").length > 15;
    if (isLong && schema.takesText) return typed.trim();
    try {
      return parse(typed.trim());
    } catch (error) {
      return refuse(control, `That is not JSON: ${error.message}`);
    }
  };
  return single(control, schema, value, place, convert, { hint: "As JSON." });
}

/** An object or a list. An optional one is built only when it is switched on, since a type may contain itself. */
function group(build, schema, value, place) {
  const make = () => build(schema, value ?? undefined, { ...place, depth: place.depth + 1 });
  const optional = isOptional(schema, value, place);
  let inner = optional && value == null ? null : make();
  if (!optional && !place.depth) return inner;
  const body = el("div", {}, inner?.node);
  const tick = optional && el("input", { type: "checkbox", checked: Boolean(inner) });
  if (tick) tick.onchange = () => body.replaceChildren(tick.checked ? (inner ??= make()).node : "");
  return {
    node: el("fieldset.group", {},
      el("legend", {}, tick ? [el("label", {}, tick, place.name), el("span.optional", {}, "optional")] : place.name),
      schema.description && el("p.help", {}, schema.description), body),
    read: (mode) => (tick && !tick.checked ? nothing(value, place) : inner.read(mode)),
  };
}

function object(schema, value = {}, place) {
  const fields = Object.entries(schema.properties).map(([name, each]) => {
    const required = Boolean(schema.required?.includes(name));
    return [name, field(each, Object.hasOwn(value, name) ? value[name] : undefined, { ...place, name, required })];
  });
  return {
    node: el("div.fields", {}, fields.map(([, each]) => each.node)),
    read: (mode) => ({ ...value, ...Object.fromEntries(fields.map(([name, each]) => [name, each.read(mode)])) }),
  };
}

function list(schema, value = [], place) {
  const items = new Set();
  const rows = el("div.fields");
  let made = 0;
  const more = button(`Add to ${place.name}`, () => add().querySelector("input, select, textarea, button").focus());

  function add(given) {
    const name = `${place.name} ${++made}`;
    const item = field(schema.items, given, { ...place, name, required: true });
    const remove = button("Remove", () => (items.delete(item), row.remove(), more.focus()), ".quiet");
    const row = el("div.row", {}, item.node, remove);
    remove.ariaLabel = `Remove ${name}`;
    items.add(item);
    rows.append(row);
    return row;
  }

  for (const each of value) add(each);
  return { node: el("div.list", {}, rows, more), read: (mode) => [...items].map((item) => item.read(mode)) };
}
