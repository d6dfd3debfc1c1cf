// The heading, the findings and the legend; then the rest of the page starts.

const FINDINGS_AT_FIRST = 6;
const STATES = ["draining", "paused", "asleep", "loading"];

function showHeading() {
  // One finding may stand for all the further ones of its rule.
  const countOf = ({ text }) => Number(text.match(/^and ([\d,]+) more of/)?.[1].replaceAll(",", "") ?? 1);
  const faults = data.findings.filter((each) => each.is_fault).reduce((sum, each) => sum + countOf(each), 0);
  const verdict = faults ? counted(faults, "fault") : "No faults found";
  const engines = lanes.filter((lane) => lane.engine != null).length;
  document.title = `${data.title}: ${verdict.toLowerCase()}`;
  byId("title").textContent = data.title;
  byId("verdict").textContent = verdict;
  byId("verdict").className = faults ? "fault" : "fine";
  byId("overview").textContent = joined(
    data.dialect,
    engines > 0 && counted(engines, "engine"),
    counted(data.request_count, "request"),
    counted(data.message_count, "message"),
    lengthText(data),
    data.began != null && `from ${clockText(0)}`,
  );
}

function findingRow(finding) {
  const button = html(
    "button",
    { class: finding.tone, onclick: (event) => goTo(finding, event) },
    html("span", { class: "badge" }, `${finding.number}`),
    html("span", { class: "severity" }, finding.is_fault ? "fault" : "remark"),
    html("span", { class: "when faint" }, data.is_timed ? placeText(finding.start) : ""),
    html("span", {}, finding.label),
    html("span", { class: "rule faint" }, finding.rule),
  );
  findingButtons.set(finding, button);
  return html("li", {}, button);
}

// A long list starts folded, so that the timeline stays on the first screen. The first finding of
// each rule comes before any second one, so that a flood of one kind hides no other.
function showFindings() {
  const rows = data.findings.map(findingRow);
  const isFirstOfItsRule = (finding) => data.findings.find(({ rule }) => rule === finding.rule) === finding;
  const first = [...new Set([...data.findings.filter(isFirstOfItsRule), ...data.findings])].slice(0, FINDINGS_AT_FIRST);
  const more = byId("more-findings");
  const fold = (isFolded) => {
    rows.forEach((row, position) => (row.hidden = isFolded && !first.includes(data.findings[position])));
    more.textContent = isFolded ? `Show all ${counted(rows.length, "finding")}` : "Show fewer";
    more.setAttribute("aria-expanded", !isFolded);
  };
  more.hidden = rows.length <= FINDINGS_AT_FIRST;
  more.addEventListener("click", () => fold(more.getAttribute("aria-expanded") === "true"));
  byId("findings").append(...rows);
  fold(true);
}

function showLegend() {
  const { requests, calls, states } = data;
  const entries = [
    requests.length > 0 && ["waiting", "waiting for a token"],
    requests.length > 0 && ["request", "generating"],
    requests.some((request) => request.stalls.length > 0) && ["stall", "stalled"],
    calls.length > 0 && ["call", "call"],
    ...STATES.map((state) => states.some((band) => band.state === state) && [state, state]),
    data.findings.some((finding) => finding.is_fault) && ["fault", "fault"],
  ];
  byId("legend").append(...entries.filter(Boolean).map(([tone, name]) => html("li", { class: tone }, name)));
  byId("omissions").append(...data.omissions.map((text) => html("li", {}, text)));
}

showHeading();
showFindings();
showLegend();
startTable();
startNavigation();
