// The timeline: an axis with the findings' numbers, then a lane for each engine.
//
// A lane has rows for its states, its calls and its requests. The requests that matter most get
// tall rows with labels. The rest share a strip, whose rows get thinner as more run at once.

const ROW = 21;
const BAR = 17;
const THIN_ROW = 6;
// The reader has asked for a row of full height for every request.
let isExpanded = false;

function makeLanes() {
  const made = new Map();
  const laneOf = (frontend, engine) => {
    const key = `${frontend} ${engine}`;
    if (!made.has(key)) made.set(key, { frontend, engine, states: [], calls: [], requests: [] });
    return made.get(key);
  };
  for (const [frontend, engine] of data.lanes) laneOf(frontend, engine);
  const engineLanes = [...made.values()];
  for (const group of ["states", "calls", "requests"]) {
    for (const item of data[group]) {
      // A state or call that names no engine is for them all. A request or an outage is an unknown one's.
      const all = item.engine == null ? engineLanes.filter((lane) => lane.frontend === item.frontend) : [];
      const isForAll = group === "requests" || ["stalled", "gone"].includes(item.state) ? all.length === 1 : all.length > 0;
      for (const lane of isForAll ? all : [laneOf(item.frontend, item.engine)]) lane[group].push(item);
    }
  }
  const last = Number.MAX_SAFE_INTEGER;
  return [...made.values()]
    .filter((lane) => lane.states.length + lane.calls.length + lane.requests.length || lane.engine != null)
    .sort((a, b) => a.frontend - b.frontend || (a.engine ?? last) - (b.engine ?? last));
}

const spanOf = (item) => item.end - item.start;
const gravity = (item) => (item.tone === "fault" ? 2 : item.stalls?.length || item.changesState ? 1 : 0);
const byImportance = (a, b) => gravity(b) - gravity(a) || spanOf(b) - spanOf(a);

// Put the item in the first of at most `most` rows that has room for it. Return that row or -1.
function seatIn(rows, most, item) {
  const hasRoom = (row) => row.every((other) => other.end < item.start || other.start > item.end);
  let position = rows.findIndex(hasRoom);
  if (position < 0 && rows.length < most) position = rows.push([]) - 1;
  rows[position]?.push(item);
  return position;
}

function arrange(lane, room) {
  lane.stateRows = [];
  for (const band of lane.states.sort((a, b) => a.start - b.start)) {
    let row = lane.stateRows.find((each) => each.at(-1).end <= band.start);
    if (!row) lane.stateRows.push((row = []));
    row.push(band);
  }
  lane.calls.sort(byImportance);
  lane.callRows = Math.min(lane.calls.length, room.callRows);
  lane.tallRows = [];
  const others = lane.requests
    .sort(byImportance)
    .filter((request, rank) => rank >= 200 || seatIn(lane.tallRows, room.tallRows, request) < 0);
  lane.thinRows = [];
  for (const request of others.sort((a, b) => a.start - b.start)) {
    let row = lane.thinRows.find((each) => each.at(-1).end < request.start);
    if (!row) lane.thinRows.push((row = []));
    row.push(request);
  }
  lane.thinRow = Math.min(THIN_ROW, room.strip / lane.thinRows.length);
}

const lanes = makeLanes();
const roomOfALane =
  lanes.length <= 2
    ? { callRows: lanes.length === 1 ? 4 : 3, tallRows: 5, strip: 60 }
    : lanes.length <= 8
      ? { callRows: 2, tallRows: 2, strip: 24 }
      : { callRows: 1, tallRows: 1, strip: 12 };
for (const lane of lanes) arrange(lane, roomOfALane);

function drawState(sheet, band, top) {
  const [left, right] = extent(band.start, band.end, 3);
  sheet.box(3, `solid ${band.tone}`, left, right, top, BAR);
  const text = firstThatFits([band.label, band.name, band.state], right - left - 2);
  const indent = Math.min(6, (right - left - textWidth(text)) / 2);
  sheet.text(`on-solid strong ${band.tone}`, left + indent, top + BAR / 2, text);
  sheet.target(band, left, right, top, BAR);
}

