// The panel that describes the selected item, down to its messages' fields.

const TITLES = { request: "Request", call: "Call", state: "State" };

const factList = (facts) =>
  html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));

function messageBlock(key, isOpen) {
  const message = data.messages[key];
  if (!message) {
    return html("p", { class: "faint" }, `#${parseInt(key)} was left out to keep this page small.`);
  }
  const route = joined(data.is_timed && placeText(message.elapsed), message.route);
  // In place of its defaults, a message may have the key of another that has the same.
  const defaults = Array.isArray(message.defaults) ? message.defaults : data.messages[message.defaults].defaults;
  const summary = html("summary", { class: "faint" }, `${counted(defaults.length, "field")} at the default`);
  return html(
    "details",
    { open: isOpen ? "" : null },
    html("summary", {}, html("b", {}, `#${parseInt(key)} ${message.tag}`), html("div", { class: "faint" }, route)),
    factList(message.fields),
    defaults.length ? html("details", { class: "defaults" }, summary, factList(defaults)) : null,
  );
}

const linkTo = (item) =>
  html("li", {}, html("button", { class: "link", onclick: (event) => goTo(item, event) }, item.label));

function showDetails(item) {
  const panel = byId("details");
  panel.hidden = item == null;
  if (item == null) return;
  const isFinding = item.kind === "finding";
  const title = isFinding ? `${item.is_fault ? "Fault" : "Remark"} ${item.number}: ${item.rule}` : TITLES[item.kind];
  const subject = isFinding ? item.subject : item;
  const findings = isFinding ? [item] : data.findings.filter((finding) => finding.named.includes(item));
  const others = isFinding ? item.named.filter((each) => each !== subject) : [];
  const keys = [...new Set([...item.messages, ...(subject?.messages ?? [])])];
  keys.sort((a, b) => parseInt(a) - parseInt(b));
  const close = html("button", { "aria-label": "Close", onclick: closeDetails }, "×");
  const parts = [
    html("div", { class: `bar ${item.tone}` }, html("h2", {}, title), html("span", { class: "buttons" }, close)),
    ...findings.map((finding) => html("p", {}, finding.label)),
  ];
  if (subject && findings.length) parts.push(html("h3", {}, TITLES[subject.kind]));
  if (subject) parts.push(factList(subject.facts().filter(([, value]) => value)));
  if (others.length) parts.push(html("h3", {}, "It also names"), html("ul", {}, others.map(linkTo)));
  if (keys.length) parts.push(html("h3", {}, "Messages"), ...keys.map((key) => messageBlock(key, keys.length <= 6)));
  panel.replaceChildren(...parts);
  panel.scrollTop = 0;
}
