// Entities that match every word of a search.

import { h } from "./dom.js";
import { count } from "./format.js";
import { scopeSummary, spanSources, tiles } from "./tiles.js";
import { empty, entityList, heading, section, worstFirst } from "./widgets.js";

const SCOPES_SHOWN = 8;

export function search(app, { q = "" }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [];
  const scopes = [];
  for (const scope of words.length ? app.fleet.scopes() : []) {
    const place = `${scope.source}:${scope.name}`.toLowerCase();
    const unmet = words.filter((word) => !place.includes(word) && word !== scope.id);
    if (scope.id && !unmet.length) scopes.push(scopeSummary(app, scope));
    for (const partition of scope.partitions.values()) {
      const rest = unmet.filter((word) => !partition.table.names.includes(word));
      const matches = (row) => rest.every((word) => row.terms.includes(word) || row.stateTerms.includes(word));
      for (const row of partition.sorted()) if (matches(row)) rows.push(row);
    }
  }
  const hint =
    "Search looks at names, kinds, models, namespaces, statuses, messages, addresses and labels. Every word must match.";
  const more =
    scopes.length > SCOPES_SHOWN && h("span.muted", `${SCOPES_SHOWN} of ${count(scopes.length, "match", "matches")}`);
  return {
    title: `Search: ${q}`,
    content: [
      heading([], "Search", h("span.muted", { role: "status" }, count(rows.length, "match", "matches"))),
      scopes.length > 0 &&
        section("Models and namespaces", more, tiles(worstFirst(scopes, SCOPES_SHOWN), spanSources(scopes))),
      rows.length ? section("Entities", null, entityList(rows, { withScope: true })) : empty(hint),
    ],
  };
}
