// Each function here gives the contents of one part of the page.

// A state's tone and sign. It is always shown with its word too.
const STATES = {
  up: ["good", "●"],
  asking: ["plain", "○"],
  busy: ["warn", "◐"],
  silent: ["warn", "?"],
  draining: ["warn", "▼"],
  down: ["bad", "✕"],
  refused: ["bad", "✕"],
};
const FEW = 6; // devices or workers, each of which can have a row or a column of its own
const NEARLY_FULL = 0.9;
const QUIET = 65536; // bytes a second, so that the dashboard's own questions do not fill a chart

const stateTag = (tone, sign, text) => h("span", { class: `state ${tone}` }, h("span", { "aria-hidden": true }, `${sign} `), text);
const empty = (text) => h("p", { class: "empty" }, text);
const latest = (data, name) => data.frames.at(-1)?.rows[name];

function isNearlyFull(data, name) {
  const row = latest(data, name);
  return Boolean(row) && row[MEMORY] >= NEARLY_FULL * row[LIMIT];
}

// ---- Alerts ----

function notice(tone, title, ...body) {
  return h("section", { class: `alert ${tone}` }, h("h2", null, h("span", { "aria-hidden": true }, tone === "bad" ? "✕ " : "▲ "), title), body);
}

function linkAlert(data) {
  const since = data.time ? ` This is how things stood at ${timeOfDay(data.time)}.` : "";
  if (link === "closed") return notice("warn", "The dashboard was closed", h("p", null, `${since} You can still save it.`.trim()));
  if (link === "refused") return notice("warn", "This address no longer works", h("p", null, `Something else answers here now, such as a new dashboard, which has its own key.${since}`));
  if (link !== "lost") return null;
  return notice("warn", "Disconnected", h("p", null, `The process that serves this page does not answer.${since} Trying again.`));
}

function errorAlert(data, { causes: [root, ...others], discarded, lost, call }) {
  const labels = deviceLabels(data), on = ({ device }) => (device ? ` on ${labels.get(device) ?? device}` : "");
  const fate = ({ count: number, rows }, words) => number > 0 && h("details", { open: rows.length <= 3 ? "" : null },
    h("summary", null, `${plural(number, "op")} ${words}`),
    h("ul", null, rows.map(([line, op, times]) => h("li", null, h("span", null, `${times.toLocaleString("en")} × ${op}`), lineTag(data, line)))));
  return notice("bad", root.op ? `${root.op} failed${on(root)}` : "The executor has stopped",
    h("pre", null, `${root.kind}: ${root.message}`),
    lineTag(data, root.line),
    root.within ? h("p", null, `In a traced function, at ${root.within}`) : null,
    root.traceback ? h("details", null, h("summary", null, "Traceback on the worker"), h("pre", null, root.traceback)) : null,
    others.map((other) => [h("pre", null, `Also ${other.op}${on(other)}: ${other.kind}: ${other.message}`), lineTag(data, other.line)]),
    fate(discarded, "discarded"),
    fate(lost, "of unknown fate, as a worker was lost"),
    h("p", { class: "note" }, "This executor runs nothing until ", h("code", null, call), " is called."));
}

function workerAlerts(data) {
  const troubled = data.workers.filter(({ state }) => !["up", "asking", "busy"].includes(state));
  const words = { refused: "refusing to serve", silent: "not answering" };
  return groups(troubled, ({ state }) => state).map((workers) => {
    const { state, name } = workers[0];
    const reasons = groups(workers, ({ reason }) => reason).map((alike) => {
      const who = alike.length > 1 ? nameList(alike.map((worker) => worker.name)) : `${alike[0].name} at ${alike[0].address}`;
      return h("p", null, h("b", null, who), `: ${alike[0].reason}`);
    });
    const more = reasons.length > 3 && h("details", null, h("summary", null, `and ${reasons.length - 3} more`), reasons.slice(3));
    return notice(STATES[state][0], `${workers.length > 1 ? `${workers.length} workers are` : `${name} is`} ${words[state] ?? state}`, reasons.slice(0, 3), more);
  });
}

