// Entities, grouped by scope and kind, with counts that follow each change.

import { bySortKey, sortKey } from "./format.js";
import { isTrouble, noCounts } from "./levels.js";

/** An entity is kept as the line it came in, plus the little that lists and search need. */
export class Row {
  level = null;
  word = "";
  message = "";
  terms = "";
  links = null;
  line = null;
  /** Why the daemon could not send the present value. */
  problem = null;
  generation = 0;

  constructor(partition, name) {
    this.partition = partition;
    this.name = name;
    this.sortKey = sortKey(name);
  }

  get scope() {
    return this.partition.scope;
  }

  get table() {
    return this.partition.table;
  }

  get key() {
    return { source: this.scope.source, kind: this.table.kind, scope: this.scope.id, name: this.name };
  }

  set({ value, row }, line) {
    const { profile } = this.table;
    this.line = line;
    this.problem = null;
    try {
      this.links = profile.links(value);
      this.terms = [this.name, ...profile.terms(value)].join(" ").toLowerCase();
      this.setState(row);
    } catch (error) {
      this.setProblem(`its status could not be read: ${error.message}`);
    }
  }

  setProblem(problem) {
    this.problem = problem;
    this.links = null;
    this.terms = this.name.toLowerCase();
    this.setState({ level: "unknown", status: "unreadable", reason: problem });
  }

  setState({ level, status: word, reason: message }) {
    this.partition.recount(this, level);
    this.level = level;
    this.word = word;
    this.message = message;
    this.stateTerms = `${word} ${message}`.toLowerCase();
  }
}

/** The entities of one kind in one scope. */
export class Partition {
  rows = new Map();
  counts = noCounts();
  troubled = new Set();
  #order = [];
  #isSorted = true;
  #removals = 0;

  constructor(scope, table) {
    this.scope = scope;
    this.table = table;
  }

  add(name) {
    const row = new Row(this, name);
    this.rows.set(name, row);
    this.#order.push(row);
    this.#isSorted = false;
    return row;
  }

  remove(row) {
    this.recount(row, null);
    this.rows.delete(row.name);
    row.level = null;
    if (++this.#removals > this.rows.size) this.#compact();
  }

  recount(row, level) {
    if (row.level === level) return;
    if (row.level) this.counts[row.level] -= 1;
    if (level) this.counts[level] += 1;
    if (isTrouble(level)) this.troubled.add(row);
    else this.troubled.delete(row);
  }

  /** By name. The last order is kept, since sorting what is nearly sorted is quick. */
  sorted() {
    if (this.#removals) this.#compact();
    if (!this.#isSorted) this.#order.sort(bySortKey);
    this.#isSorted = true;
    return this.#order;
  }

  #compact() {
    this.#order = this.#order.filter((row) => row.level);
    this.#removals = 0;
  }
}

/** A model, a namespace, or (with the id "") what a source has outside them. */
export class Scope {
  partitions = new Map();

  constructor(source, id) {
    this.source = source;
    this.id = id;
    this.rename(id);
  }

  rename(name) {
    if (name === this.name) return;
    this.name = name;
    this.sortKey = sortKey(`${name} ${this.source}`);
  }

  get isModel() {
    return this.id !== "" && this.partitions.values().next().value?.table.origin === "juju";
  }

  size(kind) {
    return this.partitions.get(kind)?.rows.size ?? 0;
  }
}
