// What the lanes and the plots share: the scale, its ticks, and a sheet to draw on.

const GUTTER = hasFrontends ? 150 : 96;
const RIGHT_MARGIN = 12;
const scale = {
  right: 0,
  x: (place) => GUTTER + ((place - view.start) / (view.end - view.start)) * (scale.right - GUTTER),
  place: (x) => view.start + ((x - GUTTER) / (scale.right - GUTTER)) * (view.end - view.start),
};

const isInView = (item) => item.end >= view.start && item.start <= view.end;

// Return the left and right of what is in view of a span. Even an instant is wide enough to see.
function extent(start, end, narrowest = 2) {
  const left = clamp(scale.x(start), GUTTER, scale.right);
  return [left, Math.max(clamp(scale.x(end), GUTTER, scale.right), left + narrowest)];
}

// Return the smallest of 1, 2, 5, 10, 20 and so on, or of their tenths, that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

function ticks() {
  const least = ((view.end - view.start) * 90) / (scale.right - GUTTER);
  const step = roundStep(data.is_timed ? least : Math.max(least, 1));
  const digits = clamp(-Math.floor(Math.log10(step)), 0, 6);
  const first = Math.ceil(view.start / step);
  return Array.from({ length: Math.floor(view.end / step) - first + 1 }, (_, count) => {
    const place = (first + count) * step;
    return { x: scale.x(place), text: placeText(place, digits) };
  });
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `bold 12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => ruler.measureText(text).width;

const firstThatFits = (texts, room) => (room > 20 && texts.find((text) => textWidth(text) <= room)) || "";

// Collects one drawing. All shapes of a class become one path, so that thousands stay quick.
class Sheet {
  constructor(id) {
    this.node = byId(id);
    this.paths = new Map();
    this.texts = [];
    this.targets = [];
  }

  // Higher layers cover lower ones, and text covers them all.
  path(layer, className, outline) {
    const key = `${layer} ${className}`;
    this.paths.set(key, (this.paths.get(key) ?? "") + outline);
  }

  box(layer, className, left, right, top, height) {
    this.path(layer, className, `M${left.toFixed(1)} ${top}H${right.toFixed(1)}v${height}H${left.toFixed(1)}z`);
  }

  dot(layer, className, x, y, radius) {
    const half = (direction) => `a${radius} ${radius} 0 0 0 ${2 * radius * direction} 0`;
    this.path(layer, className, `M${(x - radius).toFixed(1)} ${y.toFixed(1)}${half(1)}${half(-1)}`);
  }

  text(className, x, y, text) {
    if (text) this.texts.push(svg("text", { class: className, x, y }, text));
  }

  // Make a box answer to the pointer, and outline it if its item is selected. A note is for its tip.
  target(item, left, right, top, height, note = null) {
    this.targets.push({ item, left, right, top, bottom: top + height, note });
    if (item === selected || item === selected?.subject) {
      this.box(9, "selection", left - 2, right + 2, top - 1, height + 2);
    }
  }

  grid(height) {
    for (const tick of ticks()) this.path(0, "grid", `M${Math.round(tick.x) + 0.5} 0v${height}`);
  }

  divider(y) {
    this.path(0, "divider", `M0 ${y + 0.5}H${scale.right + RIGHT_MARGIN}`);
  }

  show(height) {
    const paths = [...this.paths.keys()]
      .sort()
      .map((key) => svg("path", { class: key.slice(2), d: this.paths.get(key) }));
    this.node.setAttribute("height", height);
    this.node.replaceChildren(...paths, ...this.texts);
    return this;
  }

  // Return the target that is drawn at a point of the window, or within a few pixels of it.
  targetAt(clientX, clientY) {
    const origin = this.node.getBoundingClientRect();
    const [x, y] = [clientX - origin.left, clientY - origin.top];
    let [nearest, least] = [null, 4];
    for (const target of this.targets) {
      const { left, right, top, bottom } = target;
      const distance = Math.max(left - x, x - right, top - y, y - bottom, 0);
      if (distance <= least) [nearest, least] = [target, distance];
    }
    return nearest;
  }
}