const alerts = (data) => [linkAlert(data), (data.errors ?? []).map((error) => errorAlert(data, error)), workerAlerts(data)];

// ---- Totals ----

function workersTile(data) {
  const { workers } = data, up = workers.filter(({ state }) => state === "up" || state === "busy");
  const full = up.map(({ name }) => name).filter((name) => isNearlyFull(data, name));
  const size = workers.length > 100 ? 8 : workers.length > 16 ? 11 : 20;
  const pip = ({ name, state }) => {
    const [tone, sign] = full.includes(name) ? ["warn", "▲"] : STATES[state];
    return h("span", { class: tone, title: `${name}: ${state}` }, sign);
  };
  const kinds = groups(up.flatMap(({ devices }) => devices ?? []), (device) => device.split(":")[0]);
  return h("div", { class: "card tile" },
    h("h3", null, "Workers"),
    h("p", { class: "figure" }, `${up.length} of ${workers.length} up`, h("small", null, kinds.map((alike) => plural(alike.length, alike[0].split(":")[0])).join(", "))),
    h("div", { class: "pips", style: `--size: ${size}px`, "aria-hidden": true }, workers.map(pip)),
    full.length > 0 && h("p", { class: "note clip" }, stateTag("warn", "▲", `Nearly full: ${nameList(full)}`)));
}

function tiles(data) {
  const width = historySeconds(data), of = (place) => series(data, place, ui.worker);
  const time = (data.frames.at(-1)?.time ?? 0) - (1 - (ui.moment ?? 1)) * width;
  const at = data.frames.findLastIndex((frame) => Math.abs(frame.time - time) <= frame.period / 2 + 0.05);
  const tile = (title, place, format, more = () => "", options = {}) => {
    const values = of(place), peak = `peak ${format(most(values.concat(options.second ?? [])))}`, known = values[at] != null;
    return h("div", { class: "card tile" },
      h("h3", { class: "clip" }, ui.worker ? `${title} · ${ui.worker}` : title),
      h("p", { class: "figure clip" }, known ? format(values[at]) : "–", h("small", null, known ? more() : "")),
      chart(data, values, { moment: ui.moment, label: `${title} over ${seconds(width)}, ${peak}`, ...options }),
      h("p", { class: "axis" }, h("span", null, ui.moment === null ? seconds(width) : timeOfDay(time)), h("span", null, peak)));
  };
  const [memory, limits, received] = [of(MEMORY), of(LIMIT), of(RECEIVED)];
  const limit = most(memory) > limits.at(-1) / 5 ? limits.at(-1) : 0; // or the history would be a flat line
  return [
    workersTile(data),
    tile("Memory", MEMORY, bytes, () => `${Math.round((100 * memory[at]) / limits[at])}% of ${bytes(limits[at])}`, { limit, top: 1.3 * most(memory) * !limit || 1 }),
    tile("Ops a second", OPS, count),
    tile("Queued ops", QUEUE, count),
    tile("Network out", SENT, speed, () => h("span", { class: "second" }, `┄ in ${speed(received[at])}`), { second: received, top: QUIET }),
  ];
}

// ---- The program ----

