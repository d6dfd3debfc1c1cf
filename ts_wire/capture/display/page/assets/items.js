// The four kinds of thing that can be selected, and what the page says of each.
// Every item gets a `kind`, a `tone` (its colour), a one-line `label`, and `facts()`.

const hasFrontends = data.lanes.some(([frontend]) => frontend !== data.lanes[0][0]);

function engineText({ frontend, engine }) {
  const name = engine == null ? "" : `engine ${engine}`;
  return hasFrontends ? `frontend ${frontend} ${name}`.trim() : name;
}

// Ids that would look alike when shortened also show the part in which they differ.
function shortIds() {
  const alike = new Map();
  for (const { rid } of data.requests) alike.set(shortened(rid), (alike.get(shortened(rid)) ?? new Set()).add(rid));
  const result = new Map();
  for (const [short, [...rids]] of alike) {
    const isShared = (position) => rids.every((rid) => rid.at(position) === rids[0].at(position));
    if (rids.length === 1) {
      result.set(rids[0], short);
      continue;
    }
    let [head, tail] = [0, 0];
    while (isShared(head)) head++;
    while (isShared(-tail - 1)) tail++;
    for (const rid of rids) {
      const middle = rid.slice(Math.max(head - 3, 10), rid.length - Math.max(tail - 3, 6));
      const text = `${rid.slice(0, 10)}…${middle}…${rid.slice(-6)}`;
      // Ids of one length differ in their middles. Others may differ in nothing but their length.
      result.set(rid, rid.length === rids[0].length && text.length < rid.length ? text : rid);
    }
  }
  return result;
}

const stallText = (stall) => `stalled ${lengthText(stall)}${stall.cause ? `: ${stall.cause}` : ""}`;
const versionsText = (request) => request.weight_versions.map((each) => each ?? "initial").join(" → ");
const startFact = (item) => [
  "Began",
  joined(placeText(item.start), data.began != null && clockText(item.start)),
];

const idLabels = shortIds();
for (const request of data.requests) {
  request.shortId = idLabels.get(request.rid);
  // Without a token, its whole time is the least that the first would have taken.
  request.isTokenless = request.is_whole && request.tokens === 0 && request.duration > 0;
  request.kind = "request";
  request.tone = request.is_faulty ? "fault" : "request";
  request.label = joined(request.shortId, counted(request.tokens, "token"), request.ending);
  request.facts = () => [
    ["Id", request.rid],
    ["Engine", engineText(request)],
    request.is_whole ? startFact(request) : ["Began", "before the capture"],
    ["Took", durationText(request.duration)],
    ...request.stalls.map((stall) => [`At ${placeText(stall.start)}`, stallText(stall)]),
    ["Paused", request.paused ? durationText(request.paused) : ""],
    ["First token", request.isTokenless ? `none in ${durationText(request.duration)}` : durationText(request.first_token)],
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
  const wait = call.is_wait_known && (call.reply_index != null || call.end > call.start) ? lengthText(call) : "unknown";
  call.kind = "call";
  call.tone = isFine ? "call" : "fault";
  call.label = `#${call.index} ${shortName}${isFine ? "" : ` ${call.outcome}`}`;
  call.facts = () => [
    ["Call", call.name],
    ["Engine", engineText(call)],
    startFact(call),
    [call.outcome === "unanswered" ? "Waited" : "Took", data.is_timed && wait],
    ["Outcome", call.outcome],
    ["Cause", call.cause],
    ["The engine said", call.message],
  ];
}

for (const band of data.states) {
  const name = band.detail ? `${band.state} (${band.detail})` : band.state;
  const isOpen = band.last_index == null;
  const lastTag = data.messages[band.last_index]?.tag;
  const until = isOpen ? "until the capture ended" : `until #${band.last_index} ${lastTag ?? ""}`.trim();
  band.kind = "state";
  band.name = name;
  band.tone = band.state;
  // A connection may close after the last message.
  band.label = joined(band.index > data.message_count ? name : `${name} since #${band.index}`, lengthText(band), isOpen && "never ended");
  band.facts = () => [
    ["State", name],
    ["Engine", engineText(band) || "all"],
    startFact(band),
    ["Lasted", joined(lengthText(band), until)],
  ];
}

// Faults come first, then stalls, then other remarks, and last those with no place on the timeline.
// Among those alike, the longest wait comes first.
const urgency = ({ is_fault, rule, index }) => (is_fault ? 3 : index == null ? 0 : rule === "stall" ? 2 : 1);
data.findings.sort((a, b) => urgency(b) - urgency(a) || b.seconds - a.seconds);
const recordsByKey = new Map([...data.requests, ...data.calls, ...data.states].map((item) => [item.key, item]));
data.findings.forEach((finding, position) => {
  finding.kind = "finding";
  finding.number = position + 1;
  finding.tone = finding.is_fault ? "fault" : finding.rule === "stall" ? "stall" : "remark";
  finding.label = finding.index == null ? finding.text : `#${finding.index} ${finding.text}`;
  finding.named = finding.named.map((key) => recordsByKey.get(key)).filter(Boolean);
  // Of all that it names, this is what it is about.
  const isItsCall = (item) => item.kind === "call" && [item.index, item.reply_index].includes(finding.index);
  finding.subject =
    finding.named.find((item) => isItsCall(item) && item.outcome !== "ok") ??
    finding.named.find((item) => item.kind === "request") ??
    finding.named.find(isItsCall) ??
    finding.named.findLast((item) => item.kind === "state");
  if (finding.subject?.kind === "request") finding.engine ??= finding.subject.engine;
  finding.facts = () => [];
});

// A dot of the latency plot may stand for a request that the page had no room for.
function leftOutRequest(key, label, place) {
  const rid = data.left_out_ids[key];
  const facts = [
    ["Id", rid],
    [`At ${placeText(place)}`, label],
    ["Left out", "to keep this page small. ts-wire inspect --rid ID shows its messages."],
  ];
  return { kind: "request", key, tone: "request", label: joined(rid, label), messages: [], facts: () => facts };
}

// What the reader has selected, and the stretch of the timeline that is in view.
let selected = null;
const margin = (data.end - data.start) * 0.01 || 0.5;
const whole = { start: data.start - margin, end: data.end + margin };
const view = { ...whole };
