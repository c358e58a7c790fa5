// A lane for each thread of the client and each device, with a bar for each op, transfer and wait.

const toBar = ([lane, row, start, end, kind, name, line, many, latest, earlier]) => ({ lane, row, start, end, kind, name, line, many, latest, earlier });
const sameBar = (a, b) => a && b && a.lane === b.lane && a.row === b.row && a.start === b.start;
const AXIS = 20; // pixels
const TICKS = { 5: 1, 30: 5, 120: 30, 300: 60 }; // seconds between marks, by range
let drawn = { lanes: [] }; // the latest layout, for the pointer and the keys

// A device is named by its task alone if that has no other.
function deviceLabels(data) {
  const counts = new Map();
  for (const [, task] of data.devices) counts.set(task, (counts.get(task) ?? 0) + 1);
  return new Map(data.devices.map(([device, task]) => [device, counts.get(task) > 1 ? device : task]));
}

const threadLabel = (lane) => (lane === "client MainThread" ? "client" : lane);

function lanesOf(data, from) {
  const devices = deviceLabels(data), lanes = new Map();
  const lane = (name) => lanes.get(name) ?? lanes.set(name, { name, label: devices.get(name) ?? threadLabel(name), rows: 1, bars: [] }).get(name);
  ["client MainThread", ...devices.keys()].forEach(lane);
  for (const bar of data.spans.concat(data.running)) {
    if (bar.end < from && !lanes.has(bar.lane)) continue;
    const own = lane(bar.lane);
    own.bars.push(bar);
    if (bar.end >= from) own.rows = Math.max(own.rows, bar.row + 1);
  }
  return [...lanes.values()].sort((a, b) => b.name.startsWith("client ") - a.name.startsWith("client "));
}

function stripes(pen, colour) {
  const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 }), brush = tile.getContext("2d");
  Object.assign(brush, { strokeStyle: colour, lineWidth: 2 });
  brush.stroke(new Path2D("M-1,7L7,-1M-1,1L1,-1M5,7L7,5"));
  return pen.createPattern(tile, "repeat");
}

function drawTimeline(data) {
  // The view follows a bar that the keys have taken out of it.
  const end = ui.bar?.keyed && ui.bar.end < data.time - ui.range ? ui.bar.end + ui.range / 2 : data.time;
  const from = end - ui.range, lanes = lanesOf(data, from);
  const pitch = Math.max(6, Math.min(44, Math.floor((lanes.length > 12 ? 400 : 260) / lanes.length)));
  const gap = pitch > 20 ? 4 : 1;
  let bottom = 0;
  lanes.forEach((lane, place) => {
    Object.assign(lane, { top: bottom, height: (place ? pitch : Math.max(18, pitch)) - gap });
    bottom += lane.height + gap;
  });
  const { pen, width, colour } = easel($("timeline"), bottom + AXIS);
  const left = Math.min(width / 3, 16 + most(lanes.map(({ label }) => pen.measureText(label).width)));
  const x = (time) => left + ((width - left) * (Math.max(from, Math.min(end, time)) - from)) / ui.range;
  const patterns = new Map();
  const down = new Set(data.workers.filter(({ state }) => STATES[state][0] === "bad").map(({ name }) => name));
  const tasks = new Map(data.devices);
  drawn = { lanes, left, timeAt: (offset) => from + (ui.range * (offset - left)) / (width - left) };

  lanes.forEach((lane, place) => {
    pen.fillStyle = colour("--well");
    pen.fillRect(left, lane.top, width - left, lane.height);
    const lost = down.has(tasks.get(lane.name));
    pen.fillStyle = colour(lost ? "--bad" : "--soft");
    if (lane.height >= 12 || place % 4 === 1) pen.fillText(fit(pen, lane.label, left - 14), 0, lane.top + lane.height / 2);
    if (lost) pen.fillText("✕", left - 12, lane.top + lane.height / 2);
  });
  for (let ago = 0; ago <= ui.range; ago += TICKS[ui.range] * (width < 500 ? 2 : 1)) {
    pen.fillStyle = colour("--edge");
    pen.fillRect(Math.min(width - 1, Math.round(x(end - ago))), 0, 1, bottom);
    pen.fillStyle = colour("--soft");
    pen.textAlign = ago === 0 ? "right" : ago === ui.range ? "left" : "center";
    const age = data.time - end + ago;
    pen.fillText(age ? `−${seconds(age)}` : link === "live" && !ui.paused ? "now" : timeOfDay(end), x(end - ago), bottom + 11);
  }

  pen.textAlign = "left";
  lanes.forEach((lane) => {
    const height = lane.height / lane.rows;
    for (const bar of lane.bars) {
      if (bar.end < from || bar.start > end) continue;
      const start = x(bar.start), full = x(bar.end) - start, length = full > 4 ? full - 1 : Math.max(0.6, full);
      const top = lane.top + bar.row * height, own = colour(colourOf(bar.line));
      pen.globalAlpha = ui.line === null || ui.line === bar.line ? 1 : 0.15;
      pen.fillStyle = pen.strokeStyle = own;
      if (bar.kind === "halted") {
        pen.fillStyle = colour("--bad");
        pen.fillRect(start, top + height - 3, length, 3);
      } else if (bar.kind === "wait") {
        pen.lineWidth = Math.min(1.5, length / 2);
        pen.strokeRect(start + pen.lineWidth / 2, top + 0.75, length - pen.lineWidth, height - 1.5);
      } else {
        if (bar.kind === "transfer") pen.fillStyle = patterns.get(own) ?? patterns.set(own, stripes(pen, own)).get(own);
        pen.fillRect(start, top, length, height);
      }
      if (height >= 13 && length >= 10) label(bar, start, top + height / 2, length);
      if (sameBar(bar, ui.bar)) {
        Object.assign(pen, { globalAlpha: 1, lineWidth: 2, strokeStyle: colour("--ink") });
        pen.strokeRect(start, top + 1, Math.max(2, length), height - 2);
      }
    }
  });

  if (!lanes.some(({ bars }) => bars.some((bar) => bar.end >= from))) {
    Object.assign(pen, { fillStyle: colour("--soft"), textAlign: "center" });
    pen.fillText("Nothing was seen running in this time.", (left + width) / 2, lanes[lanes.length >> 1].top + lanes[lanes.length >> 1].height / 2);
  }

  function label(bar, start, middle, length) {
    const letter = letterOf(bar.line), named = `${letter}  ${bar.name}`.trim();
    const texts = [`${named} · ${data.lines[bar.line]?.label ?? ""}`, named].filter((text) => pen.measureText(text).width < length - 8);
    const text = texts[0] ?? letter, size = pen.measureText(text).width, at = start + Math.min(5, (length - size) / 2);
    pen.fillStyle = colour("--well");
    if (bar.kind === "transfer" && text) pen.fillRect(at - 2, middle - 7, size + 4, 13);
    pen.fillStyle = colour({ op: "--on-line", halted: "--bad" }[bar.kind] ?? "--ink");
    pen.fillText(text, at, middle);
  }

  const chosen = ui.bar && lanes.flatMap(({ bars }) => bars.find((bar) => sameBar(bar, ui.bar)) ?? [])[0];
  $("readout").setAttribute("aria-live", ui.bar?.keyed ? "polite" : "off");
  show($("readout"), chosen ? describeBar(data, chosen, lanes) : "Point at a bar, or use the arrow keys. Choose a line to pick it out.");
}

