// Pieces that several views use.

import { Refusal } from "./ask.js";
import { h } from "./dom.js";
import { age, cellText, count, number, sentence, shorten } from "./format.js";
import { address, amended, entityAddress, here, scopeAddress } from "./place.js";

/** The levels of health that the daemon gives, worst first. Each has a shape and a word as well as a colour. */
export const LABELS = {
  red: "Failing",
  yellow: "Warning",
  unknown: "Unknown",
  busy: "Busy",
  green: "Healthy",
  plain: "Other",
};

export const mark = (level) => h("span.mark", { class: level, "aria-hidden": "true" });
export const status = (level, word) => word && h("span.status", { class: level }, mark(level), shorten(word, 60));
export const flag = (doubt) => doubt && h("span.flag", { class: doubt === "checking" && "calm" }, doubt);
export const verdict = ({ level, doubt }) => [level !== "plain" && status(level, LABELS[level]), flag(doubt)];
export const empty = (...text) => h("p.empty", text);
export const andMore = (n) => n > 0 && h("li.muted", `and ${number(n)} more`);

/** What `draw` gives, or the daemon's reason for having no answer, which then takes nothing else with it. */
export function orWhyNot(draw) {
  try {
    return draw();
  } catch (error) {
    if (error instanceof Refusal) return empty(sentence(error.message));
    throw error;
  }
}

export const section = (title, aside, ...content) =>
  h("section", { key: title, "aria-label": title }, h("div.section-head", h("h2", title), aside), content);

/** `trail` is [text, address] for each step after the overview. */
export function heading(trail, title, ...badges) {
  const steps = [["Overview", address({})], ...trail].map(([text, href]) => h("a", { href }, shorten(text, 80)));
  return h(
    "div.heading",
    h("nav.trail", { "aria-label": "Breadcrumb" }, steps),
    h("div.title", h("h1", shorten(title, 300)), badges),
  );
}

export const chip = (href, isCurrent, ...content) =>
  h("a.chip", { href, key: href, "aria-current": isCurrent && "true", "data-stay": true }, content);

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/** The links that set `parameter`. Each choice is {value, level, word, count}, where the count may be unknown. */
export function filterChips(parameter, choices) {
  const chosen = choices.find(({ value }) => value === here()[parameter])?.value ?? null;
  const total = sum(choices.map((each) => each.count));
  const one = ({ value, level, word, count: n }) =>
    chip(amended({ [parameter]: value }), value === chosen, level && mark(level), word, n >= 0 && h("b", number(n)));
  return h("nav.chips", { "aria-label": "Filter by status" }, [{ value: null, word: "All", count: total }, ...choices].map(one));
}

/** From the daemon's count for each level. Without counts, it offers the two that are troubles. */
export function levelChips(counts) {
  const levels = counts ? Object.keys(LABELS).filter((level) => counts[level] || level === here().show) : ["red", "yellow"];
  const choice = (level) => ({ value: level, level, word: LABELS[level], count: counts ? (counts[level] ?? 0) : NaN });
  return (levels.length > 1 || levels.includes(here().show)) && filterChips("show", levels.map(choice));
}

/** The links to the neighbours of one of the daemon's pages. */
export function pager({ page, size, total }, parameter = "page") {
  const pages = Math.ceil(total / size);
  const step = (text, to) => {
    if (to < 1 || to > pages) return h("span.chip", { "aria-disabled": "true" }, text);
    const href = amended({ page: here().page, [parameter]: to });
    return h("a.chip", { key: text, href, "data-focus": `${text} ${parameter}` }, text);
  };
  const range = h("span", `${number((page - 1) * size + 1)} to ${number(Math.min(page * size, total))} of ${number(total)}`);
  return pages > 1 && h("nav.pager", { "aria-label": "Pages" }, step("Previous", page - 1), range, step("Next", page + 1));
}

