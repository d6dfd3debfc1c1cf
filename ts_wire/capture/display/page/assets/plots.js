// Throughput and latency, on the timeline's scale. They cover every request, kept or not.
//
// Each series comes in buckets of time. Those in view are pooled into bins a few pixels wide.

const PLOT = { top: 30, bottom: 92, height: 102 };
const LATENCIES = [
  { series: data.longest_gap, tone: "stall", name: "longest gap" },
  { series: data.first_token, tone: "request", name: "first token" },
  { series: data.usual_gap, tone: "call", name: "usual gap" },
];

// Tokens come in steps, so a rate means something only over several of those.
const usualGaps = data.usual_gap.buckets.map(([, seconds]) => seconds).sort((a, b) => a - b);
const usualStep = Math.min(usualGaps[usualGaps.length >> 1] ?? 0, spanOf(whole) / 100);

// Return the width of bins of at least some pixels and seconds, and each bin's buckets by its number.
// A bin has 1, 2, 4 ... buckets, as the page's writer assumes when it keeps the dots' requests.
function binned({ width: bucketWidth, buckets }, pixels, narrowest = 0) {
  const wanted = Math.max(((view.end - view.start) * pixels) / (scale.right - GUTTER), narrowest);
  const bucketsInABin = 2 ** Math.max(0, Math.ceil(Math.log2(wanted / bucketWidth)));
  const [width, bins] = [bucketsInABin * bucketWidth, new Map()];
  for (const bucket of buckets) {
    const bin = Math.floor(bucket[0] / bucketsInABin);
    if (!isInView({ start: bin * width, end: (bin + 1) * width })) continue;
    if (!bins.has(bin)) bins.set(bin, []);
    bins.get(bin).push(bucket);
  }
  return { width, bins };
}

// Return the worst wait of each bin in view.
function dotsOf(series) {
  return [...binned(series, 6).bins.values()].map((buckets) => {
    const [bucket, seconds, key] = buckets.reduce((worst, each) => (each[1] > worst[1] ? each : worst));
    return { place: Math.min((bucket + 0.5) * series.width, data.end), seconds, key };
  });
}

function plotSheet(id, title, unit) {
  const sheet = new Sheet(id);
  sheet.divider(0);
  sheet.grid(PLOT.height);
  sheet.text("strong", 10, 13, title);
  sheet.text("faint", Math.max(GUTTER, textWidth(title) + 22), 13, unit);
  tint(sheet, data.states, PLOT.top, PLOT.bottom - PLOT.top);
  sheet.level = (y, text) => {
    sheet.path(0, "divider", `M${GUTTER} ${Math.round(y) + 0.5}H${scale.right}`);
    sheet.text("faint end", GUTTER - 8, y, text);
  };
  return sheet;
}

function drawThroughput() {
  const sheet = plotSheet("throughput", "Throughput", "output tokens a second");
  const { width, bins } = binned(data.tokens, 8, 4 * usualStep);
  const rate = (bin) => (bins.get(bin) ?? []).reduce((sum, [, tokens]) => sum + tokens, 0) / width;
  const highest = roundStep(Math.max(...[...bins.keys()].map(rate), 1));
  let outline = `M${GUTTER} ${PLOT.bottom}`;
  for (let bin = Math.floor(view.start / width); bin * width < view.end; bin++) {
    const y = PLOT.bottom - (rate(bin) / highest) * (PLOT.bottom - PLOT.top);
    outline += `V${y.toFixed(1)}H${Math.min(scale.x((bin + 1) * width), scale.right).toFixed(1)}`;
  }
  sheet.path(3, "curve", `${outline}V${PLOT.bottom}`);
  sheet.level(PLOT.bottom, "0");
  sheet.level(PLOT.top, numberText(highest));
  sheet.readout = (place) => `${numberText(Math.round(rate(Math.floor(place / width))))} tokens a second`;
  return sheet.show(PLOT.height);
}

function drawLatency() {
  const sheet = plotSheet("latency", "Latency", "the worst at each time");
  const plotted = LATENCIES.map((each) => ({ ...each, dots: dotsOf(each.series) }));
  const values = plotted.flatMap(({ dots }) => dots.map(({ seconds }) => seconds));
  // Latencies span powers of ten, so the scale is logarithmic.
  const power = (seconds) => Math.log10(Math.max(seconds, 1e-4));
  const low = Math.floor(power(Math.min(...values, 0.01)));
  const high = Math.max(power(Math.max(...values, 0)) + 0.2, low + 1);
  const y = (exponent) => PLOT.bottom - ((exponent - low) / (high - low)) * (PLOT.bottom - PLOT.top);
  for (let exponent = low; exponent <= high; exponent += Math.ceil((high - low) / 4)) {
    sheet.level(y(exponent), exponent < 0 ? `${numberText(10 ** (exponent + 3))} ms` : `${numberText(10 ** exponent)} s`);
  }
  let legendX = scale.right;
  for (const { tone, name, dots } of plotted.toReversed()) {
    sheet.text("faint end", legendX, 13, name);
    legendX -= textWidth(name) + 18;
    sheet.dot(3, `toned ${tone}`, legendX + 14, 13, 3.5);
    for (const { place, seconds, key } of dots) {
      const [x, top] = [clamp(scale.x(place), GUTTER, scale.right), y(power(seconds))];
      const note = `${name} ${durationText(seconds)}`;
      sheet.dot(3, `toned ${tone}`, x, top, dots.length > 60 ? 2 : 3.5);
      sheet.target(recordsByKey.get(key) ?? leftOutRequest(key, note, place), x - 2, x + 2, top - 3, 6, note);
    }
  }
  return sheet.show(PLOT.height);
}

function drawPlots() {
  const hasPlots = data.is_timed && [data.tokens, data.first_token].some(({ buckets }) => buckets.length > 0);
  for (const id of ["throughput", "latency"]) byId(id).toggleAttribute("hidden", !hasPlots);
  return hasPlots ? [drawThroughput(), drawLatency()] : [];
}