function running(data) {
  const labels = deviceLabels(data), tasks = new Map(data.devices);
  const states = new Map(data.workers.map(({ name, state }) => [name, STATES[state][0] === "bad" ? state : "idle"]));
  const busy = new Map(groups(data.running, ({ lane }) => lane).map((bars) => [bars[0].lane, bars]));
  const entries = [...labels.keys()].flatMap((lane) => {
    const name = states.get(tasks.get(lane)) ?? "idle";
    return (name === "idle" && busy.get(lane)) || { lane, name };
  });
  const threads = data.running.filter(({ lane }) => !labels.has(lane));
  const rows = labels.size <= FEW ? entries.map((entry) => [entry]) : groups(entries, ({ name, line }) => `${name} ${line}`).sort((a, b) => !a[0].kind - !b[0].kind || b.length - a.length);
  return [...rows, ...threads.map((bar) => [bar])].map((bars) => {
    const bar = bars.reduce((a, b) => (b.latest > a.latest ? b : a));
    const who = nameList(bars.map(({ lane }) => labels.get(lane) ?? threadLabel(lane)));
    const time = !bar.kind ? "" : bar.many && bar.latest < 0.2 ? `looping for ${seconds(bar.end - bar.start)}` : `${bar.earlier ? "over " : ""}${seconds(bar.latest)}`;
    const bad = bar.kind === "halted" || (!bar.kind && bar.name !== "idle");
    return h("li", null,
      h("div", { class: "between" },
        h("span", { class: "clip note", title: who }, bars.length > 1 ? `${bars.length} devices: ${who}` : who),
        bad ? stateTag("bad", "✕", bar.name) : h("span", { class: bar.kind ? "state" : "note" }, bar.name),
        bar.kind === "transfer" && labels.has(bar.lane) && h("span", { class: "clip note" }, "waiting for data"),
        h("span", null, time)),
      lineTag(data, bar.line));
  });
}

function costs(data) {
  const column = (title, ranking, format, total, none) => h("div", { "data-cost": title },
    h("div", { class: "between" }, h("h3", null, title), h("span", { class: "note" }, ranking?.total ? `${format(ranking.total)} ${total}` : "")),
    ranking?.rows.length ? h("ul", null, ranking.rows.map(([line, amount, parts, waited]) => h("li", { class: "rank" },
      h("div", { class: "between" }, lineTag(data, line), h("b", null, format(amount))),
      h("div", { class: "share" }, bar(amount / ranking.rows[0][1], colourOf(line), waited / ranking.rows[0][1]), h("span", { class: "note clip", title: parts.join(", ") }, parts.join(", ")))))) : empty(none));
  const { time, memory, movement } = data.costs, when = ui.span === "all" ? "while this page was open" : "in the last minute";
  return [
    column("Time", time[ui.span], (micro) => seconds(micro / 1e6), "on devices", `No op was seen running ${when}.`),
    column("Memory", memory, bytes, "held", memory ? memory.why ?? "Nothing is held on the workers." : "Counting…"),
    column("Movement", movement[ui.span], bytes, "moved", `Nothing was moved ${when}.`),
  ];
}

// ---- The cluster ----

