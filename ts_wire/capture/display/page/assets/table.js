// The table of requests, which can be sorted and searched. It shows a page of rows at a time.

const ROWS_AT_A_TIME = 100;
const durationColumn = (title, name) => ({
  title,
  key: (request) => request[name],
  text: (request) => (request[name] ? durationText(request[name]) : ""),
  isNumber: true,
  needsTimes: true,
});
const countColumn = (title, name) => ({
  title,
  key: (request) => request[name],
  text: (request) => numberText(request[name]),
  isNumber: true,
});
const isBeforeFirstToken = (request, { start, end }) =>
  request.isTokenless || (start + end) / 2 < request.start + (request.first_token ?? 0);
const COLUMNS = [
  { title: "Id", key: (request) => request.rid, order: (a, b) => Number(a > b) - Number(a < b) },
  { title: "Engine", key: (request) => engineText(request).replace(/^engine /, "") },
  { title: "Began", key: (request) => request.start, text: (request) => placeText(request.start), isNumber: true },
  durationColumn("Took", "duration"),
  {
    ...durationColumn("First token"),
    key: (request) => (request.isTokenless ? request.duration : request.first_token),
    text: (request) => (request.isTokenless ? `> ${durationText(request.duration)}` : durationText(request.first_token)),
    tone: (request) => request.stalls.some((stall) => isBeforeFirstToken(request, stall)) && "stall",
  },
  durationColumn("Usual gap", "usual_gap"),
  {
    ...durationColumn("Longest gap", "longest_gap"),
    tone: (request) => request.stalls.some((stall) => request.isTokenless || !isBeforeFirstToken(request, stall)) && "stall",
  },
  durationColumn("Paused", "paused"),
  countColumn("Prompt", "prompt_tokens"),
  countColumn("Output", "tokens"),
  { title: "Weights", key: versionsText },
  {
    title: "Ending",
    key: (request) => joined(request.ending, request.is_faulty && "fault"),
    tone: (request) => request.is_faulty && "fault",
  },
].filter((column) => data.is_timed || !column.needsTimes);

const table = {
  column: COLUMNS.find((column) => column.title === (data.is_timed ? "Took" : "Began")),
  isDescending: data.is_timed,
  shown: ROWS_AT_A_TIME,
  rows: new Map(),
};
const collator = new Intl.Collator("en", { numeric: true });

function inOrder(a, b) {
  const [first, second] = [table.column.key(a), table.column.key(b)];
  // What is unknown comes last in either direction.
  if (first == null || second == null) return Number(first == null) - Number(second == null);
  const order = table.column.isNumber ? first - second : (table.column.order ?? collator.compare)(first, second);
  return table.isDescending ? -order : order;
}

function headingCell(column) {
  const onclick = () => {
    table.isDescending = table.column === column ? !table.isDescending : Boolean(column.isNumber);
    table.column = column;
    drawTable();
  };
  return html("th", { scope: "col", class: column.isNumber ? "number" : null }, html("button", { onclick }, column.title));
}

function requestRow(request) {
  const cells = COLUMNS.map((column, position) => {
    const text = (column.text ?? column.key)(request);
    const className = [column.isNumber && "number", column.tone?.(request)].filter(Boolean).join(" ");
    return html("td", { class: className }, position === 0 ? html("button", { class: text.length > 36 ? "long" : null }, text || "(empty)") : text);
  });
  return html("tr", { onclick: (event) => goTo(request, event) }, cells);
}

function drawTable() {
  const { found, reading } = search(byId("search").value);
  found.sort(inOrder);
  table.rows = new Map(found.slice(0, table.shown).map((request) => [request, requestRow(request)]));
  byId("rows").replaceChildren(...table.rows.values());
  byId("more-rows").hidden = found.length <= table.shown;
  const kept = data.requests.length;
  const all = kept < data.request_count ? `the ${numberText(kept)} kept of ${numberText(data.request_count)}` : numberText(kept);
  byId("matches").textContent = reading ? `${numberText(found.length)} of ${all}, with ${reading}` : all;
  byId("none-found").hidden = found.length > 0 || !reading;
  byId("maybe-left-out").hidden = kept === data.request_count;
  COLUMNS.forEach((column, position) => {
    const cell = byId("columns").children[position];
    if (column === table.column) cell.setAttribute("aria-sort", table.isDescending ? "descending" : "ascending");
    else cell.removeAttribute("aria-sort");
  });
  markCurrent();
  saveSoon();
}

// These are of all requests, while the table's rows lean to the slow ones. A few need no summary.
function showPercentiles() {
  const titles = { duration: "Took", first_token: "First token", longest_gap: "Longest gap" };
  for (const [name, title] of Object.entries(data.request_count > 10 ? titles : {})) {
    const figures = Object.entries(data.percentiles[name] ?? {}).map(([share, value]) => `${share} ${durationText(value)}`);
    if (figures.length) byId("percentiles").append(html("li", { class: "faint" }, html("b", {}, `${title}: `), figures.join(", ")));
  }
}

function startTable() {
  showPercentiles();
  byId("columns").append(...COLUMNS.map(headingCell));
  byId("search").addEventListener("input", () => {
    table.shown = ROWS_AT_A_TIME;
    drawTable();
  });
  byId("more-rows").addEventListener("click", () => {
    table.shown += 5 * ROWS_AT_A_TIME;
    drawTable();
  });
}
