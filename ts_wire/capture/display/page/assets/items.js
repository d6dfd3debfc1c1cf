// The four kinds of thing that can be selected, and what the page says of each.
// Every item gets a `kind`, a `tone` (its colour), a one-line `label`, and `facts()`.

const hasFrontends = data.lanes.some(([frontend]) => frontend !== data.lanes[0][0]);

function engineText({ frontend, engine }) {
  const name = engine == null ? "" : `engine ${engine}`;
  return hasFrontends ? `frontend ${frontend} ${name}`.trim() : name;
}

const stallText = (stall) => `stalled ${lengthText(stall)}${stall.cause ? `: ${stall.cause}` : ""}`;
const versionsText = (request) => request.weight_versions.map((each) => each ?? "initial").join(" → ");
const startFact = (item) => [
  "Began",
  joined(placeText(item.start), data.began != null && clockText(item.start)),
];

for (const request of data.requests) {
  request.kind = "request";
  request.tone = request.is_faulty ? "fault" : "request";
  request.label = joined(shortId(request.rid), counted(request.tokens, "token"), request.ending);
  request.facts = () => [
    ["Id", request.rid],
    ["Engine", engineText(request)],
    request.is_whole ? startFact(request) : ["Began", "before the capture"],
    ["Took", durationText(request.duration)],
    ...request.stalls.map((stall) => [`At ${placeText(stall.start)}`, stallText(stall)]),
    ["Paused", request.paused ? durationText(request.paused) : ""],
    ["First token", durationText(request.first_token)],
    ["Usual gap", durationText(request.usual_gap)],
    ["Longest gap", durationText(request.longest_gap)],
    ["Prompt tokens", numberText(request.prompt_tokens)],
    ["Output tokens", numberText(request.tokens)],
    ["Weights", versionsText(request)],
    ["Ending", request.ending],
    ["Prompt", request.prompt],
    ["Output", request.output],
  ];
}

const turningPoints = new Set(data.states.flatMap((band) => [band.index, band.last_index]));
for (const call of data.calls) {
  call.changesState = turningPoints.has(call.index) || turningPoints.has(call.reply_index);
  const isFine = call.outcome === "ok";
  const shortName = call.name.replace(/^(Control|Utility)Call /, "").replace(/Req(Input)?$/, "");
  call.kind = "call";
  call.tone = isFine ? "call" : "fault";
  call.label = `#${call.index} ${shortName}${isFine ? "" : ` ${call.outcome}`}`;
  call.facts = () => [
    ["Call", call.name],
    ["Engine", engineText(call)],
    startFact(call),
    [call.outcome === "unanswered" ? "Waited" : "Took", lengthText(call)],
    ["Outcome", call.outcome],
    ["Cause", call.cause],
    ["The engine said", call.message],
  ];
}

for (const band of data.states) {
  const name = band.detail ? `${band.state} (${band.detail})` : band.state;
  const isOpen = band.last_index == null;
  band.kind = "state";
  band.name = name;
  band.tone = band.state;
  band.label = joined(`${name} since #${band.index}`, lengthText(band), isOpen && "never ended");
  band.facts = () => [
    ["State", name],
    ["Engine", engineText(band) || "all"],
    startFact(band),
    ["Lasted", joined(lengthText(band), isOpen && "until the capture ended")],
  ];
}

// Faults come first, then stalls, then other remarks, and last those with no place on the timeline.
const urgency = ({ is_fault, rule, index }) => (is_fault ? 3 : index == null ? 0 : rule === "stall" ? 2 : 1);
data.findings.sort((a, b) => urgency(b) - urgency(a));
data.findings.forEach((finding, position) => {
  const isIts = (item) => item.index === finding.index || item.reply_index === finding.index;
  const calls = data.calls.filter((call) => finding.index != null && isIts(call));
  const requests = data.requests.filter((request) => request.rid === finding.rid);
  const holdsIt = ({ index, last_index }) => index <= finding.index && finding.index <= last_index;
  finding.kind = "finding";
  finding.number = position + 1;
  finding.tone = finding.is_fault ? "fault" : finding.rule === "stall" ? "stall" : "remark";
  finding.label = finding.index == null ? finding.text : `#${finding.index} ${finding.text}`;
  // The request or call that the finding is about, if the page has it.
  finding.subject =
    calls.find((call) => call.outcome !== "ok") ?? requests.find(holdsIt) ?? calls[0] ?? requests[0];
  finding.facts = () => [];
});

// What the reader has selected, and the stretch of the timeline that is in view.
let selected = null;
const margin = (data.end - data.start) * 0.01 || 0.5;
const whole = { start: data.start - margin, end: data.end + margin };
const view = { ...whole };
