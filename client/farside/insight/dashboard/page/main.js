// The stream of messages, the buttons, and drawing it all.

const MAX_BARS = 60000;
const SILENCE = 8000; // milliseconds without a message, after which the process counts as gone
const NOTHING = { time: 0, workers: [], frames: [], spans: [], running: [], lines: {} };
const saved = JSON.parse($("saved").textContent);
let live = saved?.data ?? NOTHING; // replaced, never changed
let link = saved ? "saved" : "connecting"; // or "live", "lost", "refused" or "closed"

// A message has all of most things, and what is new of the frames, the spans and the lines.
function merge(data, message) {
  const withTotals = (frame) => {
    const rows = Object.values(frame.rows);
    return { ...frame, totals: rows[0]?.map((_, place) => sum(rows.map((row) => row[place]))) };
  };
  return {
    ...data,
    ...message,
    frames: data.frames.concat((message.frames ?? []).map(withTotals)).filter(({ time }) => time > message.time - HISTORY),
    spans: data.spans.concat((message.spans ?? []).map(toBar)).filter(({ end }) => end > message.time - HISTORY).slice(-MAX_BARS),
    running: message.running?.map(toBar) ?? data.running,
    lines: { ...data.lines, ...message.lines },
  };
}

function listen() {
  const stream = new EventSource(`events${location.search}`);
  let fresh, watchdog;
  const lose = () => {
    link = stream.readyState === EventSource.CLOSED ? "refused" : "lost"; // A browser tries again unless it was refused.
    render();
  };
  stream.onopen = () => (fresh = true);
  stream.onerror = lose;
  stream.onmessage = (event) => {
    const message = JSON.parse(event.data);
    live = merge(fresh && !message.closed ? NOTHING : live, message);
    fresh = false;
    link = message.closed ? "closed" : "live";
    clearTimeout(watchdog);
    if (message.closed) stream.close();
    else watchdog = setTimeout(lose, SILENCE);
    render();
  };
}

function linkTag(data) {
  if (link === "saved") return stateTag("plain", "■", `Saved ${new Date(data.time * 1000).toLocaleString()}`);
  if (link === "live") return ui.paused ? stateTag("warn", "❙❙", "Paused") : stateTag("good", "●", "Live");
  return stateTag(...({ connecting: ["plain", "○", "Connecting"], closed: ["plain", "■", "Closed"] }[link] ?? ["bad", "✕", "Disconnected"]));
}

function render() {
  const data = ui.paused ?? live, cut = link === "lost" || link === "refused";
  const troubled = live.errors?.length || live.workers.some(({ state }) => STATES[state][0] === "bad");
  document.title = `${cut || troubled ? "✕ " : ""}${data.title ? `${data.title} · ` : ""}Farside`;
  if (document.hidden) return;
  document.body.classList.toggle("stale", cut || link === "closed");
  if (data.costs) assignLetters(data.costs);
  show($("title"), data.title);
  show($("status"), linkTag(data));
  show($("pause"), ui.paused ? "Resume" : "Pause");
  show($("theme"), document.documentElement.dataset.theme === "dark" ? "Light" : "Dark");
  $("pause").hidden = link !== "live" && !ui.paused;
  show($("alerts"), alerts(data));
  if (!data.pairs) return;
  for (const part of document.querySelectorAll(".program, .cluster")) part.hidden = part.matches(".program") !== Boolean(data.costs);
  for (const part of document.querySelectorAll(".spans")) show(part, choice("Period", "span", [["recent", "Last minute"], ["all", "Total"]]));
  show($("tiles"), tiles(data));
  show($("workers"), workers(data));
  show($("pairs"), pairs(data));
  if (!data.costs) return show($("ops"), ops(data));
  show($("legend"), ["op", "transfer", "wait", "halted"].map((kind) => h("span", null, h("i", { class: kind }), kind)));
  show($("ranges"), choice("Length of the timeline", "range", Object.keys(TICKS).map((range) => [Number(range), seconds(Number(range))])));
  show($("running"), running(data));
  show($("costs"), costs(data));
  $("costs").style.minHeight = `${$("costs").offsetHeight}px`; // so that what is below does not jump as rows come and go
  drawTimeline(data);
}

// The copy has this page's script and its data, and neither its address nor its key.
function save() {
  const copy = BLANK.cloneNode(true), data = ui.paused ?? live;
  copy.querySelector("#saved").textContent = JSON.stringify({ data, lettered }).replaceAll("<", "\\u003c");
  const href = URL.createObjectURL(new Blob(["<!doctype html>\n", copy.outerHTML], { type: "text/html" }));
  const stamp = new Date(data.time * 1000).toLocaleString("sv").replace(" ", "-").replaceAll(":", "");
  h("a", { href, download: `farside-${stamp}.html` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

const toggle = (setting, value) => (ui[setting] = ui[setting] === value ? null : value);
const setTheme = (dark) => (document.documentElement.dataset.theme = dark ? "dark" : "light");
const ACTIONS = {
  pause: () => (ui.paused = ui.paused ? null : live),
  theme: () => setTheme(document.documentElement.dataset.theme !== "dark"),
  save,
  range: (value) => (ui.range = Number(value)),
  span: (value) => (ui.span = value),
  worker: (value) => toggle("worker", value),
  line: (value) => toggle("line", Number(value)),
  order: (value) => toggle("order", Number(value)),
};

// Have an event change what the user has chosen, and draw once before the next frame.
let drawing = 0;
function on(target, type, change) {
  target.addEventListener(type, (event) => {
    change(event);
    cancelAnimationFrame(drawing);
    drawing = requestAnimationFrame(render);
  });
}

on(document, "click", ({ target }) => {
  const button = target.closest("[data-do]");
  if (button) ACTIONS[button.dataset.do](button.dataset.with);
});
on(document, "keydown", ({ key }) => key === "Escape" && Object.assign(ui, { bar: null, line: null, worker: null }));
on($("timeline"), "keydown", (event) => {
  const bar = event.key.startsWith("Arrow") && !event.altKey && !event.metaKey && barAfterKey(event.key);
  if (!bar) return;
  event.preventDefault();
  ui.bar = { ...bar, keyed: true };
});
on($("timeline"), "pointermove", (event) => (ui.bar = barAt(event)));
for (const type of ["pointerleave", "blur"]) on($("timeline"), type, () => (ui.bar = null));
on($("heat"), "pointermove", (event) => (ui.pair = pairAt(event, (ui.paused ?? live).pairs.names.length)));
on($("heat"), "pointerleave", () => (ui.pair = null));
on($("tiles"), "pointermove", ({ target, clientX }) => {
  const box = target.closest(".chart")?.getBoundingClientRect();
  ui.moment = box ? (clientX - box.left) / box.width : null;
});
on($("tiles"), "pointerleave", () => (ui.moment = null));
on(window, "resize", () => ($("costs").style.minHeight = ""));
on(document, "visibilitychange", () => {});
const darkness = matchMedia("(prefers-color-scheme: dark)");
on(darkness, "change", () => setTheme(darkness.matches));

setTheme(darkness.matches);
if (saved) lettered = saved.lettered;
else listen();
render();