// Most calls are too short to hold their names, so a name stands beside its call where it fits.
function drawCalls(sheet, lane, top) {
  const [calls, rows] = [lane.calls.filter(isInView), []];
  // In a crowd, names would hide each other's calls, so only the calls that failed keep theirs.
  const isCrowded = calls.length > 12 * lane.callRows;
  calls.forEach((call, rank) => {
    const [left, right] = extent(call.start, call.end, 4);
    const [isFailed, isLong] = [call.tone === "fault", right - left > 20];
    const wantsName = (isFailed || !isCrowded || right - left > 120) && rank < 40;
    const label = isFailed || isLong ? joined(call.label, isLong && lengthText(call)) : call.label;
    const width = wantsName ? textWidth(label) + 10 : 0;
    let [start, end, textClass] = [left, right, "on-solid"];
    if (width > right - left) {
      textClass = `toned ${call.tone}`;
      if (right + width <= scale.right) end += width;
      else start -= width;
    }
    let row = wantsName && start >= GUTTER ? seatIn(rows, lane.callRows, { start, end }) : -1;
    let [y, height] = [top + row * ROW, BAR];
    if (row >= 0) {
      let x = end > right ? right + 4 : left + 5;
      if (start < left) [x, textClass] = [left - 4, `${textClass} end`];
      sheet.text(`${textClass}${isFailed ? " strong" : ""}`, x, y + BAR / 2, label);
    } else {
      // Without its name, a call is a low mark under the last row's names.
      [start, end, y, height] = [left, right, top + lane.callRows * ROW - 3, 5];
    }
    sheet.box(isFailed ? 5 : 3, `solid ${call.tone}`, left, right, y, height);
    sheet.target(call, start, end, y, height);
  });
}

function drawRequest(sheet, request, top, height) {
  const [left, right] = extent(request.start, request.end);
  const isTall = height === BAR;
  const waited = request.tokens ? request.start + (request.first_token ?? 0) : request.end;
  let textLeft = clamp(scale.x(waited), left, right);
  let textRight = right;
  if (request.is_faulty) textLeft = left;
  else if (textLeft > left) sheet.box(3, "solid waiting", left, textLeft, top, height);
  if (textLeft < right) sheet.box(request.is_faulty ? 4 : 3, `solid ${request.tone}`, textLeft, right, top, height);
  for (const stall of request.stalls.filter(isInView)) {
    const [from, to] = extent(stall.start, stall.end);
    sheet.box(5, isTall ? "solid stall" : "toned stall", from, to, top, height);
    if (isTall) {
      const texts = [`${request.shortId} ${stallText(stall)}`, stallText(stall)];
      const text = firstThatFits([...texts, stallText({ ...stall, cause: null }), lengthText(stall)], to - from - 10);
      sheet.text("strong", from + 6, top + BAR / 2, text);
    }
    textRight = Math.min(textRight, from);
  }
  if (isTall) {
    // The label stands on the longer of the wait and the generation.
    const waitRight = Math.min(textLeft, textRight);
    const isOnWait = waitRight - left > textRight - textLeft;
    const [from, to] = isOnWait ? [left, waitRight] : [textLeft, textRight];
    const text = firstThatFits([request.label, request.shortId], to - from - 10);
    sheet.text(isOnWait ? "" : "on-solid", from + 6, top + BAR / 2, text);
  }
  sheet.target(request, left, right, top, height);
}

