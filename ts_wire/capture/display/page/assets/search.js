// Which requests a search means.
//
// A query is cut into terms. A term picks requests by one property if it says so, as `engine 1` does,
// or if it is the whole of some request's id, version or ending. Terms about the same property are
// alternatives. Any other term is text that a request must hold. A request must meet them all.

const PROPERTIES = {
  id: (request) => [request.rid],
  version: (request) => request.weight_versions.map((each) => each ?? "initial"),
  ending: (request) => [request.ending],
  engine: (request) => [`${request.engine}`],
  frontend: (request) => [`${request.frontend}`],
};
const SYNONYMS = { rid: "id", request: "id", request_id: "id", weights: "version", weight_version: "version", rank: "engine" };
// What a log or a list puts around and between values.
const WORD = /["“]([^"”]*)["”]|['‘`]([^'’`]*)['’`]|([^\s,;=()[\]{}]+)/g;

const valuesOf = (request, property) => PROPERTIES[property](request).map((value) => value.toLowerCase());
const isSomeones = (property, value) => data.requests.some((request) => valuesOf(request, property).includes(value));

// What a request's row and details say in words, but for its id.
function wordsOf(request) {
  const stalls = request.stalls.map(stallText);
  request.words ??= joined(request.ending, request.is_faulty && "fault", ...valuesOf(request, "version"), ...stalls, request.prompt, request.output).toLowerCase();
  return request.words;
}

// An id may be given in part, or as it was shortened, with dots for its middle.
function holds(text, term) {
  let position = 0;
  return term.split(/\.\.\.|…/).every((part) => {
    const found = text.indexOf(part, position);
    position = found + part.length;
    return found >= 0;
  });
}

function termOf(value, property) {
  property ??= ["id", "version", "ending"].find((each) => isSomeones(each, value));
  if (property && (property !== "id" || isSomeones("id", value))) {
    return { property, value, isMet: (request) => valuesOf(request, property).includes(value) };
  }
  const isInId = (request) => holds(request.rid.toLowerCase(), value);
  const isInWords = (request) => holds(wordsOf(request), value);
  if (property || !data.requests.some(isInWords)) return { property: "id", value, isMet: isInId };
  return { property: `text ${value}`, value, isMet: (request) => isInId(request) || isInWords(request) };
}

function termsOf(query) {
  const text = query.trim().toLowerCase();
  // An id may itself hold spaces or quotes.
  if (text && isSomeones("id", text)) return [termOf(text)];
  const words = [...text.matchAll(WORD)]
    .flatMap(([, double, single, bare]) => double ?? single ?? bare.replace(/^(engine|frontend|version):|:$/, "$1 ").split(" "))
    .filter(Boolean);
  const terms = [];
  while (words.length) {
    const word = words.shift();
    const property = Object.hasOwn(SYNONYMS, word) ? SYNONYMS[word] : word;
    const takesNumber = property === "engine" || property === "frontend";
    const isLabel = Object.hasOwn(PROPERTIES, property) && words.length > 0 && (!takesNumber || /^\d+$/.test(words[0]));
    terms.push(isLabel ? termOf(words.shift(), property) : termOf(word));
  }
  return terms;
}

// Return the requests that a query means, and how it was understood.
function search(query) {
  const groups = new Map();
  for (const term of termsOf(query)) groups.set(term.property, [...(groups.get(term.property) ?? []), term]);
  const meetsAll = (request) => [...groups.values()].every((terms) => terms.some(({ isMet }) => isMet(request)));
  const readings = [...groups].map(
    ([property, terms]) => `${property.split(" ")[0]} ${terms.map(({ value }) => shortened(value)).join(" or ")}`,
  );
  return { found: data.requests.filter(meetsAll), reading: readings.join(", ") };
}
