// Histories, bars and the map of traffic.

const [MEMORY, LIMIT, QUEUE, OPS, SENT, RECEIVED] = [0, 1, 2, 3, 4, 5]; // the places in a frame's row

// The charts begin a minute wide, and widen as history gathers.
function historySeconds(data) {
  const known = data.frames.length ? data.time - data.frames[0].time : 0;
  return Math.min(HISTORY, Math.max(60, Math.ceil(known / 15) * 15));
}

// A figure at each frame, for one worker or for all. It is null where no worker gave it.
function series(data, place, worker) {
  return data.frames.map(({ rows, totals }) => (worker ? rows[worker] : totals)?.[place] ?? null);
}

// `points` is the most that are drawn. Where there are more frames, each point is the mean of several.
function chart(data, values, { top = 1, second, limit, moment, label, points = HISTORY } = {}) {
  const width = historySeconds(data), ceiling = Math.max(top, most(values), most(second ?? []), limit ?? 0);
  const y = (value) => (98 - (94 * value) / ceiling).toFixed(1);
  const stretches = (numbers) => {
    const found = [[]];
    data.frames.forEach(({ time, period }, n) => {
      if (numbers[n] === null || time - data.frames[n - 1]?.time > 8 * period) found.push([]);
      const x = 100 - (100 * (data.frames.at(-1).time - time)) / width;
      if (numbers[n] !== null && x >= 0) found.at(-1).push({ x, bin: Math.floor((time * points) / width), value: numbers[n] });
    });
    const point = (bin) => [bin.at(-1).x.toFixed(2), y(sum(bin.map(({ value }) => value)) / bin.length)];
    return found.filter((stretch) => stretch.length).map((stretch) => groups(stretch, ({ bin }) => bin).map(point));
  };
  const outline = (found) => found.map((stretch) => `M${stretch.join("L")}`).join("");
  const first = stretches(values);
  const role = label ? { role: "img", "aria-label": label } : { "aria-hidden": true };
  return h("svg", { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", ...role },
    h("path", { class: "area", d: first.map((stretch) => `M${stretch[0][0]},100L${stretch.join("L")}V100Z`).join("") }),
    h("path", { d: outline(first) }),
    second && h("path", { class: "second", d: outline(stretches(second)) }),
    limit ? h("path", { class: "rule", d: `M0,${y(limit)}H100` }) : null,
    moment != null && h("path", { class: "rule", d: `M${100 * moment},0V100` }));
}

// `striped` is a part of `share`.
function bar(share, colour, striped = 0) {
  const piece = (size, kind) => size > 0 && h("i", { class: kind, style: `width: ${(100 * Math.min(1, size)).toFixed(1)}%` });
  return h("div", { class: "bar", style: colour ? `--colour: var(${colour})` : null }, piece(share - striped), piece(striped, "striped"));
}

// A canvas's context, cleared and scaled for the screen, with the page's colours.
function easel(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth, style = getComputedStyle(canvas), colours = new Map();
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  const colour = (name) => colours.get(name) ?? colours.set(name, style.getPropertyValue(name)).get(name);
  return { pen, width, colour };
}

const HEAT_MARGIN = 18;

function drawHeat(names, pairs) {
  const { pen, width, colour } = easel($("heat"), $("heat").clientWidth);
  const side = width - HEAT_MARGIN, cell = side / names.length, gap = cell > 7 ? 1 : 0;
  const largest = most(pairs.map((pair) => pair[2]));
  pen.fillStyle = colour("--soft");
  pen.textAlign = "center";
  pen.fillText(`to ${names[0]} … ${names.at(-1)} →`, HEAT_MARGIN + side / 2, 7);
  pen.save();
  pen.rotate(-Math.PI / 2);
  pen.fillText(`← from ${names.at(-1)} … ${names[0]}`, -HEAT_MARGIN - side / 2, 7);
  pen.restore();
  pen.translate(HEAT_MARGIN, HEAT_MARGIN);
  pen.fillStyle = colour("--well");
  pen.fillRect(0, 0, side, side);
  pen.fillStyle = colour("--accent");
  for (const [from, to, amount] of pairs) {
    pen.globalAlpha = 0.15 + 0.85 * Math.sqrt(amount / largest);
    pen.fillRect(to * cell, from * cell, cell - gap, cell - gap);
  }
  pen.globalAlpha = 1;
  pen.strokeStyle = colour("--ink");
  if (ui.pair) pen.strokeRect(ui.pair[1] * cell, ui.pair[0] * cell, cell, cell);
}

function pairAt(event, size) {
  const cell = ($("heat").clientWidth - HEAT_MARGIN) / size;
  const pair = [event.offsetY, event.offsetX].map((offset) => Math.floor((offset - HEAT_MARGIN) / cell));
  return pair.every((place) => place >= 0 && place < size) ? pair : null;
}
