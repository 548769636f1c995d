// The tables, and the bar that describes the selected layer.

const ROWS_AT_ONCE = 200;
const passing = (body) => [...body.rows].filter((row) => !row.hidden);

// A long table shows one page of its rows, which keeps sorting and filtering quick. This turns to a row's page.
// That row becomes the table's one stop for Tab.
function turnTo(body, row) {
  const rows = passing(body), at = Math.max(rows.indexOf(row), 0), first = at - (at % ROWS_AT_ONCE);
  const pager = body.closest(".scroll").nextElementSibling, last = Math.min(first + ROWS_AT_ONCE, rows.length);
  rows.forEach((each, i) => each.classList.toggle("elsewhere", i < first || i >= last));
  for (const stop of body.querySelectorAll("[tabindex='0']")) stop.tabIndex = -1;
  if (rows.length) rows[at].tabIndex = 0;
  pager.hidden = rows.length <= ROWS_AT_ONCE;
  pager.dataset.first = first;
  pager.querySelector("span").textContent = `Rows ${count(first + 1)} to ${count(last)} of ${count(rows.length)}`;
}

function turnToTop(body, row) {
  turnTo(body, row);
  body.closest(".scroll").scrollTop = 0;
}

function addPager(body) {
  const pager = $("pager").content.firstElementChild.cloneNode(true);
  body.closest(".scroll").after(pager);
  pager.querySelectorAll("button").forEach((button, forwards) => button.addEventListener("click", () => {
    const row = passing(body)[Number(pager.dataset.first) + (forwards ? ROWS_AT_ONCE : -ROWS_AT_ONCE)];
    if (row) turnToTop(body, row);
  }));
  turnTo(body);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], descending = heading.ariaSort !== "descending";
  const sign = descending ? -1 : 1, words = heading.matches(".text, .word"), order = new Intl.Collator("en", { numeric: true });
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex], text = cell.dataset.value ?? cell.textContent;
    return [words ? text : parseFloat(text.replaceAll(",", "").replace("inf", "Infinity")), row];
  });
  const byFigure = (a, b) => Number.isNaN(a) - Number.isNaN(b) || sign * ((a > b) - (a < b)); // blanks go last
  keyed.sort(([a], [b]) => (words ? sign * order.compare(a, b) : byFigure(a, b)));
  for (const other of heading.parentElement.children) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
  turnToTop(body);
}

function choose(row) {
  if (row.dataset.layer) return select(Number(row.dataset.layer));
  zoom(...(data.groups[row.dataset.group] ?? [0, data.cycles]));
  $("timeline").focus();
}

function operable(table) {
  const body = table.tBodies[0], isPress = ({ key }) => key === "Enter" || key === " ";
  for (const heading of table.tHead.rows[0].cells) {
    heading.tabIndex = 0;
    heading.addEventListener("click", () => sortBy(heading));
    heading.addEventListener("keydown", (event) => isPress(event) && (event.preventDefault(), sortBy(heading)));
  }
  addPager(body);
  body.addEventListener("click", ({ target }) => {
    const row = target.closest("tr");
    turnTo(body, row);
    row.focus();
    choose(row);
  });
  body.addEventListener("keydown", (event) => {
    const rows = passing(body), at = rows.indexOf(event.target);
    const next = { ArrowUp: at - 1, ArrowDown: at + 1 }[event.key] ?? stepTo(event.key, at, rows.length);
    if (next === undefined && !isPress(event)) return;
    event.preventDefault();
    const row = rows[clamp(next ?? at, 0, rows.length - 1)];
    turnTo(body, row);
    row.focus();
    if (row.dataset.layer || isPress(event)) choose(row);
  });
}

function markRows() {
  for (const row of document.querySelectorAll("tr[aria-current]")) row.ariaCurrent = null;
  for (const row of document.querySelectorAll(`tr[data-layer="${selected}"], tr[data-layers~="${selected}"]`)) {
    const frame = row.closest(".scroll");
    row.ariaCurrent = true;
    if (row.hidden || frame.contains(document.activeElement)) continue;
    turnTo(row.parentElement, row);
    if (row.offsetTop < frame.scrollTop + 44 || row.offsetTop > frame.scrollTop + frame.clientHeight - 60) frame.scrollTop = row.offsetTop - frame.clientHeight / 2;
  }
}

function describeSelected() {
  const row = document.querySelector(`#layers tr[data-layer="${selected}"]`), headings = document.querySelectorAll("#layers th");
  const cells = [...(row?.cells ?? [])].slice(1).filter((cell) => cell.textContent.trim());
  $("chosen").hidden = selected === null;
  $("chosen").querySelector("strong").textContent = data.names[selected] ?? "";
  $("chosen").querySelector("span").textContent = cells.map((cell) => `${headings[cell.cellIndex].textContent}: ${cell.textContent}`).join(" · ");
}

document.querySelectorAll("table").forEach(operable);
for (const link of document.querySelectorAll("button[data-layer]")) link.addEventListener("click", () => choose(link));
$("chosen").querySelector("button").addEventListener("click", () => select(null));
filtered($("find-layer"), $("no-layer"), (passes) => {
  const body = document.querySelector("#layers tbody"), rows = [...body.rows];
  for (const row of rows) row.hidden = !passes(data.names[row.dataset.layer]);
  turnToTop(body);
  return passing(body).length;
});
onSelect.push(markRows, describeSelected);
