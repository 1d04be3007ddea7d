// The page's copy of the cache, kept by the frames of the watch stream.

import { Change, parseLine } from "./changes.js";
import { bySortKey } from "./format.js";
import { deriveApplications } from "./juju.js";
import { profileOf } from "./kinds.js";
import { Partition, Scope } from "./rows.js";

export const CHANGES_KEPT = 1000;

const pair = (source, name) => `${source.length}:${source}${name}`;

export class Fleet {
  /** Whether it has held a whole snapshot. Half of one could show a failing model as green. */
  isWhole = false;
  size = 0;
  /** Entities of the snapshot under way; null outside one. */
  received = null;

  #tables = new Map();
  #scopes = new Map();
  #sortedScopes = null;
  #touched = new Set();
  #changes = [];
  #generation = 0;
  #doubted = new Map();

  apply(frame, line) {
    switch (frame.type) {
      case "snapshot":
        this.#generation += 1;
        this.received = 0;
        return;
      case "kind":
        return this.#describe(frame);
      case "added":
      case "updated":
        return this.#put(frame, line);
      case "unsendable":
        return this.#rowFor(frame).setProblem(frame.reason);
      case "removed":
      case "forgotten":
        return this.#remove(this.row(frame), frame.type);
      case "feed":
      case "feed_removed":
        return this.#doubt(frame);
      case "synced":
        if (this.received !== null) this.#sweep();
        for (const feed of frame.feeds) this.#doubt(feed);
        this.received = null;
        this.isWhole = true;
    }
  }

  /** Bring derived statuses up to date. Call it before reading. */
  settle() {
    for (const scope of this.#touched) if (scope.isModel) deriveApplications(scope);
    this.#touched.clear();
  }

  tables() {
    return [...this.#tables.values()];
  }

  table(source, kind) {
    return this.#tables.get(pair(source, kind));
  }

  scopes() {
    return (this.#sortedScopes ??= [...this.#scopes.values()].sort(bySortKey));
  }

  scopesOf(source) {
    return this.scopes().filter((scope) => scope.source === source);
  }

  scope(source, id) {
    return this.#scopes.get(pair(source, id));
  }

  row({ source, kind, scope, name }) {
    return this.scope(source, scope)?.partitions.get(kind)?.rows.get(name);
  }

  /** Newest first. */
  changes() {
    return this.#changes.slice(-CHANGES_KEPT).reverse();
  }

  #describe({ source, kind, origin = "", aliases = [], table: layout }) {
    const table = this.table(source, kind) ?? { source, kind };
    Object.assign(table, {
      origin,
      names: [kind, ...aliases],
      columns: layout?.columns ?? [],
      profile: profileOf({ origin, kind }),
      generation: this.#generation,
    });
    this.#tables.set(pair(source, kind), table);
  }

  #rowFor({ source, kind, scope: id, scope_name: scopeName, name }) {
    let scope = this.scope(source, id);
    if (!scope) this.#scopes.set(pair(source, id), (scope = new Scope(source, id)));
    // An entity that comes before its model, or outlasts it, gives the id in place of the name.
    if (scopeName && scopeName !== id && scopeName !== scope.name) {
      scope.rename(scopeName);
      this.#sortedScopes = null;
    }
    let partition = scope.partitions.get(kind);
    if (!partition) {
      // A resumed stream may replay changes to a kind that has gone since.
      if (!this.table(source, kind)) this.#describe({ source, kind });
      scope.partitions.set(kind, (partition = new Partition(scope, this.table(source, kind))));
      this.#sortedScopes = null;
    }
    let row = partition.rows.get(name);
    if (!row) {
      row = partition.add(name);
      this.size += 1;
    }
    row.generation = this.#generation;
    this.#touched.add(scope);
    return row;
  }

  #put(frame, line) {
    const row = this.#rowFor(frame);
    const before = row.line;
    const inSnapshot = this.received !== null;
    if (inSnapshot) this.received += 1;
    if (inSnapshot && before !== null && !row.problem && valueText(before) === valueText(line)) return;
    row.set(frame, line);
    this.#note(before === null ? "added" : "updated", row, before, line);
  }

  /** An entity whose newest value can't be decoded no longer has the health of the one that we hold. */
  #doubt({ source, feed, undecodable = [] }) {
    const before = this.#doubted.get(pair(source, feed)) ?? [];
    const rows = undecodable.map(([kind, scope, name]) => this.row({ source, kind, scope, name })).filter(Boolean);
    for (const row of before) if (row.level && row.line) row.set(parseLine(row.line), row.line);
    for (const row of rows) row.setProblem("its newest value could not be decoded");
    for (const row of [...before, ...rows]) this.#touched.add(row.scope);
    this.#doubted.set(pair(source, feed), rows);
  }

  #remove(row, type) {
    if (!row) return;
    const { partition, scope } = row;
    this.#note(type, row, null, null);
    partition.remove(row);
    this.size -= 1;
    this.#touched.add(scope);
    if (partition.rows.size === 0) scope.partitions.delete(partition.table.kind);
    if (scope.partitions.size === 0) {
      this.#scopes.delete(pair(scope.source, scope.id));
      this.#touched.delete(scope);
      this.#sortedScopes = null;
    }
  }

  #sweep() {
    for (const scope of this.#scopes.values()) {
      for (const partition of scope.partitions.values()) {
        for (const row of partition.rows.values())
          if (row.generation !== this.#generation) this.#remove(row, "removed");
      }
    }
    for (const [key, table] of this.#tables) if (table.generation !== this.#generation) this.#tables.delete(key);
  }

  #note(type, row, before, after) {
    if (!this.isWhole) return;
    this.#changes.push(new Change(type, row, before, after, this.received !== null));
    if (this.#changes.length >= 2 * CHANGES_KEPT) this.#changes.splice(0, CHANGES_KEPT);
  }
}

/** Without the revision before it, or the fingerprints of secrets after it: each run of a daemon has its own. */
function valueText(line) {
  const end = line.lastIndexOf(',"fingerprints":{');
  const isLast = end >= 0 && /^,"fingerprints":\{[^{}]*\}\}$/.test(line.slice(end));
  return line.slice(line.indexOf(',"value":'), isLast ? end : -1);
}
