// What the views share: the data, the selected layer, drawing, and reading a chart by pointer or keyboard.
// Names reach the page only as text, through textContent and fillText.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const LEFT = 84, RIGHT = 8, AXIS = 20, DIMMED = 0.35, PAGE = 20;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const count = (n) => Math.round(n).toLocaleString("en");
const brief = (x) => String(Number(x.toPrecision(3)));
const percent = (share) => `${Number((100 * share).toPrecision(share < 0.1 ? 2 : 3))}%`;
const size = (n) => (n >= 2 ** 20 ? `${brief(n / 2 ** 20)} MiB` : n >= 1024 ? `${brief(n / 1024)} KiB` : `${Math.round(n)} B`);
const plotWidth = (canvas) => Math.max(canvas.clientWidth - LEFT - RIGHT, 1);

// The selected layer is a place in data.names, or null.

let selected = null;
const onSelect = [];

function select(layer) {
  if (layer === selected) return;
  selected = layer;
  for (const listener of onSelect) listener();
}

// Drawing

function drawn(draw) {
  onSelect.push(draw);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
}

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
  pen.fillText(text, x, y);
}

const axisLabel = (pen, text, y) => label(pen, shortened(pen, text, LEFT - 10), LEFT - 8, y, "right");

// A name's end tells it from its neighbours, so its start is what goes.
function shortened(pen, text, width) {
  if (pen.measureText(text).width <= width) return text;
  let tail = text.slice(-Math.floor(width / 3));
  while (tail && pen.measureText(`…${tail}`).width > width) tail = tail.slice(1);
  return `…${tail}`;
}

// A name on a plate of its own, so that it can be read on any bar.
function plate(pen, text, x, y, room) {
  const width = room > 24 ? pen.measureText(text).width : Infinity;
  if (width + 8 > room) return;
  pen.fillStyle = colour("panel");
  pen.fillRect(x + 2, y - 6, width + 4, 12);
  label(pen, text, x + 4, y, "left", colour("ink"));
}

function ticks(low, high, most) {
  const rough = (high - low) / most, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, 1), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Reading

function showTip(text, x, y) {
  const tip = $("tip");
  tip.hidden = !text;
  tip.textContent = text || "";
  tip.style.left = "0";
  tip.style.left = `${clamp(x + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clamp(y + 14, 0, innerHeight - tip.offsetHeight)}px`;
}

const stepTo = (key, at, length) =>
  ({ PageUp: at - PAGE, PageDown: at + PAGE, Home: 0, End: length - 1 })[key];

// A chart has `rows` of items, each with a `layer`. It says which item is `at` a point, how to `describe` one, and
// where to `reveal` it. With several rows, items have a `start`, by which the arrows move between rows.
function readable(element, chart) {
  const rows = chart.rows.filter((row) => row.length);
  let row = 0, at = -1;
  const pointed = ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    return chart.at(clientX - box.left, clientY - box.top);
  };
  const moveTo = (wanted) => {
    const found = rows.findIndex((items) => items.some(wanted));
    if (found >= 0) [row, at] = [found, rows[found].findIndex(wanted)];
    return found >= 0;
  };
  const press = (key) => {
    const across = { ArrowUp: -1, ArrowDown: 1 }[key], along = { ArrowLeft: at - 1, ArrowRight: at + 1 }[key];
    const next = along ?? stepTo(key, at, rows[row].length);
    if (next === undefined && !(across && rows.length > 1)) return false;
    const strayed = selected !== null && rows[row][at]?.layer !== selected;
    if (strayed && (across || along !== undefined) && moveTo((item) => item.layer === selected)) return true;
    if (across) {
      const from = rows[row][Math.max(at, 0)].start;
      row = clamp(row + across, 0, rows.length - 1);
      at = Math.max(rows[row].findLastIndex((item) => item.start <= from), 0);
    } else at = clamp(next, 0, rows[row].length - 1);
    return true;
  };
  element.tabIndex = 0;
  element.role = "application";
  element.addEventListener("pointermove", (event) => {
    const item = pointed(event);
    showTip(item && chart.describe(item), event.clientX, event.clientY);
  });
  element.addEventListener("click", (event) => {
    if (chart.dragged) return;
    const item = pointed(event);
    moveTo((other) => other === item);
    select(item?.layer ?? null);
  });
  element.addEventListener("keydown", (event) => {
    if (event.shiftKey || event.altKey || event.ctrlKey || event.metaKey || !rows.length || !press(event.key)) return;
    event.preventDefault();
    const item = rows[row][at];
    select(item.layer);
    const [x, y] = chart.reveal(item), box = element.getBoundingClientRect();
    showTip(chart.describe(item), box.left + x, box.top + y);
  });
  for (const type of ["pointerleave", "blur"]) element.addEventListener(type, () => showTip(""));
}

// Calls `show` with a test of a name, as its filter is typed. `show` returns how many passed.
function filtered(input, status, show) {
  input.addEventListener("input", () => {
    const wanted = input.value.trim();
    const found = show((name) => name.toLowerCase().includes(wanted.toLowerCase()));
    status.textContent = found || !wanted ? "" : `No layer's name has “${wanted}” in it.`;
  });
}

addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  showTip("");
  select(null);
});
