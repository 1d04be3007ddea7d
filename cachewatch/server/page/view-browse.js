// A source, a model or namespace of it, or one kind in either.

import { h } from "./dom.js";
import { number } from "./format.js";
import { address, amended, entityAddress, scopeAddress } from "./location.js";
import { kindSummary, scopeSummary, tiles, troublesOf, verdictOf } from "./tiles.js";
import { changeList } from "./view-changes.js";
import { byLevel, chip, empty, entityList, entityTable, flag, heading, paged, section, worstFirst } from "./widgets.js";

const ROWS_SHOWN = 15;
const KINDS_SHOWN = 6;
const TILES_PER_PAGE = 48;
const LEADING_KINDS = ["application", "unit", "machine", "relation", "model", "deployments", "statefulsets", "pods"];

const rank = (kind) => LEADING_KINDS.indexOf(kind.replace(/\.apps$/, "")) + 1 || Infinity;
const inOrder = (a, b) => rank(a.table.kind) - rank(b.table.kind) || a.table.kind.localeCompare(b.table.kind);

function titleOf({ origin, kind }) {
  if (origin !== "juju") return kind;
  return `${kind[0].toUpperCase()}${kind.slice(1).replace("-", " ")}${kind === "branch" ? "es" : "s"}`;
}

export function browse(app, place) {
  if (place.scope === undefined) return place.kind ? kindView(app, place) : sourceView(app, place);
  const found = findScopes(app.fleet, place);
  if (found.length === 1) return scopeView(app, found[0], place);
  const candidates = tiles(
    found.slice(0, TILES_PER_PAGE).map((scope) => scopeSummary(app, scope)),
    true,
  );
  if (found.length)
    return { title: place.scope, content: [heading([], place.scope), h("p", "Several have this name."), candidates] };
  return absent(app, place.scope);
}

/** By id, or by the name that someone has typed into a link. */
export function findScopes(fleet, { source, scope = "" }) {
  const scopes = source ? fleet.scopesOf(source) : fleet.scopes();
  const exact = scopes.filter((each) => each.id === scope);
  return exact.length ? exact : scopes.filter((each) => each.name === scope || each.name.endsWith(`/${scope}`));
}

export function absent(app, name = "", trail = [], ...more) {
  const text = app.isCurrent()
    ? "The cache does not hold this. If it appears, it will be shown here."
    : "This is not among the data at hand, which is not current or not complete. It may exist.";
  return { title: name, content: [heading(trail, name || "Not found"), empty(text), more] };
}

function sourceView(app, { source }) {
  const kinds = app.fleet
    .tables()
    .filter((table) => table.source === source)
    .map((table) => kindSummary(app, table));
  if (!kinds.length) return absent(app, source);
  const scopes = app.fleet.scopesOf(source).filter((scope) => scope.id);
  const { shown, filter } = byLevel(scopes.map((scope) => scopeSummary(app, scope)));
  const noun = { juju: "Models", kubernetes: "Namespaces" }[app.fleet.table(source, kinds[0].title).origin] ?? "Scopes";
  return {
    title: source,
    content: [
      heading([], source),
      scopes.length > 0 && section(noun, filter, paged(shown, tiles, TILES_PER_PAGE)),
      section("Kinds", null, paged(kinds, tiles, TILES_PER_PAGE, "kinds")),
    ],
  };
}

function kindView(app, { source, kind }) {
  const tables = app.fleet
    .tables()
    .filter((table) => table.names.includes(kind) && (!source || table.source === source));
  if (!tables.length) return absent(app, kind);
  const summaries = tables.map((table) => kindSummary(app, table));
  const partitions = summaries.flatMap((summary) => summary.partitions);
  const rows = [];
  for (const partition of partitions) for (const row of partition.sorted()) rows.push(row);
  const title = titleOf(tables[0]);
  return {
    title,
    content: [
      heading(
        source ? [[source, scopeAddress(source)]] : [],
        title,
        flag(summaries.find((summary) => summary.doubt)?.doubt),
      ),
      entityList(rows, { withScope: tables.length > 1 || partitions.some((partition) => partition.scope.id) }),
    ],
  };
}

function scopeView(app, scope, { kind }) {
  const summary = scopeSummary(app, scope);
  const partitions = [...scope.partitions.values()].sort(inOrder);
  const tab = (name, ...label) => chip(amended({ kind: name, show: null }), name === kind, label);
  const tabs = partitions.map(({ table, rows }) =>
    scope.isModel && table.kind === "model"
      ? h("a.chip", { href: entityAddress([...rows.values()][0].key) }, "Model settings")
      : tab(table.kind, titleOf(table), h("b", number(rows.size))),
  );
  return {
    title: summary.title,
    content: [
      heading([[scope.source, scopeAddress(scope.source)]], summary.title, verdictOf(summary)),
      h("nav.tabs", { "aria-label": "Kinds" }, tab(undefined, "Summary"), tabs),
      kind ? entityList(scope.partitions.get(kind)?.sorted() ?? []) : digest(app, scope, summary, partitions),
    ],
  };
}

function digest(app, scope, summary, partitions) {
  const troubles = troublesOf(summary, ROWS_SHOWN);
  const changes = app.fleet.changes().filter(({ key }) => key.source === scope.source && key.scope === scope.id);
  const leading = scope.isModel
    ? partitions.filter(({ table }) => rank(table.kind) <= 3)
    : partitions.slice(0, KINDS_SHOWN);
  const part = (partition) => {
    const { table, rows } = partition;
    const all = rows.size > ROWS_SHOWN && h("a", { href: amended({ kind: table.kind }) }, `All ${number(rows.size)}`);
    return section(titleOf(table), all, entityTable(worstFirst(partition.sorted(), ROWS_SHOWN)));
  };
  const more = troubles.total > ROWS_SHOWN && h("span.muted", `${ROWS_SHOWN} of ${number(troubles.total)}`);
  const allChanges = h("a", { href: address({ view: "changes", source: scope.source, scope: scope.id }) }, "All");
  return [
    troubles.total > 0 && section("Needs attention", more, entityTable(troubles.rows)),
    leading.map(part),
    section("Recent changes", allChanges, changeList(changes.slice(0, 8), 4)),
  ];
}