/**
 * `columns` is [heading, item => content, class]. A column with nothing in it is left out. On a narrow screen each
 * row is a block: the classes "name" and "state" lead it, "prose" gets a line of its own, and the rest are labelled.
 */
export function table(items, columns, keyOf) {
  const cells = items.map((item) => columns.map(([, content]) => content(item)));
  const used = columns.map((_, i) => cells.some((row) => row[i] || row[i] === 0));
  const head = columns.map(([title], i) => used[i] && h("th", { scope: "col" }, title));
  const cell = (content, i) => used[i] && h("td", { class: columns[i][2], key: i, "data-label": columns[i][0] }, content);
  const body = items.map((item, n) => h("tr", { key: keyOf(item) }, cells[n].map(cell)));
  return h("div.card.scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

const textOf = (row, title) => cellText(row.cells?.find(([each]) => each === title)?.[1]);

/** A cell of an `entity_row`, as a link if it names another entity. */
export function cellOf(row, title) {
  const name = textOf(row, title);
  return name && row.links[title] ? h("a", { href: entityAddress({ ...row.links[title], name }) }, name) : name;
}

/** Such as "dying". */
export const marks = (row) => row.marks.map((word) => [" ", h("span.tag", { "data-word": word }, word)]);

function columnsOfKind(rows) {
  const isLong = (title) => rows.some((row) => textOf(row, title).length > 60);
  return (rows[0].cells ?? []).map(([title]) => [title, (row) => cellOf(row, title), isLong(title) && "long"]);
}

/** Of the daemon's `entity_row`s. Rows of one kind get that kind's columns; a mixture gets the kind's name. */
export function entityTable(rows, { withScope = false, withKind = false } = {}) {
  const isMixed = rows.some((row) => row.kind !== rows[0].kind || row.source !== rows[0].source);
  const hasSources = rows.some((row) => row.source !== rows[0].source);
  const place = (row) => [(hasSources || !row.in) && row.source, row.in].filter(Boolean).join(":");
  const scopeLink = (row) => h("a.quiet", { href: scopeAddress(row.source, row.scope) }, place(row));
  const name = (row) => [row.nested && h("span.nested"), h("a", { href: entityAddress(row) }, row.title), marks(row)];
  const columns = [
    ["Name", name, "name"],
    ["Kind", (row) => (isMixed || withKind || (withScope && here().kind !== row.kind)) && row.kind],
    ["In", (row) => withScope && scopeLink(row)],
    ["Status", (row) => status(row.level, row.status), "state"],
    ...(isMixed ? [["When", (row) => row.time && `${age(row.time)} ago`]] : columnsOfKind(rows)),
    ["Message", (row) => row.reason, "prose"],
  ];
  return table(rows, columns, entityAddress);
}

/** {title, source, scope, kind, view, level, doubt, troubles: [{title, in, status, reason}], more, counts, note} */
function tile(data) {
  const { title, level, doubt, troubles = [], more, counts = {}, note } = data;
  const href = data.view ? address({ view: data.view }) : scopeAddress(data.source, data.scope, data.kind);
  const cut = title.indexOf("/") + 1;
  const trouble = (each) =>
    h(
      "li",
      h("b", each.title),
      each.in && h("span.muted", ` in ${each.in}`),
      ` ${[each.status, shorten(each.reason, 200)].filter(Boolean).join(": ")}`,
    );
  const contents = Object.entries(counts).map(([noun, n]) => count(n, noun));
  return h(
    "a.tile.card",
    { href, key: href + data.kind, class: `${level} ${doubt ? "doubted" : ""}` },
    h("h3", h("span.owner", title.slice(0, cut)), title.slice(cut)),
    h("div.verdict", verdict(data)),
    troubles.length > 0 && h("ul", troubles.map(trouble), andMore(more)),
    note && h("p.muted", note),
    h("p.contents", contents.join(" · ")),
  );
}

export const tiles = (all) => h("div.tiles", all.map(tile));
