// The charts over time, which share one zoom: the timeline, and a map of each memory.

const TRACK = 24, MAP_HEIGHT = 130, USE_HEIGHT = 56, LEAST_CYCLES = 10;
const onZoom = [];
let view = [0, data.cycles];

const timeAt = (canvas, x) => view[0] + clamp((x - LEFT) / plotWidth(canvas), 0, 1) * (view[1] - view[0]);
const placeOf = (time, width) => LEFT + clamp((time - view[0]) / (view[1] - view[0]), 0, 1) * width;

function zoom(start, end) {
  const length = Math.min(Math.max(end - start, LEAST_CYCLES), data.cycles), from = clamp(start, 0, data.cycles - length);
  view = [from, from + length];
  for (const draw of onZoom) draw();
}

function rescale(factor, centre = (view[0] + view[1]) / 2) {
  const half = (factor * (view[1] - view[0])) / 2;
  zoom(centre - half, centre + half);
}

function bringIntoView(start, end) {
  if (end < view[0] || start > view[1]) rescale(1, start);
}

function timeChart(canvas, height) {
  const pen = prepare(canvas, height + AXIS), width = plotWidth(canvas), x = (time) => placeOf(time, width);
  pen.fillStyle = colour("band");
  data.groups.forEach((span, i) => i % 2 || !span || pen.fillRect(x(span[0]), 0, x(span[1]) - x(span[0]), height));
  pen.fillStyle = colour("line");
  pen.fillRect(LEFT, height, width, 1);
  for (const time of ticks(view[0], view[1], Math.max(width / 130, 1))) {
    label(pen, count(time), x(time), height + 11, x(time) > LEFT + width - 30 ? "right" : "center");
  }
  return { pen, x, width };
}

// Adds zooming to a chart. The keys zoom about the item that was last read.
function overTime(canvas, chart, draw) {
  const band = $("selection"), reveal = chart.reveal;
  let from = null, centre;
  const keys = { "+": () => rescale(0.5, centre), "=": () => rescale(0.5, centre), "-": () => rescale(2), 0: () => zoom(0, data.cycles) };
  chart.reveal = (item) => {
    bringIntoView(item.start, item.end);
    centre = item.start;
    return [placeOf(item.start, plotWidth(canvas)), reveal(item)];
  };
  canvas.addEventListener("keydown", (event) => {
    const side = event.shiftKey && { ArrowLeft: 0, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || !(keys[event.key] || Number.isInteger(side))) return;
    event.preventDefault();
    if (keys[event.key]) return keys[event.key]();
    centre = undefined;
    rescale(1, view[side]);
  });
  canvas.addEventListener("pointerdown", (event) => {
    [from, chart.dragged, centre] = [event.offsetX, false, undefined];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (from === null) return;
    const box = canvas.getBoundingClientRect(), left = box.left + Math.min(from, event.offsetX);
    band.hidden = false;
    Object.assign(band.style, { left: `${left}px`, top: `${box.top}px`, width: `${Math.abs(event.offsetX - from)}px`, height: `${box.height}px` });
  });
  canvas.addEventListener("pointerup", ({ offsetX: to }) => {
    chart.dragged = from !== null && Math.abs(to - from) > 4;
    if (chart.dragged) zoom(timeAt(canvas, Math.min(from, to)), timeAt(canvas, Math.max(from, to)));
  });
  canvas.addEventListener("lostpointercapture", () => ([from, band.hidden] = [null, true]));
  canvas.addEventListener("dblclick", () => zoom(0, data.cycles));
  readable(canvas, chart);
  onZoom.push(draw);
  drawn(draw);
}

