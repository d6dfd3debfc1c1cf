// The address holds what the reader has set, so that a reload or a bookmark shows the same again.

const nameOf = (item) => (item.kind === "finding" ? `finding-${item.number}` : `${item.kind}-${item.key}`);
const firstSettings = settings();
let pendingSave = null;

function settings() {
  return {
    from: view.start,
    to: view.end,
    select: selected ? nameOf(selected) : "",
    search: byId("search").value,
    sort: `${table.isDescending ? "-" : ""}${table.column.title}`,
    rows: table.shown,
    expand: isExpanded,
    findings: byId("more-findings").getAttribute("aria-expanded") === "true",
  };
}

// Browsers allow only a few changes of the address a second, and a wheel makes dozens.
function saveSoon() {
  pendingSave ??= setTimeout(() => {
    pendingSave = null;
    const changed = Object.entries(settings()).filter(([name, value]) => value !== firstSettings[name]);
    const hash = `${new URLSearchParams(changed)}`;
    if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
  }, 350);
}

// The address may have been edited, or be that of an earlier page: what does not fit is ignored.
function restore() {
  const given = { ...firstSettings, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  const column = COLUMNS.find(({ title }) => title === given.sort.replace(/^-/, ""));
  if (column) Object.assign(table, { column, isDescending: given.sort.startsWith("-") });
  table.shown = Math.max(Number(given.rows) || 0, ROWS_AT_A_TIME);
  byId("search").value = given.search;
  drawTable();
  foldFindings(given.findings !== "true");
  expand(given.expand === "true");
  const [start, end] = [Number(given.from), Number(given.to)];
  setView(...(Number.isFinite(end - start) ? [start, end] : [whole.start, whole.end]));
  select([...data.findings, ...itemsInOrder].find((item) => nameOf(item) === given.select) ?? null);
}
