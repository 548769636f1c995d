// The histograms. A few are shown at first, with the culprits and the selected layer among them.

function ranges(list) {
  const AT_ONCE = 15, DECADES = 5;
  const rank = ({ layer }) => (data.culprits.includes(layer) ? data.culprits.indexOf(layer) : data.culprits.length);
  const all = data.histograms.toSorted((a, b) => rank(a) - rank(b));
  let matching = all, shown = 0;

  function add(parent, tag, attributes = {}, space = "1999/xhtml") {
    const child = parent.appendChild(document.createElementNS(`http://www.w3.org/${space}`, tag));
    for (const [key, value] of Object.entries(attributes)) child.setAttribute(key, value);
    return child;
  }

  function outline(shares) {
    const height = (share) => (share ? clamp(100 + (100 * Math.log10(share)) / DECADES, 4, 100) : 0);
    return `M0 100${shares.map((share) => `V${(100 - height(share)).toFixed(1)}h1`).join("")}V100`;
  }

  function figureOf({ layer, range: [low, high], clip, seen, here, clippedSeen, clippedHere }) {
    const box = add(list, "figure", { "data-layer": layer, "aria-label": `Histogram of ${data.names[layer]}` });
    const length = (seen ?? here).length, step = (high - low || 1) / length;
    const both = (first, second) => [[first, "this input"], [second, "calibration"]].filter(([share]) => typeof share === "number").map(([share, what]) => `${percent(share)} of ${what}`).join(", ");
    box.classList.toggle("bad", data.trouble && data.culprits.includes(layer));
    add(box, "figcaption", { title: data.names[layer] }).textContent = data.names[layer];
    const svg = add(box, "svg", { viewBox: `-1 0 ${length + 2} 100`, preserveAspectRatio: "none" }, "2000/svg");
    for (const [kind, shares] of Object.entries({ seen, here })) if (shares) add(svg, "path", { class: kind, d: outline(shares) }, "2000/svg");
    if (clip) add(svg, "path", { class: "clip", d: clip.map((value) => `M${(value - low) / step} 0V100`).join("") }, "2000/svg");
    add(box, "div", { class: "note" }).textContent = clip
      ? `${brief(clip[0])} to ${brief(clip[1])}, clips ${both(clippedHere, clippedSeen)}`
      : `${brief(low)} to ${brief(high)}, in float`;
    const bars = Array.from({ length }, (_, place) => ({ layer, place })), width = () => box.clientWidth / (length + 2);
    readable(box, {
      rows: [bars],
      at: (x) => bars[clamp(Math.floor(x / width()) - 1, 0, length - 1)],
      reveal: ({ place }) => [(place + 1) * width(), box.clientHeight - 20],
      describe: ({ place }) => `${data.names[layer]}\n${brief(low + place * step)} to ${brief(low + (place + 1) * step)}: ${both(here?.[place], seen?.[place])}`,
    });
    return box;
  }

  // A selected layer that is not among those shown gets a guest's place, before them.
  function markSelected() {
    const isOwn = (box) => Number(box.dataset.layer) === selected;
    for (const guest of list.querySelectorAll(".guest")) if (!isOwn(guest)) guest.remove();
    const own = all.find(({ layer }) => layer === selected);
    if (own && matching.includes(own) && ![...list.children].some(isOwn)) {
      list.prepend(figureOf(own));
      list.firstChild.classList.add("guest");
    }
    for (const box of list.children) box.ariaCurrent = isOwn(box) || null;
  }

  function show(most) {
    list.querySelector(".guest")?.remove();
    matching.slice(shown, most).forEach(figureOf);
    shown = most;
    $("more").hidden = matching.length <= most;
    $("more").textContent = `Show more of the ${count(matching.length)}`;
    markSelected();
  }

  filtered($("find-range"), $("no-range"), (passes) => {
    [matching, shown] = [all.filter(({ layer }) => passes(data.names[layer])), 0];
    list.replaceChildren();
    show(AT_ONCE);
    return matching.length;
  });
  $("more").addEventListener("click", () => {
    const next = shown;
    show(4 * shown);
    list.children[next].focus();
  });
  onSelect.push(markSelected);
  show(AT_ONCE);
}

if (data.histograms.length) ranges($("histograms"));