function timeline(canvas) {
  const DOES = { compute: "compute", weights: "load of weights", load: "load", store: "store" };
  const tracks = data.engines.map(() => []);
  for (const [index, engine, work, layer, start, cycles, rounds, period] of data.commands) {
    tracks[engine].push({ index, engine, work, layer, start, cycles, rounds, period, end: start + (rounds - 1) * period + cycles });
  }

  // Commands are summed into pixel columns, so that a bar's height is how busy its engine is there.
  function busyColumns(commands, x, width) {
    const columns = data.work.map(() => new Float64Array(Math.ceil(width) + 1));
    const cover = (work, start, end, share) => {
      const from = x(start) - LEFT, to = x(end) - LEFT;
      for (let i = Math.floor(from); i < to; i++) columns[work][i] += share * (Math.min(to, i + 1) - Math.max(from, i));
    };
    for (const { work, start, cycles, rounds, period } of commands) {
      const first = rounds > 1 ? Math.max(Math.floor((view[0] - start) / period), 0) : 0;
      const last = rounds > 1 ? Math.min(Math.ceil((view[1] - start) / period), rounds) : 1;
      if (last - first > width / 3) cover(work, start, start + rounds * period, cycles / period);
      else for (let n = first; n < last; n++) cover(work, start + n * period, start + n * period + cycles, 1);
    }
    return columns;
  }

  function drawBusy(pen, columns, bottom) {
    const fills = data.work.map(colour);
    for (let i = 0; i < columns[0].length; i++) {
      let y = bottom;
      columns.forEach((shares, work) => {
        if (!shares[i]) return;
        pen.fillStyle = fills[work];
        pen.fillRect(LEFT + i, (y -= shares[i] * (TRACK - 6)), 1, shares[i] * (TRACK - 6));
      });
    }
  }

  function drawNames(pen, commands, x, y) {
    for (let first = 0, last = 0; first < commands.length; first = ++last) {
      const { layer, start, rounds, cycles } = commands[first];
      const follows = (next) => next?.layer === layer && next.rounds === 1 && x(next.start) - x(commands[last].end) < 1;
      while (rounds === 1 && follows(commands[last + 1])) last++;
      plate(pen, data.names[layer], x(start), y, x(rounds > 1 ? start + cycles : commands[last].end) - x(start));
    }
  }

  function draw() {
    const { pen, x, width } = timeChart(canvas, TRACK * tracks.length);
    tracks.forEach((commands, engine) => {
      const bottom = TRACK * (engine + 1) - 4, visible = commands.filter(({ start, end }) => end >= view[0] && start <= view[1]);
      const own = visible.filter(({ layer }) => layer === selected);
      axisLabel(pen, data.engines[engine], bottom - 9);
      pen.globalAlpha = selected === null ? 1 : DIMMED;
      drawBusy(pen, busyColumns(visible, x, width), bottom);
      pen.globalAlpha = 1;
      drawBusy(pen, busyColumns(own, x, width), bottom);
      drawNames(pen, visible, x, bottom - 9);
      pen.fillStyle = colour("ink");
      for (const { start, end } of own) pen.fillRect(x(start), bottom + 1, Math.max(x(end) - x(start), 2), 2);
    });
  }

  overTime(canvas, {
    rows: tracks,
    at(x, y) {
      const time = timeAt(canvas, x);
      return x < LEFT ? undefined : tracks[Math.floor(y / TRACK)]?.find(({ start, cycles, rounds, period }) => {
        const turn = rounds > 1 ? Math.min(Math.floor((time - start) / period), rounds - 1) : 0;
        return time >= start && time - start - turn * period <= cycles;
      });
    },
    reveal: ({ engine }) => TRACK * (engine + 0.5),
    describe: ({ index, engine, work, layer, start, cycles, rounds }) =>
      `${data.names[layer]}\n${DOES[data.work[work]]}, command ${index}: ${count(cycles)} cycles from ${count(start)}` +
      `${rounds > 1 ? `, ${rounds} rounds` : ""}\non the ${data.engines[engine]} engine`,
  }, draw);
}

