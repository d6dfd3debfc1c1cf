// The page's scripts are joined into one module, in the order that writer.py lists them.
// Text from the capture only ever becomes a text node: nothing here parses markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const html = (name, attributes = {}, ...children) =>
  filled(document.createElement(name), attributes, children);

const svg = (name, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("axis").namespaceURI, name), attributes, children);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const numberFormat = new Intl.NumberFormat("en-US");
const numberText = (value) => (value == null ? "" : numberFormat.format(value));
const counted = (count, noun) => `${numberText(count)} ${noun}${count === 1 ? "" : "s"}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function durationText(seconds) {
  if (seconds == null) return "";
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds >= 0.001 ? 1 : 2)} ms`;
}

// A place on the timeline is in seconds, or is a message's number if the capture has no times.
function placeText(place, digits = 3) {
  if (place == null) return "";
  return data.is_timed ? `${place.toFixed(digits)} s` : `#${Math.round(place)}`;
}

const lengthText = (item) => (data.is_timed ? durationText(item.end - item.start) : "");
const clockText = (place) =>
  `${new Date((data.began + place) * 1000).toISOString().replace("T", " ").slice(0, -1)} UTC`;

// Ids differ at both ends, so the middle goes.
const shortened = (text) => (text.length <= 20 ? text : `${text.slice(0, 10)}…${text.slice(-6)}`);
