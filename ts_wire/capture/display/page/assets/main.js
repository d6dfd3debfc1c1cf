// The heading, the findings and the legend; then the rest of the page starts.

const FINDINGS_AT_FIRST = 6;
const STATES = ["draining", "paused", "asleep", "loading", "stalled", "gone"];

// It is green only if the engines were seen to be well: to have found no fault does not show that.
function showHeading() {
  const { state, text, is_well } = data.ending;
  const faults = data.findings.filter((each) => each.is_fault).reduce((sum, each) => sum + each.count, 0);
  const ends = state === "unknown" ? "End unknown" : `Ends ${state}`;
  const verdict = faults ? counted(faults, "fault") : is_well ? "No faults found" : null;
  const tone = is_well ? (faults ? "remark" : "fine") : faults && ["stalled", "gone"].includes(state) ? "fault" : "stall";
  const engines = lanes.filter((lane) => lane.engine != null).length;
  const frontends = new Set(lanes.map((lane) => lane.frontend)).size;
  document.title = `${data.title}: ${[verdict, ends].filter(Boolean).join(", ").toLowerCase()}`;
  byId("title").textContent = data.title;
  if (verdict) byId("verdict").append(html("b", { class: faults ? "fault" : "fine" }, verdict), " ");
  byId("verdict").append(html("b", { class: tone }, ends));
  byId("ending").textContent = `At the end, ${text}.`;
  byId("ending").className = is_well ? "faint" : "";
  byId("overview").textContent = joined(
    data.dialect,
    // Frontends may share their engines, and the lanes would then count each several times.
    frontends > 1 ? counted(frontends, "frontend") : engines > 0 && counted(engines, "engine"),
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

// A long list starts folded, so that the timeline stays on the first screen. It then has the first
// finding of each rule, so that a flood of one kind hides no other, and further faults as they fit.
function foldFindings(isFolded) {
  const { findings } = data;
  const firstOfEachRule = findings.filter((each) => findings.find(({ rule }) => rule === each.rule) === each);
  const faults = findings.filter((each) => each.is_fault);
  const candidates = new Set([...firstOfEachRule.filter((each) => urgency(each) > 0), ...faults, ...firstOfEachRule, ...findings]);
  const first = [...candidates].slice(0, FINDINGS_AT_FIRST);
  for (const finding of findings) {
    findingButtons.get(finding).parentNode.hidden = finding.isFolded = isFolded && !first.includes(finding);
  }
  const more = byId("more-findings");
  more.textContent = isFolded ? `Show ${counted(findings.length - first.length, "more finding")}` : "Show fewer";
  more.setAttribute("aria-expanded", !isFolded);
  more.hidden = first.length === findings.length;
}

function showFindings() {
  byId("findings").append(...data.findings.map(findingRow));
  byId("more-findings").addEventListener("click", ({ target }) => {
    foldFindings(target.getAttribute("aria-expanded") === "true");
    draw();
  });
}

function showLegend() {
  const { requests, calls, states } = data;
  const entries = [
    requests.length > 0 && ["waiting", "waiting for a token"],
    requests.length > 0 && ["request", "generating"],
    requests.some((request) => request.stalls.length > 0) && ["stall", "request stalled"],
    calls.length > 0 && ["call", "call"],
    ...STATES.map((state) => states.some((band) => band.state === state) && [state, state === "stalled" ? "engine stalled" : state]),
    data.findings.some((finding) => finding.is_fault) && ["fault", "fault"],
  ];
  byId("legend").append(...entries.filter(Boolean).map(([tone, name]) => html("li", { class: tone }, name)));
  byId("omissions").textContent = data.omissions.join(" ");
  byId("omissions").hidden = data.omissions.length === 0;
}

showHeading();
showFindings();
showLegend();
startTable();
startNavigation();
restore();