function memoryMap(canvas, { base, bytes: highest, peak: [peakCycle, peakBytes], buffers: listed }) {
  const BOTTOM = MAP_HEIGHT + USE_HEIGHT, FILLS = { activation: "load", weights: "weights", state: "compute" };
  const buffers = listed.map(([layer, role, offset, bytes, start, end, views]) => ({ layer, role, offset, bytes, start, end, views }));
  const changes = buffers.flatMap(({ start, end, bytes }) => [[start, bytes], [end, -bytes]]).sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  const addressY = (address) => 6 + (MAP_HEIGHT - 6) * (1 - (address - base) / Math.max(highest, 1));
  const useY = (bytes) => BOTTOM - ((USE_HEIGHT - 18) * bytes) / Math.max(peakBytes, 1);
  const inUse = (time) => buffers.reduce((sum, { start, end, bytes }) => sum + (start <= time && time < end ? bytes : 0), 0);

  function drawUse(pen, x) {
    let level = 0;
    pen.fillStyle = colour("seen");
    changes.forEach(([time, bytes], i) => {
      const next = changes[i + 1]?.[0] ?? time, left = Math.floor(x(time));
      level += bytes;
      if (next > Math.max(time, view[0]) && time < view[1]) pen.fillRect(left, useY(level), Math.max(Math.ceil(x(next)) - left, 1), BOTTOM - useY(level));
    });
    axisLabel(pen, "in use", BOTTOM - 14);
    if (!peakBytes || peakCycle < view[0] || peakCycle > view[1]) return;
    const leftwards = x(peakCycle) > canvas.clientWidth - 120;
    label(pen, `peak ${size(peakBytes)}`, x(peakCycle) + (leftwards ? -5 : 5), MAP_HEIGHT + 10, leftwards ? "right" : "left", colour("ink"));
    for (let y = 0; y < BOTTOM; y += 5) pen.fillRect(x(peakCycle), y, 1.5, 3);
  }

  function draw() {
    const { pen, x } = timeChart(canvas, BOTTOM), fills = Object.fromEntries(Object.entries(FILLS).map(([role, name]) => [role, colour(name)]));
    const isOwn = ({ layer, views }) => layer === selected || views.includes(selected);
    const visible = buffers.filter(({ start, end }) => end >= view[0] && start <= view[1]), ink = colour("panel");
    for (const share of highest ? [0, 0.5, 1] : []) axisLabel(pen, size(highest * share), addressY(base + highest * share));
    Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 1.5 });
    for (const buffer of [...visible.filter((each) => !isOwn(each)), ...visible.filter(isOwn)]) {
      const top = addressY(buffer.offset + buffer.bytes), height = addressY(buffer.offset) - top, left = x(buffer.start), width = x(buffer.end) - left;
      const box = [left, top, Math.max(width - (width > 4), 1), Math.max(height - (height > 4), 1)], dimmed = selected !== null && !isOwn(buffer);
      Object.assign(pen, { fillStyle: fills[buffer.role], globalAlpha: dimmed ? DIMMED : 1 });
      pen.fillRect(...box);
      pen.globalAlpha = 1;
      if (isOwn(buffer)) pen.strokeRect(...box);
      if (height > 13 && width > 24 && pen.measureText(data.names[buffer.layer]).width < width - 8) {
        label(pen, data.names[buffer.layer], left + 4, top + height / 2, "left", dimmed ? pen.strokeStyle : ink);
      }
    }
    drawUse(pen, x);
  }

  overTime(canvas, {
    rows: [buffers],
    at(x, y) {
      if (x < LEFT) return undefined;
      if (y > MAP_HEIGHT + 1) return { start: timeAt(canvas, x) };
      const within = (reach) => {
        const early = timeAt(canvas, x - reach), late = timeAt(canvas, x + reach);
        return buffers.find(({ offset, bytes, start, end }) =>
          start <= late && early < end && addressY(offset + bytes) - reach <= y && y <= addressY(offset) + reach);
      };
      return within(0) ?? within(1);
    },
    reveal: ({ offset }) => addressY(offset),
    describe({ layer, role, offset, bytes, start, end, views }) {
      const use = `${size(inUse(start))} in use at cycle ${count(start)}`;
      if (layer === undefined) return use;
      const others = views.filter((other) => other !== layer).map((other) => data.names[other]);
      const shared = others.length ? `\nalso holds ${others.slice(0, 4).join(", ")}${others.length > 4 ? " and more" : ""}` : "";
      return `${data.names[layer]}\n${role}: ${size(bytes)} at 0x${offset.toString(16)}, cycles ${count(start)} to ${count(end)}${shared}\n${use}`;
    },
  }, draw);
}

// Selecting a layer that a zoom has left out brings it back.
onSelect.push(() => {
  const own = data.commands.filter((command) => command[3] === selected).map(([, , , , start, cycles, rounds, period]) => [start, start + (rounds - 1) * period + cycles]);
  if (own.length && !own.some(([start, end]) => end >= view[0] && start <= view[1])) bringIntoView(...own[0]);
});
timeline($("timeline"));
document.querySelectorAll("canvas.memory").forEach((canvas, i) => memoryMap(canvas, data.memories[i]));
$("zoom-in").addEventListener("click", () => rescale(0.5));
$("zoom-out").addEventListener("click", () => rescale(2));
$("reset").addEventListener("click", () => zoom(0, data.cycles));
