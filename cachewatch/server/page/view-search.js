// The entities that match a search, best first, and what Enter opens.

import { ask, peek } from "./ask.js";
import { h } from "./dom.js";
import { count, number, sentence } from "./format.js";
import { address, entityAddress, go, here, scopeAddress } from "./place.js";
import { andMore, entityTable, heading, levelChips, pager, section, status } from "./widgets.js";

const EXAMPLES = [
  ["checkout/1", "A name, an address or a label such as app=web"],
  ["shop unit error", "Every word must match: a model, a namespace, a kind, a status or part of a message"],
  ['unit workload_status.current != "active"', "A CEL expression, after any words that narrow it"],
];

/** The address of the search whose best result is to be opened as soon as it is known. */
let opening = null;

export function openBest() {
  opening = location.hash;
}

// A search that is left before it ends must not open anything when it is come back to.
for (const type of ["input", "click", "popstate"]) addEventListener(type, () => (opening = null), { capture: true });

function open(best) {
  const from = opening;
  opening = null;
  const target = best && (best.name === undefined ? scopeAddress(best.source, best.scope) : entityAddress(best));
  // Not in the middle of a drawing.
  if (target) queueMicrotask(() => location.hash === from && (document.activeElement.blur(), go(target)));
}

export function search({ q = "", show, page }) {
  const first = ask("search", { q, show, page });
  const found = (first.partial && peek("search", { q, show, page, all: 1 })) || first;
  const { items, matches, partial, best, scopes, scope_count, mistake } = found;
  if (opening === location.hash && (!partial || best?.exact)) open(best);
  const progress = partial ? status("busy", "Searching…") : q.trim() && count(matches, "match", "matches");
  const scopeLink = ({ source, scope, title }) =>
    h("a.chip", { key: `${source} ${scope}`, href: scopeAddress(source, scope) }, title, h("b", source));
  const more = scope_count > scopes.length && h("span.muted", `${scopes.length} of ${number(scope_count)}`);
  const isNothing = !partial && !matches && !scopes.length;
  return {
    title: q ? `Search: ${q}` : "Search",
    content: [
      heading([], "Search", h("span.muted", { role: "status" }, progress)),
      mistake && !matches && mistakeNote(mistake),
      q.trim() && gapNote(found),
      scopes.length > 0 && section("Models and namespaces", more, h("div.chips", scopes.map(scopeLink))),
      !partial && levelChips(found.counts),
      items.length > 0 && section("Entities", limitNote(found), entityTable(items, { withScope: true }), pager(found)),
      isNothing && hints(mistake ? "" : q, found.narrowed),
    ],
  };
}

const limitNote = ({ total, matches }) =>
  matches > total && h("span.muted", `Only ${number(total)} are listed. Add a word, or choose a status.`);

function mistakeNote({ expression, column, problem }) {
  const letters = [...expression];
  const marked =
    column === null
      ? expression
      : [letters.slice(0, column).join(""), h("mark", letters[column] ?? " "), letters.slice(column + 1).join("")];
  return h("div.message.card.red", h("b", "This expression cannot be used"), h("pre", marked), sentence(problem));
}

function gapNote({ gaps, more_gaps, untested }) {
  const lines = [
    untested && `The expression has no answer for ${count(untested.count, "entity")}, such as ${untested.why}`,
    ...gaps,
  ].filter(Boolean);
  const list = h("ul", lines.map((line) => h("li", line)), andMore(more_gaps));
  return lines.length > 0 && h("div.message.card.yellow", h("b", "There may be other matches"), list);
}

function hints(q, narrowed) {
  const example = ([text, meaning]) =>
    h("div", h("dt", h("a", { href: address({ view: "search", q: text }) }, text)), h("dd", meaning));
  const nothing = here().show ? "Nothing with this status matches." : "Nothing matches.";
  return [
    q.trim() && h("p.empty", nothing, narrowed && ` Not all is watched: ${narrowed}.`),
    section("What to type", h("span.muted", "Enter opens the best match"), h("dl.details.examples.card", EXAMPLES.map(example))),
  ];
}
