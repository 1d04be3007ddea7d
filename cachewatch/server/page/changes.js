// The fields of a value, and which of them a change touched.

const DEEPEST = 40;
// These move with nearly every change, so they are told only when nothing else did.
const BOOKKEEPING =
  /(^|\.)(since|resourceVersion|generation|managedFields|last(Transition|Update|Heartbeat)Time)(\.|$)/;
const RECORD_COUNTERS = new Set(["version", "status.renewals", "status.epoch", "status.sequence"]);

/** A frame, with whole numbers that a double would round kept exact where the browser can. */
export function parseLine(line) {
  if (line === null) return {};
  if (!/[:,[]-?\d{16,}[,\]}]/.test(line)) return JSON.parse(line);
  const exact = (_, value, context) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? BigInt(context.source)
      : value;
  return JSON.parse(line, exact);
}

/** Every leaf as [path, text]. */
export function fieldsOf(value, path = [], fields = []) {
  const isNested = value !== null && typeof value === "object";
  const entries = isNested ? Object.entries(value) : [];
  if (entries.length && path.length < DEEPEST) {
    for (const [name, inner] of entries) fieldsOf(inner, [...path, name], fields);
  } else {
    const text = isNested ? JSON.stringify(value, (_, v) => (typeof v === "bigint" ? String(v) : v)) : String(value);
    fields.push([path.join(".") || "value", text === "" ? '""' : text]);
  }
  return fields;
}

let nextId = 0;

export class Change {
  id = nextId++;
  at = Date.now();
  #before;
  #after;
  #fields;

  /** `isLate`: a resync found it, so it happened at some earlier time. */
  constructor(type, row, before, after, isLate) {
    Object.assign(this, { type, key: row.key, scopeName: row.scope.name, level: row.level, word: row.word, isLate });
    this.#before = before;
    this.#after = after;
  }

  /** [path, old text, new text], with undefined for absent. Worked out only for changes that are shown. */
  get fields() {
    if (!this.#fields) {
      this.#fields =
        this.type === "updated" ? difference(parseLine(this.#before), parseLine(this.#after), this.isLate) : [];
      this.#before = this.#after = null;
    }
    return this.#fields;
  }
}

function difference(before, after, isLate) {
  const [old, now] = [new Map(fieldsOf(before.value)), new Map(fieldsOf(after.value))];
  const changed = [...new Set([...now.keys(), ...old.keys()])]
    .map((path) => [path, old.get(path), now.get(path)])
    .filter(([, from, to]) => from !== to);
  for (const [name, print] of Object.entries(isLate ? {} : (after.fingerprints ?? {}))) {
    if (Object.hasOwn(before.fingerprints ?? {}, name) && before.fingerprints[name] !== print) {
      changed.push([name, "<redacted>", "<redacted, changed>"]);
    }
  }
  const isCounter = (path) => RECORD_COUNTERS.has(path) && typeof after.value?.version === "number";
  const telling = changed.filter(([path]) => !BOOKKEEPING.test(path) && !isCounter(path));
  return telling.length ? telling : changed;
}
