// A tile for each model, namespace or kind.

import { h } from "./dom.js";
import { bySortKey, count, fullName, number, shorten } from "./format.js";
import { LABELS } from "./levels.js";
import { scopeAddress } from "./location.js";
import { Scope } from "./rows.js";
import { countsOf, flag, status } from "./widgets.js";

const TROUBLES_SHOWN = 2;
const AGENTS = ["machine", "unit"];

function colourOf(partitions, doubt) {
  const counts = countsOf(partitions);
  if (doubt === "incomplete") counts.unknown += 1;
  return ["red", "yellow", "unknown", "green", "busy"].find((level) => counts[level]) ?? "plain";
}

export function scopeSummary(app, scope, isModel = scope.isModel) {
  const all = [...scope.partitions.values()];
  const ofKinds = (kinds) => (isModel ? all.filter((partition) => kinds.includes(partition.table.kind)) : all);
  const [agents, counted] = [ofKinds(AGENTS), ofKinds([...AGENTS, "application"])];
  const tables = isModel ? [app.fleet.table(scope.source, "unit")] : app.fleet.tables();
  const doubt = app.doubt(scope.source, scope.id, tables);
  const level = colourOf(counted, doubt);
  // An application mostly repeats its units' trouble, so it is named only if they don't explain the colour.
  const partitions = colourOf(agents, doubt) === level ? agents : counted;
  return {
    title: scope.name || scope.source,
    source: scope.source,
    href: scopeAddress(scope.source, scope.id),
    level: isModel && (level === "busy" || level === "plain") ? "green" : level,
    doubt,
    partitions,
    contents: () =>
      isModel
        ? [
            count(scope.size("application"), "app"),
            count(scope.size("unit"), "unit"),
            count(scope.size("machine"), "machine"),
          ]
        : all.slice(0, 4).map((partition) => `${partition.table.kind}: ${number(partition.rows.size)}`),
  };
}

/** A model whose feed has delivered nothing has a tile too: it must not look as if it did not exist. */
export function modelSummaries(app) {
  const { fleet, health } = app;
  const awaited = health
    .lagging()
    .filter(
      (feed) =>
        feed.scope && !fleet.scope(feed.source, feed.scope) && fleet.table(feed.source, "model")?.origin === "juju",
    )
    .map((feed) => {
      const scope = new Scope(feed.source, feed.scope);
      scope.rename(feed.scope_name ?? feed.scope);
      return { ...scopeSummary(app, scope, true), contents: () => [feed.error ?? `Its feed is ${feed.state}`] };
    });
  return [
    ...fleet
      .scopes()
      .filter((scope) => scope.isModel)
      .map((scope) => scopeSummary(app, scope)),
    ...awaited,
  ];
}

export function kindSummary(app, table) {
  const partitions = app.fleet.scopesOf(table.source).flatMap((scope) => scope.partitions.get(table.kind) ?? []);
  const doubt = app.doubt(table.source, undefined, [table]);
  const size = partitions.reduce((sum, partition) => sum + partition.rows.size, 0);
  return {
    title: table.kind,
    source: table.source,
    href: scopeAddress(table.source, null, table.kind),
    level: colourOf(partitions, doubt),
    doubt,
    partitions,
    size,
    contents: () => [table.origin === "kubernetes" ? count(size, "object") : count(size, "entity", "entities")],
  };
}

/** The first few of a summary's failing and warning entities, worst first, and how many there are. */
export function troublesOf({ partitions }, most) {
  const order = (a, b) => (a.level === b.level ? bySortKey(a, b) : a.level === "red" ? -1 : 1);
  const rows = [];
  let total = 0;
  for (const partition of partitions) {
    total += partition.troubled.size;
    for (const row of partition.troubled) {
      if (rows.length === most && order(row, rows.at(-1)) >= 0) continue;
      rows.push(row);
      rows.sort(order).splice(most);
    }
  }
  return { rows, total };
}

export const verdictOf = ({ level, doubt }) => [level !== "plain" && status(level, LABELS[level]), flag(doubt)];

function tile(summary, withSource) {
  const { title, source, href, level, doubt } = summary;
  const { rows, total } = troublesOf(summary, TROUBLES_SHOWN);
  const cut = title.indexOf("/") + 1;
  const nameOf = (row) => row.links?.title ?? fullName(row.table.kind, row.name);
  const trouble = (row) => h("li", h("b", shorten(nameOf(row), 80)), " ", shorten(row.message || row.word, 160));
  return h(
    "a.tile.card",
    { href, key: href, class: `${level} ${doubt ? "doubted" : ""}` },
    h(
      "h3",
      h("span.owner", withSource && `${source}:`, shorten(title.slice(0, cut), 80)),
      shorten(title.slice(cut), 120),
    ),
    h("div.verdict", verdictOf(summary)),
    total > 0 &&
      h("ul", rows.map(trouble), total > rows.length && h("li.muted", `and ${number(total - rows.length)} more`)),
    h("p.contents", shorten(summary.contents().join(" · "), 200)),
  );
}

export const tiles = (summaries, withSource) =>
  h(
    "div.tiles",
    summaries.map((summary) => tile(summary, withSource)),
  );
export const spanSources = (summaries) => summaries.some((summary) => summary.source !== summaries[0].source);
