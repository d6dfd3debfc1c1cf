// Moving the view and the selection, with the pointer or the keyboard.

const chart = byId("chart");
const findingButtons = new Map();
let sheets = [];
// The control that opened the details, and its height in the window then. Closing them goes back there.
let opener = null;

function draw() {
  scale.right = Math.max(byId("axis").clientWidth - RIGHT_MARGIN, GUTTER + 50);
  sheets = [drawAxis(), drawLanes(), ...drawPlots()];
  const isWhole = view.start <= whole.start && view.end >= whole.end;
  const [start, end] = [Math.max(view.start, data.start), Math.min(view.end, data.end)];
  byId("range").textContent = isWhole ? "" : `${placeText(start)} to ${placeText(end)}`;
  saveSoon();
}

function setView(start, end) {
  const narrowest = Math.max(data.is_timed ? 1e-4 : 4, spanOf(whole) * 1e-10);
  const span = Math.min(Math.max(end - start, narrowest), spanOf(whole));
  view.start = clamp((start + end - span) / 2, whole.start, whole.end - span);
  view.end = view.start + span;
  if (span === spanOf(whole)) Object.assign(view, whole);
}

function show(start, end) {
  setView(start, end);
  draw();
}

function zoom(factor, centre) {
  const isOnSelection = selected?.start != null && selected.start > view.start && selected.start < view.end;
  centre ??= isOnSelection ? selected.start : (view.start + view.end) / 2;
  show(centre - (centre - view.start) * factor, centre + (view.end - centre) * factor);
}

const pan = (fraction) => show(view.start + spanOf(view) * fraction, view.end + spanOf(view) * fraction);
const showAll = () => show(whole.start, whole.end);

function markCurrent() {
  for (const node of document.querySelectorAll("[aria-current]")) node.removeAttribute("aria-current");
  for (const node of [findingButtons.get(selected), table.rows.get(selected?.subject ?? selected)]) {
    node?.setAttribute("aria-current", "true");
  }
}

function select(item) {
  selected = item;
  showDetails(item);
  markCurrent();
  byId("announcer").textContent = item?.label ?? "";
  draw();
}

function closeDetails() {
  const hadFocus = byId("details").contains(document.activeElement);
  select(null);
  // The table may have been sorted or searched since, which makes its rows anew.
  const control = opener && (findingButtons.get(opener.item) ?? table.rows.get(opener.item)?.querySelector("button"));
  if (control) scrollBy(0, control.getBoundingClientRect().top - opener.top);
  if (control || hadFocus) (control ?? chart).focus({ preventScroll: true });
  opener = null;
}

// Select an item, and bring it into view with what caused it and some of its surroundings.
function goTo(item, event) {
  const control = event.currentTarget.querySelector("button") ?? event.currentTarget;
  if (!byId("details").contains(control)) opener = { item, top: control.getBoundingClientRect().top };
  select(item);
  const times = data.is_timed ? item.messages.map((key) => data.messages[key]?.elapsed) : item.messages.map((key) => parseInt(key));
  const causes = data.states.filter((band) => item.messages.includes(`${band.index}`));
  const spans = [item, item.subject ?? {}, ...causes].flatMap(({ start, end }) => [start, end]);
  const places = [...spans, ...times].filter((place) => place != null);
  if (places.length) {
    const [start, end] = [Math.min(...places), Math.max(...places)];
    const around = Math.max((end - start) * 0.15, data.is_timed ? 0.02 : 3);
    show(start - around, end + around);
    scrollToSelection();
  }
  // A click that came from the keyboard has no count of presses.
  if (event.detail === 0) enterDetails();
}

function scrollToSelection() {
  const target = sheets[1].targets.findLast(({ item }) => item === (selected.subject ?? selected));
  const y = byId("lanes").getBoundingClientRect().top + (target?.top ?? 0);
  if (y < 60 || y > innerHeight - 80) scrollBy(0, y - innerHeight / 3);
}

function enterDetails() {
  if (selected) byId("details").focus({ preventScroll: true });
}

const itemsInOrder = [...data.states, ...data.calls, ...data.requests].sort(
  (a, b) => a.start - b.start || a.index - b.index,
);

