// Show values whole and as they are, since people approve what they see.

import { kindOf } from "./api.js";
import { el } from "./dom.js";

// One U+FE0F after a pictograph only makes it an emoji.
const INVISIBLE =
  /((?![\t\n]|\r\n|(?<=\p{Extended_Pictographic})\uFE0F)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}])/u;

/** A character that would hide, or reorder its neighbours, is spelled out. */
export function text(string) {
  const code = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  const pieces = string.split(INVISIBLE);
  return el("bdi", {}, pieces.map((piece, index) => (index % 2 ? el("mark", {}, code(piece)) : piece)));
}

export function pairs(entries, style = "") {
  return el(`dl.pairs${style}`, {}, entries.map(([name, node]) => [el("dt", {}, text(name)), el("dd", {}, node)]));
}

export function show(value) {
  const kind = kindOf(value);
  if (kind === "string" && value.trim()) return el("div.string", {}, text(value));
  if (kind === "array" && value.length) return el("ol.items", {}, value.map((each) => el("li", {}, show(each))));
  if (kind === "object" && Object.keys(value).length) {
    return pairs(Object.entries(value).map(([name, each]) => [name, show(each)]));
  }
  return el("code", {}, text(JSON.stringify(value)));
}