// Draw a lane whose top is at `top`, and return its bottom.
function drawLane(sheet, lane, top) {
  const hasRoom = lanes.length <= 8;
  let y = top + (hasRoom ? ROW + 2 : 4);
  const caption = (text) => hasRoom && sheet.text("faint end", GUTTER - 8, y + BAR / 2, text);
  sheet.divider(top);
  const name = lane.engine == null ? joined(engineText(lane), lanes.length > 1 ? "engine unknown" : "engine") : engineText(lane);
  sheet.text("strong", 10, top + 13, name);
  if (lane.stateRows.length) caption("state");
  for (const row of lane.stateRows) {
    for (const band of row.filter(isInView)) drawState(sheet, band, y);
    y += ROW;
  }
  if (lane.callRows) {
    caption("calls");
    drawCalls(sheet, lane, y);
    y += lane.callRows * ROW + 5;
  }
  if (lane.tallRows.length) caption("requests");
  for (const row of lane.tallRows) {
    for (const request of row.filter(isInView)) drawRequest(sheet, request, y, BAR);
    y += ROW;
  }
  for (const row of lane.thinRows) {
    const height = isExpanded ? BAR : Math.max(lane.thinRow - 1, 1);
    for (const request of row.filter(isInView)) drawRequest(sheet, request, y, height);
    y += isExpanded ? ROW : lane.thinRow;
  }
  const bottom = Math.ceil(Math.max(y + 4, top + ROW + 5));
  tint(sheet, lane.states, top, bottom - top);
  for (const finding of placedFindings()) {
    if (finding.is_fault && [null, lane.engine].includes(finding.engine) && [null, lane.frontend].includes(finding.frontend)) {
      const x = scale.x(finding.start);
      sheet.path(2, "pointer fault", `M${x} ${top}V${bottom}`);
      sheet.path(6, "solid fault", `M${x - 5} ${top + 1}h10l-5 7z`);
      sheet.targets.push({ item: finding, left: x - 5, right: x + 5, top, bottom: top + 8 });
    }
  }
  return bottom;
}

function tint(sheet, states, top, height) {
  for (const band of states.filter(isInView)) {
    sheet.box(1, `tint ${band.tone}`, ...extent(band.start, band.end, 1), top, height);
  }
}

function placedFindings() {
  const isPlaced = ({ start }) => start != null && isInView({ start, end: start });
  return data.findings.filter(isPlaced);
}

function drawLanes() {
  const sheet = new Sheet("lanes");
  const height = lanes.reduce((top, lane) => drawLane(sheet, lane, top), 0);
  sheet.grid(height);
  return sheet.show(height);
}

function drawAxis() {
  const sheet = new Sheet("axis");
  const height = data.findings.some((finding) => finding.start != null) ? 48 : 24;
  for (const { x, text } of ticks()) {
    if (x + textWidth(text) / 2 < scale.right + RIGHT_MARGIN) sheet.text("faint middle", x, 12, text);
  }
  if (!data.is_timed) sheet.text("faint", 10, 12, "message");
  if (height > 24) sheet.text("faint end", GUTTER - 12, 33, "findings");
  // A number that would cover another steps aside, and a line leads to its place. A remark that the
  // list has folded away gets only the line.
  const taken = [];
  for (const finding of placedFindings().sort((a, b) => (b === selected) - (a === selected))) {
    const place = scale.x(finding.start);
    const isFree = (x) => x >= GUTTER && x <= scale.right && taken.every((other) => Math.abs(other - x) >= 21);
    const shifts = finding.isFolded && !finding.is_fault ? [] : [0, 22, -22, 44, -44];
    const x = shifts.map((shift) => place + shift).find(isFree);
    sheet.path(2, `lead ${finding.tone}`, `M${x ?? place} 41L${place} ${height}`);
    if (x == null) continue;
    taken.push(x);
    sheet.dot(3, `toned ${finding.tone}`, x, 33, 10);
    sheet.text("on-solid strong middle", x, 33, `${finding.number}`);
    sheet.target(finding, x - 10, x + 10, 23, 20);
  }
  return sheet.show(height);
}