function step(direction) {
  const position = itemsInOrder.indexOf(selected?.subject ?? selected);
  const first = direction > 0 ? itemsInOrder.find(isInView) : itemsInOrder.findLast(isInView);
  const item = position < 0 ? first : itemsInOrder[position + direction];
  if (!item) return;
  opener = null;
  select(item);
  if (!isInView(item)) show(item.start - spanOf(view) / 2, item.start + spanOf(view) / 2);
  scrollToSelection();
}

const KEYS = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: showAll,
  ArrowLeft: () => pan(-0.2),
  ArrowRight: () => pan(0.2),
  n: () => step(1),
  p: () => step(-1),
  "/": () => byId("search").focus(),
  Escape: closeDetails,
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (event.key !== "Escape") return;
    // Chromium would empty the field instead.
    event.preventDefault();
    return event.target.blur();
  }
  const isOnNoControl = event.target === chart || event.target === document.body;
  const action = event.key === "Enter" && isOnNoControl ? enterDetails : KEYS[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

const xOf = (event) => event.clientX - byId("axis").getBoundingClientRect().left;
const sheetAt = (event) => sheets.find(({ node }) => {
  const { top, bottom } = node.getBoundingClientRect();
  return top <= event.clientY && event.clientY < bottom;
});
const targetAt = (event) => sheetAt(event)?.targetAt(event.clientX, event.clientY) ?? {};

function showTip(event) {
  const [tip, { item, note }, place] = [byId("tip"), targetAt(event), scale.place(xOf(event))];
  const readout = xOf(event) >= GUTTER && sheetAt(event)?.readout?.(place);
  const lines = item ? [item.label, item.messages.length > 0 && note, item.cause, ...(item.stalls ?? []).slice(0, 3).map(stallText)] : readout ? [placeText(place), readout] : [];
  chart.classList.toggle("over-item", item != null);
  tip.textContent = lines.filter(Boolean).join("\n");
  tip.hidden = lines.length === 0;
  tip.style.left = `${clamp(event.clientX - tip.offsetWidth / 2, 4, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 18, innerHeight - tip.offsetHeight)}px`;
}

function listenToPointer() {
  const brush = byId("brush");
  let pressedAt = null;
  const dragged = (event) => [pressedAt, xOf(event)].map((x) => clamp(x, GUTTER, scale.right)).sort((a, b) => a - b);
  const release = () => {
    pressedAt = null;
    brush.hidden = true;
  };
  chart.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    pressedAt = xOf(event);
    chart.setPointerCapture(event.pointerId);
  });
  chart.addEventListener("pointermove", (event) => {
    if (pressedAt == null) return showTip(event);
    const [left, right] = dragged(event);
    brush.hidden = right - left < 5;
    Object.assign(brush.style, { left: `${left}px`, width: `${right - left}px` });
  });
  chart.addEventListener("pointerup", (event) => {
    if (pressedAt == null) return;
    byId("tip").hidden = true;
    if (brush.hidden) {
      opener = null;
      select(targetAt(event).item ?? null);
    } else {
      show(...dragged(event).map(scale.place));
    }
    release();
  });
  chart.addEventListener("pointercancel", release);
  chart.addEventListener("pointerleave", () => (byId("tip").hidden = true));
  chart.addEventListener("wheel", onWheel, { passive: false });
}

// A plain turn of the wheel is left to scroll the page. A pinch arrives with Ctrl.
function onWheel(event) {
  const isZoom = event.ctrlKey || event.metaKey;
  if (!isZoom && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
  event.preventDefault();
  if (isZoom) zoom(2 ** (clamp(event.deltaY, -50, 50) / 70), scale.place(xOf(event)));
  else pan(event.deltaX / (scale.right - GUTTER));
}

function expand(isWanted) {
  isExpanded = isWanted;
  byId("expand").setAttribute("aria-pressed", isExpanded);
}

function startNavigation() {
  byId("zoom-in").addEventListener("click", () => zoom(0.5));
  byId("zoom-out").addEventListener("click", () => zoom(2));
  byId("zoom-all").addEventListener("click", showAll);
  byId("expand").hidden = lanes.every((lane) => lane.thinRows.length === 0);
  byId("expand").addEventListener("click", () => {
    expand(!isExpanded);
    draw();
  });
  document.addEventListener("keydown", onKey);
  addEventListener("resize", draw);
  addEventListener("hashchange", restore);
  listenToPointer();
}