function fit(pen, text, room) {
  while (text.length > 2 && pen.measureText(text).width > room) text = `${text.slice(0, -2)}…`;
  return text;
}

function describeBar(data, bar, lanes) {
  const where = lanes.find(({ name }) => name === bar.lane).label;
  const length = ui.bar.keyed && bar.latest !== undefined && !ui.paused ? "still going" : seconds(bar.end - bar.start);
  return [
    h("span", { class: "clip" }, h("b", null, bar.name), `${bar.many ? ", repeatedly," : ""} on ${where}, ${length}, from ${timeOfDay(bar.start)}`),
    lineTag(data, bar.line, "span"),
  ];
}

function barAt({ offsetX, offsetY }) {
  const lane = drawn.lanes.find(({ top, height }) => offsetY >= top && offsetY <= top + height);
  if (!lane || offsetX < drawn.left) return null;
  const row = Math.floor(((offsetY - lane.top) / (lane.height + 1)) * lane.rows);
  const [time, slack] = [drawn.timeAt(offsetX), drawn.timeAt(offsetX + 2) - drawn.timeAt(offsetX)];
  const bar = nearest(lane.bars.filter((each) => each.row === row), time);
  return bar && distance(bar, time) <= slack ? bar : null;
}

const distance = (bar, time) => Math.max(0, bar.start - time, time - bar.end);
const nearest = (bars, time) => bars.reduce((best, bar) => (distance(bar, time) < distance(best, time) ? bar : best), bars[0]);

function barAfterKey(key) {
  const lanes = drawn.lanes.filter(({ bars }) => bars.length), place = lanes.findIndex(({ name }) => name === ui.bar?.lane);
  if (place < 0) return lanes[0]?.bars.at(-1);
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "ArrowUp" || key === "ArrowDown") return nearest((lanes[place + step] ?? lanes[place]).bars, (ui.bar.start + ui.bar.end) / 2);
  const bars = lanes[place].bars.toSorted((a, b) => a.start - b.start);
  return bars[bars.findIndex((bar) => sameBar(bar, ui.bar)) + step] ?? ui.bar;
}
