// Talk to the API, in JSON whose numbers keep every digit.

/** A number that JavaScript would round or respell stays as its text, and `JSON.stringify` writes that back. */
export function parse(text) {
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value,
  );
}

export function kindOf(value) {
  if (value === null) return "null";
  if (JSON.isRawJSON(value)) return "number";
  return Array.isArray(value) ? "array" : typeof value;
}

export const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export const runPath = (id) => `runs/${encodeURIComponent(id)}`;

/** A GET, or with a body a POST. It throws an error that people can read, with the `status` if there was one. */
export async function call(path, body) {
  const post = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  let response, text;
  try {
    response = await fetch(path, { ...post, redirect: "error", signal: AbortSignal.timeout(60_000) });
    text = await response.text();
  } catch {
    throw new Error("The server did not answer.");
  }
  const data = text && response.headers.get("content-type")?.includes("json") ? parse(text) : null;
  if (response.ok) return data;
  const detail = typeof data?.detail === "string" ? data.detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(detail), { status: response.status });
}
