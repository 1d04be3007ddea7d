// Pieces that several views use. None draws more than a page of anything.

import { parseLine } from "./changes.js";
import { h } from "./dom.js";
import { cellText, number, shorten } from "./format.js";
import { LABELS, WORST_FIRST, noCounts } from "./levels.js";
import { amended, entityAddress, here, scopeAddress } from "./location.js";

export const ROWS_PER_PAGE = 50;

export const mark = (level) => h("span.mark", { class: level, "aria-hidden": "true" });
export const status = (level, word) => word && h("span.status", { class: level }, mark(level), shorten(word, 60));
export const flag = (doubt) => doubt && h("span.flag", doubt);
export const empty = (...text) => h("p.empty", text);

export const section = (title, aside, ...content) =>
  h("section", { key: title, "aria-label": title }, h("div.section-head", h("h2", title), aside), content);

export function heading(trail, title, ...badges) {
  const steps = [["Overview", "#/"], ...trail].map(([text, href]) => h("a", { href }, shorten(text, 80)));
  return h(
    "div.heading",
    h("nav.trail", { "aria-label": "Breadcrumb" }, steps),
    h("div.title", h("h1", shorten(title, 300)), badges),
  );
}

export const chip = (href, isCurrent, ...content) =>
  h("a.chip", { href, key: href, "aria-current": isCurrent && "true" }, content);

/** Of things with a `level`: those that the address asks for, worst first, and the links that choose among them. */
export function byLevel(things) {
  const groups = Object.fromEntries(WORST_FIRST.map((level) => [level, []]));
  for (const thing of things) groups[thing.level].push(thing);
  const chosen = WORST_FIRST.find((level) => level === here().show);
  const levels = WORST_FIRST.filter((level) => groups[level].length || level === chosen);
  const chips = levels.map((level) =>
    chip(amended({ show: level }), level === chosen, mark(level), LABELS[level], h("b", number(groups[level].length))),
  );
  const all = chip(amended({ show: null }), !chosen, "All", h("b", number(things.length)));
  return {
    shown: chosen ? groups[chosen] : [].concat(...Object.values(groups)),
    filter: (levels.length > 1 || chosen) && h("nav.chips", { "aria-label": "Filter by status" }, all, chips),
  };
}

export function worstFirst(things, most) {
  const found = [];
  for (const level of WORST_FIRST) {
    for (let i = 0; i < things.length && found.length < most; i++) if (things[i].level === level) found.push(things[i]);
  }
  return found;
}

export function countsOf(partitions) {
  const counts = noCounts();
  for (const partition of partitions) for (const level of WORST_FIRST) counts[level] += partition.counts[level];
  return counts;
}

/** Draw the page of `items` that the address asks for, with links to its neighbours. */
export function paged(items, draw, size = ROWS_PER_PAGE, parameter = "page") {
  const pages = Math.ceil(items.length / size);
  const page = Math.max(1, Math.min(Number.parseInt(here()[parameter], 10) || 1, pages));
  const [first, last] = [(page - 1) * size, Math.min(page * size, items.length)];
  const step = (text, to) =>
    to >= 1 && to <= pages
      ? h("a.chip", { key: text, href: amended({ page: here().page, [parameter]: to }) }, text)
      : h("span.chip", { "aria-disabled": "true" }, text);
  const range = h("span", `${number(first + 1)} to ${number(last)} of ${number(items.length)}`);
  return [
    draw(items.slice(first, last)),
    pages > 1 && h("nav.pager", { "aria-label": "Pages" }, step("Previous", page - 1), range, step("Next", page + 1)),
  ];
}

/** `columns` is [heading, item => content, class]. A column with nothing in it is left out. */
export function table(items, columns, keyOf) {
  const cells = items.map((item) => columns.map(([, content]) => content(item)));
  const used = columns.map((_, i) => cells.some((row) => row[i] || row[i] === 0));
  const head = columns.map(([title], i) => used[i] && h("th", { scope: "col" }, title));
  const cell = (content, i) =>
    used[i] && h("td", { class: columns[i][2], key: i }, typeof content === "string" ? shorten(content, 300) : content);
  const body = items.map((item, n) => h("tr", { key: keyOf(item) }, cells[n].map(cell)));
  return h("div.card.scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Those that say more than each row's name, status and message do. */
function columnsOfKind(rows) {
  const { columns, profile } = rows[0].table;
  const cellsOf = (row) => {
    const texts = parseLine(row.line).row.cells.map((cell, i) => [columns[i]?.name, cellText(cell)]);
    return new Map([...texts, ...Object.entries(profile.cells(row))]);
  };
  const cells = new Map(rows.filter((row) => !row.problem).map((row) => [row, cellsOf(row)]));
  const [first = new Map()] = cells.values();
  const addsTo = (row, cell) => cell && ![row.name, row.word, row.message, "unset"].includes(cell);
  return [...first.keys()]
    .filter((title) => title !== "Message" && [...cells].some(([row, all]) => addsTo(row, all.get(title))))
    .map((title) => [title, (row) => cells.get(row)?.get(title), ["Fields", "Spec"].includes(title) && "prose wide"]);
}

/** Rows of one kind get that kind's columns; a mixture gets the kind's name. */
export function entityTable(rows, { withScope = false } = {}) {
  if (!rows.length) return empty("Nothing here.");
  const isMixed = rows.some((row) => row.table !== rows[0].table);
  const scopeLink = ({ scope }) =>
    h("a.quiet", { href: scopeAddress(scope.source, scope.id) }, shorten(scope.name || scope.source, 80));
  const columns = [
    [
      "Name",
      (row) => h("a", { href: entityAddress(row.key), title: shorten(row.name, 1000) }, shorten(row.name, 120)),
      "name",
    ],
    ["Kind", (row) => (isMixed || withScope) && here().kind !== row.table.kind && row.table.kind],
    ["In", (row) => withScope && scopeLink(row)],
    ["Status", (row) => status(row.level, row.word)],
    ...(isMixed ? [] : columnsOfKind(rows)),
    ["Message", (row) => row.message, "prose"],
  ];
  return table(rows, columns, (row) => entityAddress(row.key));
}

/** Any number of rows, with a filter by status and pages. */
export function entityList(rows, options) {
  const { shown, filter } = byLevel(rows);
  return [filter, paged(shown, (page) => entityTable(page, options))];
}
