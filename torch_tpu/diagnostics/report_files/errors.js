// The chart of each layer's error.

function errorChart(canvas) {
  const HEIGHT = 120, LONGEST_NAME = 130, SLANT = Math.PI / 4;
  const figure = (x, digits) => (typeof x === "string" ? x : x.toFixed(digits));
  const bars = data.errors.map(([layer, db, cosine, euclidean, share, clipped], place) => ({ layer, db, cosine, euclidean, share, clipped, place }));
  const finite = bars.map((bar) => bar.db).filter((db) => typeof db === "number");
  const top = Math.min(finite.reduce((a, b) => Math.max(a, b), 10), 160) * 1.15, floor = Math.max(finite.reduce((a, b) => Math.min(a, b), 0), -40);
  const y = (db) => 6 + (HEIGHT - 6) * (1 - (clamp(db, floor, top) - floor) / (top - floor));
  const step = () => plotWidth(canvas) / Math.max(bars.length, 1);
  const middle = (bar) => LEFT + (bar.place + 0.4) * step();
  const isTrouble = (bar) => data.trouble && data.culprits.includes(bar.layer);
  const ink = (bar) => colour(isTrouble(bar) ? "bad" : bar.layer === selected ? "ink" : "faint");

  function drawBar(pen, bar, fill, least) {
    const width = Math.max(step() * 0.8, least), level = bar.db === "inf" ? top : typeof bar.db === "number" ? bar.db : floor;
    const box = [middle(bar) - width / 2, Math.min(y(level), y(0) - 2), width, Math.max(Math.abs(y(level) - y(0)), 2)];
    pen.fillStyle = fill;
    pen.fillRect(...box);
    if (bar.layer === selected) pen.strokeRect(...box);
  }

  function drawSlanted(pen, bar) {
    pen.save();
    pen.translate(middle(bar), HEIGHT + 8);
    pen.rotate(-SLANT);
    label(pen, shortened(pen, data.names[bar.layer], Math.min(LONGEST_NAME, middle(bar) / Math.cos(SLANT))), 0, 0, "right", ink(bar));
    pen.restore();
  }

  function drawLevel(pen, named) {
    const taken = [];
    for (const bar of named) {
      const name = shortened(pen, data.names[bar.layer], 2 * LONGEST_NAME), half = pen.measureText(name).width / 2;
      const x = clamp(middle(bar), half, canvas.clientWidth - half);
      if (taken.some(([other, reach]) => Math.abs(other - x) < half + reach + 4)) continue;
      label(pen, name, x, HEIGHT + 11, "center", ink(bar));
      taken.push([x, half]);
    }
  }

  // Every bar has its name if there is room, level or slanted. Otherwise the selected one and the culprits have.
  function draw() {
    const roomy = step() >= 14, measure = prepare(canvas, HEIGHT + AXIS);
    const widest = roomy ? Math.max(0, ...bars.map((bar) => measure.measureText(data.names[bar.layer]).width)) : 0;
    const slanted = widest + 4 > step() && roomy;
    const pen = slanted ? prepare(canvas, HEIGHT + AXIS + Math.min(widest, LONGEST_NAME) * Math.sin(SLANT)) : measure;
    const marked = [selected, ...data.culprits].flatMap((layer) => bars.filter((bar) => bar.layer === layer)), fill = colour("load");
    for (const db of ticks(floor, top, 5)) {
      pen.fillStyle = colour("line");
      pen.fillRect(LEFT, y(db), plotWidth(canvas), 1);
      axisLabel(pen, `${db} dB`, y(db));
    }
    Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2, globalAlpha: selected === null ? 1 : DIMMED });
    for (const bar of bars) if (!isTrouble(bar)) drawBar(pen, bar, fill, 1);
    pen.globalAlpha = 1;
    for (const bar of marked) if (isTrouble(bar) || bar.layer === selected) drawBar(pen, bar, isTrouble(bar) ? colour("bad") : fill, 3);
    if (slanted) for (const bar of bars) drawSlanted(pen, bar);
    else drawLevel(pen, roomy ? bars : marked);
  }

  readable(canvas, {
    rows: [bars],
    at: (x) => bars[Math.floor((x - LEFT) / step())],
    reveal: (bar) => [middle(bar), HEIGHT],
    describe: (bar) =>
      `${data.names[bar.layer]}\n${figure(bar.db, 1)} dB, cosine ${figure(bar.cosine, 5)}, euclidean similarity ${figure(bar.euclidean, 4)}\n` +
      `causes ${brief(100 * Number(bar.share))}% of the output's error${bar.clipped ? `\nclipped: ${percent(bar.clipped)}` : ""}`,
  });
  drawn(draw);
}

if ($("errors")) errorChart($("errors"));
