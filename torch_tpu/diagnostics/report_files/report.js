// Draws the report's charts. Names reach the page only as text, through textContent and fillText.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const LEFT = 84, RIGHT = 8, AXIS = 20, TRACK = 24, MAP_HEIGHT = 130, HISTOGRAMS_AT_ONCE = 24;
const SORTS = ["load", "store", "compute"];
const maps = [...document.querySelectorAll("canvas.memory")];
let view = [0, data.cycles];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const count = (n) => Math.round(n).toLocaleString("en");
const brief = (x) => String(Number(x.toPrecision(3)));
const figure = (x, digits) => (typeof x === "string" ? x : x.toFixed(digits));
const size = (n) => (n >= 2 ** 20 ? `${brief(n / 2 ** 20)} MiB` : n >= 1024 ? `${brief(n / 1024)} KiB` : `${Math.round(n)} B`);
const plotWidth = (canvas) => Math.max(canvas.clientWidth - LEFT - RIGHT, 1);
const timeAt = (canvas, x) => view[0] + Math.min(Math.max((x - LEFT) / plotWidth(canvas), 0), 1) * (view[1] - view[0]);

function prepare(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function label(pen, text, x, y, align, fill = colour("faint")) {
  pen.fillStyle = fill;
  pen.textAlign = align;
  pen.fillText(text, x, y, align === "right" && x < LEFT ? x : undefined);
}

function ticks(low, high, most) {
  const rough = (high - low) / most, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, 1), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Error by layer

function drawErrors() {
  const canvas = $("errors"), height = 140, bottom = height - AXIS, pen = prepare(canvas, height);
  const finite = data.errors.map((e) => e[1]).filter((db) => typeof db === "number");
  const top = Math.min(finite.reduce((a, b) => Math.max(a, b), 10), 160) * 1.15, floor = Math.max(finite.reduce((a, b) => Math.min(a, b), 0), -40);
  const y = (db) => 6 + (bottom - 6) * (1 - (Math.min(Math.max(db, floor), top) - floor) / (top - floor));
  const levels = data.errors.map((e) => (e[1] === "inf" ? top : typeof e[1] === "number" ? e[1] : -Infinity));
  const shares = data.errors.map((e, i) => [e[4], i]);
  const worst = shares.filter(([share]) => share > 0.02).sort((a, b) => b[0] - a[0]).slice(0, 3).map(([, i]) => i);
  const width = plotWidth(canvas) / Math.max(levels.length, 1), fills = [colour("load"), colour("bad"), colour("line")];
  for (const db of ticks(floor, top, 5)) {
    pen.fillStyle = fills[2];
    pen.fillRect(LEFT, y(db), plotWidth(canvas), 1);
    label(pen, `${db} dB`, LEFT - 8, y(db), "right");
  }
  levels.forEach((db, i) => {
    const broken = db === -Infinity;
    pen.fillStyle = fills[Number(broken || worst.includes(i))];
    pen.fillRect(LEFT + i * width, broken ? 6 : y(0), Math.max(width * 0.8, 1), broken ? bottom - 6 : y(db) - y(0));
  });
  const taken = [];
  for (const i of worst) {
    const name = data.errors[i][0].slice(0, 40), half = pen.measureText(name).width / 2;
    const x = Math.min(Math.max(LEFT + (i + 0.4) * width, half), canvas.clientWidth - half);
    if (taken.every(([other, reach]) => Math.abs(other - x) > half + reach + 8)) {
      label(pen, name, x, bottom + 11, "center", fills[1]);
      taken.push([x, half]);
    }
  }
}

function describeError(canvas, x) {
  const layer = data.errors[Math.floor(((x - LEFT) / plotWidth(canvas)) * data.errors.length)];
  return layer && `${layer[0]}\n${figure(layer[1], 1)} dB, cosine ${figure(layer[2], 5)}, euclidean ${figure(layer[3], 4)}\ncauses ${brief(100 * Number(layer[4]))}% of the output's error`;
}

// Charts over time, which share one zoom

function timeChart(canvas, height) {
  const pen = prepare(canvas, height + AXIS), width = plotWidth(canvas), scale = width / (view[1] - view[0]);
  const x = (time) => LEFT + Math.min(Math.max((time - view[0]) * scale, 0), width);
  pen.fillStyle = colour("band");
  data.groups.forEach(([start, end], i) => i % 2 || pen.fillRect(x(start), 0, x(end) - x(start), height));
  pen.fillStyle = colour("line");
  pen.fillRect(LEFT, height, width, 1);
  for (const time of ticks(view[0], view[1], Math.max(width / 130, 1))) {
    label(pen, count(time), x(time), height + 11, x(time) > LEFT + width - 30 ? "right" : "center");
  }
  return { pen, x, scale };
}

// Commands are summed into pixel columns, so that a bar's height is how busy its engine is there.
function drawTimeline() {
  const canvas = $("timeline"), { pen, x } = timeChart(canvas, TRACK * data.engines.length), width = plotWidth(canvas);
  const busy = data.engines.map(() => SORTS.map(() => new Float64Array(Math.ceil(width) + 1)));
  const cover = (columns, start, end, share) => {
    const from = x(start) - LEFT, to = x(end) - LEFT;
    for (let i = Math.floor(from); i < to; i++) columns[i] += share * (Math.min(to, i + 1) - Math.max(from, i));
  };
  for (const [, engine, sort, , start, cycles, rounds, period] of data.commands) {
    const first = rounds > 1 ? Math.max(Math.floor((view[0] - start) / period), 0) : 0;
    const last = rounds > 1 ? Math.min(Math.ceil((view[1] - start) / period), rounds) : 1;
    if (last - first > width / 3) cover(busy[engine][sort], start, start + rounds * period, cycles / period);
    else for (let n = first; n < last; n++) cover(busy[engine][sort], start + n * period, start + n * period + cycles, 1);
  }
  const fills = SORTS.map(colour);
  busy.forEach((sorts, engine) => {
    label(pen, data.engines[engine], LEFT - 8, TRACK * (engine + 0.5), "right");
    for (let i = 0; i < width; i++) {
      let y = TRACK * (engine + 1) - 2;
      sorts.forEach((columns, sort) => {
        const height = columns[i] * (TRACK - 4);
        pen.fillStyle = fills[sort];
        if (height) pen.fillRect(LEFT + i, (y -= height), 1, height);
      });
    }
  });
}

function describeCommand(canvas, x, y) {
  const time = timeAt(canvas, x), track = Math.floor(y / TRACK);
  const found = data.commands.find(([, engine, , , start, cycles, rounds, period]) => {
    const turn = rounds > 1 ? Math.min(Math.floor((time - start) / period), rounds - 1) : 0;
    return engine === track && time >= start && time - start - turn * period <= cycles;
  });
  if (!found) return "";
  const [index, , sort, name, start, cycles, rounds] = found;
  return `${data.names[name]}\n${SORTS[sort]}, command ${index}: ${count(cycles)} cycles from ${count(start)}${rounds > 1 ? `, ${rounds} rounds` : ""}`;
}

const addressY = (memory, address) => 6 + (MAP_HEIGHT - 6) * (1 - (address - memory.base) / Math.max(memory.bytes, 1));

function drawMemory(canvas, memory) {
  const { pen, x } = timeChart(canvas, MAP_HEIGHT);
  for (const share of memory.bytes ? [0, 0.5, 1] : []) {
    label(pen, size(memory.bytes * share), LEFT - 8, addressY(memory, memory.base + memory.bytes * share), "right");
  }
  for (const [name, offset, bytes, start, end] of memory.buffers) {
    if (end < view[0] || start > view[1]) continue;
    const top = addressY(memory, offset + bytes), height = addressY(memory, offset) - top, width = x(end) - x(start);
    pen.fillStyle = `hsl(${(name * 137.5) % 360} 48% 66%)`;
    pen.fillRect(x(start), top, Math.max(width - (width > 4), 1), Math.max(height - (height > 4), 1));
    if (height > 13 && width > 30 && pen.measureText(data.names[name]).width < width - 8) {
      label(pen, data.names[name], x(start) + 4, top + height / 2, "left", "#111");
    }
  }
}

function describeBuffer(memory, canvas, x, y) {
  const early = timeAt(canvas, x - 1), late = timeAt(canvas, x + 1);
  const found = memory.buffers.findLast(([, offset, bytes, start, end]) =>
    start <= late && early <= end && addressY(memory, offset + bytes) - 1 <= y && y <= addressY(memory, offset) + 1);
  if (!found) return "";
  const [name, offset, bytes, start, end] = found;
  return `${data.names[name]}\n${size(bytes)} at 0x${offset.toString(16)}, cycles ${count(start)} to ${count(end)}`;
}

function zoom(start, end) {
  view = [start, Math.max(end, start + 10)];
  $("reset").hidden = start <= 0 && end >= data.cycles;
  drawTimeline();
  maps.forEach((canvas, i) => drawMemory(canvas, data.memories[i]));
}

function explain(canvas, describe) {
  const tip = $("tip");
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("pointermove", (event) => {
    tip.textContent = (event.offsetX >= LEFT && describe(canvas, event.offsetX, event.offsetY)) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = "0";
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  });
}

function zoomByDragging(canvas) {
  const band = $("selection");
  let from = null;
  canvas.addEventListener("pointerdown", (event) => {
    from = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (from === null) return;
    const box = canvas.getBoundingClientRect(), left = box.left + Math.min(from, event.offsetX);
    band.hidden = false;
    Object.assign(band.style, { left: `${left}px`, top: `${box.top}px`, width: `${Math.abs(event.offsetX - from)}px`, height: `${box.height}px` });
  });
  canvas.addEventListener("pointerup", ({ offsetX: to }) => {
    if (from !== null && Math.abs(to - from) > 4) zoom(timeAt(canvas, Math.min(from, to)), timeAt(canvas, Math.max(from, to)));
  });
  canvas.addEventListener("lostpointercapture", () => ([from, band.hidden] = [null, true]));
  canvas.addEventListener("dblclick", () => zoom(0, data.cycles));
}

// Histograms

function histogram({ name, range: [low, high], clip, clipped, bars }) {
  const add = (parent, tag, attributes = {}, space = "1999/xhtml") => {
    const child = parent.appendChild(document.createElementNS(`http://www.w3.org/${space}`, tag));
    for (const [key, value] of Object.entries(attributes)) child.setAttribute(key, value);
    return child;
  };
  const box = add($("histograms"), "figure"), x = (value) => (bars.length * (value - low)) / (high - low || 1);
  add(box, "figcaption", { title: name }).textContent = name;
  const svg = add(box, "svg", { viewBox: `-1 0 ${bars.length + 2} 100`, preserveAspectRatio: "none" }, "2000/svg");
  add(svg, "path", { class: "bars", d: `M0 100${bars.map((bar) => `V${100 - bar}h1`).join("")}V100z` }, "2000/svg");
  add(svg, "path", { class: "clip", d: clip.map((value) => `M${x(value)} 0V100`).join("") }, "2000/svg");
  add(box, "div", { class: "note" }).textContent = `${brief(clip[0])} to ${brief(clip[1])}, clips ${Number((100 * clipped).toPrecision(2))}%`;
}

function showHistograms(more) {
  const wanted = $("find-range").value.toLowerCase(), shown = more ? $("histograms").childElementCount : 0;
  const matching = data.histograms.filter(({ name }) => name.toLowerCase().includes(wanted));
  const end = Math.max(4 * shown, HISTOGRAMS_AT_ONCE);
  if (!more) $("histograms").replaceChildren();
  matching.slice(shown, end).forEach(histogram);
  $("more").hidden = matching.length <= end;
  $("more").textContent = `Show more of the ${matching.length}`;
}

// Tables

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], descending = heading.getAttribute("aria-sort") !== "descending";
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return [heading.matches(".text") ? cell.textContent : parseFloat(cell.dataset.value ?? cell.textContent.replaceAll(",", "")), row];
  });
  keyed.sort(([a], [b]) => (descending ? -1 : 1) * ((a > b) - (a < b)));
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  for (const [, row] of keyed) body.append(row);
}

function draw() {
  if ($("errors")) drawErrors();
  zoom(...view);
}

if ($("errors")) explain($("errors"), describeError);
explain($("timeline"), describeCommand);
maps.forEach((canvas, i) => explain(canvas, (...where) => describeBuffer(data.memories[i], ...where)));
[$("timeline"), ...maps].forEach(zoomByDragging);
$("reset").addEventListener("click", () => zoom(0, data.cycles));
for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
for (const row of document.querySelectorAll("tr[data-group]")) {
  row.addEventListener("keydown", (event) => event.key === "Enter" && row.click());
  row.addEventListener("click", () => {
    zoom(...data.groups[row.dataset.group]);
    $("time").scrollIntoView();
  });
}
$("find-layer").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  for (const row of document.querySelectorAll("#layers tbody tr")) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
});
if (data.histograms.length) {
  $("find-range").addEventListener("input", () => showHistograms(false));
  $("more").addEventListener("click", () => showHistograms(true));
  showHistograms(false);
}
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
