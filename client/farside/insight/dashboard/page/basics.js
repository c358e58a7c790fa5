"use strict";
// The scripts of this folder are joined into one. Nothing in them parses markup, so whatever a name holds stays text.

const BLANK = document.documentElement.cloneNode(true); // the page as it came, for saving
const HISTORY = 300; // seconds
const $ = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function groups(items, keyOf) {
  const found = new Map();
  for (const item of items) (found.get(keyOf(item)) ?? found.set(keyOf(item), []).get(keyOf(item))).push(item);
  return [...found.values()];
}

// What the user has chosen.
const ui = {
  range: 30, // seconds of the timeline
  span: "all", // or "recent", for the sums
  worker: null, // whose history the tiles show
  line: null, // that the timeline picks out
  bar: null, // of the timeline
  pair: null, // under the pointer
  moment: null, // under the pointer, from 0 to 1 across the tiles' charts
  order: null, // of the table of workers
  paused: null, // the data as it was then
};

// ---- Elements ----

function h(tag, attributes, ...children) {
  const drawn = tag === "svg" || tag === "path";
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) if (value != null) setAttribute(element, name, value);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // The page's policy forbids the attribute.
  else element.setAttribute(name, value);
}

// Give an element these children by changing those that it has, so that focus, selections and scrolling stay.
function show(element, ...children) {
  match(element, h("div", null, children));
}

function match(old, wanted) {
  const children = [...wanted.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, place) => {
    const present = old.childNodes[place];
    if (!present) old.append(child);
    else if (present.nodeName !== child.nodeName) present.replaceWith(child);
    else if (child.nodeType === Node.TEXT_NODE) {
      if (present.data !== child.data) present.data = child.data;
    } else if (!present.isEqualNode(child)) {
      for (const name of present.getAttributeNames()) if (name !== "open" && !child.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of child.attributes) if (present.getAttribute(name) !== value) setAttribute(present, name, value);
      match(present, child);
    }
  });
}

function choice(label, setting, options) {
  const button = ([value, text]) => h("button", { "data-do": setting, "data-with": value, "aria-pressed": ui[setting] === value }, text);
  return h("div", { class: "choice", role: "group", "aria-label": label }, options.map(button));
}

// ---- Numbers ----

const figures = (value) => (value >= 99.95 ? value.toFixed(0) : String(Number(value.toPrecision(3))));

function scaled(value, step, units) {
  let place = 0;
  for (; value >= step - 0.5 && place < units.length - 1; place++) value /= step;
  return figures(value) + units[place];
}

const bytes = (value) => scaled(Math.round(value), 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
const speed = (value) => `${bytes(value)}/s`;
const count = (value) => scaled(value < 10 ? Math.round(value * 10) / 10 : Math.round(value), 1000, ["", "k", "M", "G"]);
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const timeOfDay = (time) => new Date(time * 1000).toLocaleTimeString();

function seconds(value) {
  if (value < 0.9995) return `${Math.round(value * 1000)} ms`;
  if (value < 59.5) return `${value < 9.95 ? Number(value.toFixed(1)) : value.toFixed(0)} s`;
  const [whole, large, small] = value < 3599.5 ? [Math.round(value), "min", "s"] : [Math.round(value / 60), "h", "min"];
  return `${Math.floor(whole / 60)} ${large}${whole % 60 ? ` ${whole % 60} ${small}` : ""}`;
}

// Such as "worker 0–3, 7", for names that end in a number.
function nameList(names) {
  const runs = [];
  for (const name of new Set(names)) {
    const [, stem, number] = name.match(/^(.*?)(\d*)$/s);
    const last = runs.at(-1);
    if (number && last?.stem === stem && Number(last.to) + 1 === Number(number)) last.to = number;
    else runs.push({ stem, from: number, to: number });
  }
  const text = ({ stem, from, to }, place) => (runs[place - 1]?.stem === stem ? "" : stem) + from + (to === from ? "" : `–${to}`);
  return runs.map(text).join(", ");
}

// ---- Lines of the program ----

// The lines that matter most each have a letter and a colour, and keep them until another line needs them.
const LETTERS = "ABCDEFGH";
let lettered = [];

function assignLetters({ time, movement, memory }) {
  const rankings = [time.recent, movement.recent, memory, time.all];
  const places = rankings.flatMap((ranking, n) => (ranking?.rows ?? []).map(([line], rank) => [line, rank * (n ? 2 : 1) + n]));
  const wanted = [...new Set(places.sort((a, b) => a[1] - b[1]).map(([line]) => line))];
  const rankOf = (line) => (wanted.includes(line) ? wanted.indexOf(line) : Infinity);
  for (const line of wanted.slice(0, LETTERS.length)) {
    if (lettered.includes(line)) continue;
    const ranks = lettered.map(rankOf), worst = most(ranks);
    if (lettered.length < LETTERS.length) lettered.push(line);
    else if (worst > rankOf(line) + 2) lettered[ranks.indexOf(worst)] = line;
  }
}

const letterOf = (line) => LETTERS[lettered.indexOf(line)] ?? "";
const colourOf = (line) => `--line${lettered.includes(line) ? lettered.indexOf(line) : ""}`;

function lineTag(data, number, tag = "button") {
  const line = data.lines[number];
  if (!line) return null;
  const pressable = tag === "button" ? { "data-do": "line", "data-with": number, "aria-pressed": ui.line === number } : {};
  return h(tag, { class: "line", title: `${line.path}\n${line.text}`.trim(), ...pressable },
    h("span", { class: "badge", style: `--colour: var(${colourOf(number)})` }, letterOf(number)),
    h("b", { class: "clip" }, line.label),
    line.text ? h("code", { class: "clip" }, line.text) : null);
}