function workers(data) {
  const columns = [["Worker"], ["State"], ["Memory", MEMORY], ["Queue", QUEUE], ["Ops/s", OPS], ["Network", SENT], ["Clients"]];
  const weight = ({ name }) => {
    const row = latest(data, name) ?? [];
    return (ui.order === MEMORY ? row[MEMORY] / row[LIMIT] : ui.order === SENT ? row[SENT] + row[RECEIVED] : row[ui.order]) || 0;
  };
  const trouble = ({ state }) => STATES[state][0] === "bad";
  const heading = ([title, place]) => h("th", { scope: "col", class: title === "Clients" ? "extra" : null, "aria-sort": place === ui.order ? "descending" : null },
    place === undefined ? title : h("button", { "data-do": "order", "data-with": place, title: "Sort by this" }, title, place === ui.order ? " ↓" : ""));
  const row = (worker) => {
    const { name, state, reason } = worker, now = latest(data, name), of = (place) => series(data, place, name);
    const gauge = (text, values, options, least) => h("td", null, h("div", { class: "gauge", style: `--least: ${least}px` }, h("div", null, text), chart(data, values, { points: 24, ...options })));
    const failed = sum(Object.values(worker.failures ?? {})), full = isNearlyFull(data, name);
    const received = of(RECEIVED), traffic = of(SENT).map((sent, n) => (sent === null ? null : sent + received[n]));
    const about = `${worker.address}${worker.version ? `, Farside ${worker.version}, ${plural(worker.tensors, "tensor")}` : ""}`;
    return h("tr", { class: name === ui.worker ? "chosen" : null },
      h("th", { scope: "row", title: about },
        h("button", { "data-do": "worker", "data-with": name, "aria-pressed": name === ui.worker }, name),
        data.workers.length <= 16 && h("div", { class: "note extra" }, worker.address)),
      h("td", null, stateTag(...STATES[state], state), failed > 0 && h("div", { class: "note", title: Object.keys(worker.failures).join(", ") }, `${plural(failed, "op")} failed`)),
      !now || trouble(worker) ? h("td", { class: "reason", colspan: 5 }, reason ?? "") : [
        gauge([full && stateTag("warn", "▲", ""), bytes(now[MEMORY]), h("span", { class: "note limit" }, ` of ${bytes(now[LIMIT])}`), bar(now[MEMORY] / now[LIMIT], full && "--warn")], of(MEMORY), { top: now[LIMIT] }, 128),
        gauge(count(now[QUEUE]), of(QUEUE), {}, 32),
        gauge(count(now[OPS]), of(OPS), {}, 32),
        gauge(h("span", { title: `${speed(now[SENT])} sent, ${speed(now[RECEIVED])} received` }, speed(now[SENT] + now[RECEIVED])), traffic, { top: QUIET }, 72),
        h("td", { class: "extra" }, worker.clients),
      ]);
  };
  const ordered = data.workers.toSorted((a, b) => trouble(b) - trouble(a) || weight(b) - weight(a));
  return h("table", null, h("thead", null, h("tr", null, columns.map(heading))), h("tbody", null, ordered.map(row)));
}

function ranked(rows, format) {
  const largest = most(rows.map(([, amount]) => amount));
  return h("ul", null, rows.map(([name, amount]) => h("li", { class: "rank" },
    h("div", { class: "between" }, h("span", { class: "clip" }, name), h("b", null, format(amount))), bar(amount / largest))));
}

function oldWorkers(data) {
  const old = data.workers.filter((worker) => worker.old).map(({ name }) => name);
  return old.length > 0 && h("p", { class: "note" }, `Left out, as their release of Farside does not say: ${nameList(old)}.`);
}

function pairs(data) {
  const { names, [ui.span]: sent } = data.pairs, amounts = new Map(sent.map(([from, to, amount]) => [`${from} ${to}`, amount]));
  $("heat").hidden = names.length <= 4 || !sent.length;
  if (!sent.length) return [empty(`No worker has sent to another${ui.span === "all" ? "" : " in the last minute"}.`), oldWorkers(data)];
  if (names.length > 4) {
    drawHeat(names, sent);
    const named = (from, to) => [`${names[from]} → ${names[to]}`, amounts.get(`${from} ${to}`) ?? 0];
    const largest = sent.toSorted((a, b) => b[2] - a[2]).slice(0, 3).map(([from, to]) => named(from, to));
    return [ranked(ui.pair ? [named(...ui.pair), ...largest.slice(0, -1)] : largest, bytes), oldWorkers(data)];
  }
  const cell = (from, to) => {
    const amount = amounts.get(`${from} ${to}`) ?? 0;
    return from === to ? h("td", { class: "self" }, "·") : h("td", { style: `--heat: ${Math.round((42 * amount) / most([...amounts.values()]))}%` }, bytes(amount));
  };
  return [h("table", { class: "matrix" },
    h("thead", null, h("tr", null, h("th", null, "from ↓  to →"), names.map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", null, names.map((name, from) => h("tr", null, h("th", { scope: "row" }, name), names.map((_, to) => cell(from, to)))))), oldWorkers(data)];
}

const ops = (data) => [data.ops[ui.span].length ? ranked(data.ops[ui.span], count) : empty("No op has run."), oldWorkers(data)];
