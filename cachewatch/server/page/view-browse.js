// A source, a model or namespace of it, or one kind in either.

import { ask } from "./ask.js";
import { h } from "./dom.js";
import { number, sentence } from "./format.js";
import { address, entityAddress, here, scopeAddress } from "./place.js";
import { recentChanges } from "./view-changes.js";
import { chip, empty, entityTable, flag, heading, levelChips, pager, section, tiles, verdict } from "./widgets.js";

export function browse(place) {
  const { source, scope, kind, list, show, page, kinds } = place;
  if (!source && !kind && scope === undefined) return absent([], "", { why: ["the address names nothing to browse"] });
  const data = ask("browse", { source, scope, kind, list, show, page, kinds });
  if (data.absent) return absent([], scope || kind || source, data.absent);
  if (data.choices) {
    const choices = tiles(data.choices.map((each) => ({ ...each, kind })));
    return { title: scope, content: [heading([], scope), h("p.notes", "Several have this name. Choose one."), choices] };
  }
  return data.tabs ? scopeView(data, list) : data.list ? kindView(data, source) : sourceView(data, source);
}

/** `why` has the reasons that it may exist all the same. */
export function absent(trail, name, { why }, ...more) {
  const text = why.length
    ? ["The cache cannot tell. It may exist. ", why.map(sentence).join(" ")]
    : ["The cache does not hold this. ", !here().at && "If it appears, it will be shown here."];
  return { title: name || "Not found", content: [heading(trail, name || "Not found"), empty(text), more] };
}

/** What the lists below leave out. */
export const notes = (texts) => texts.length > 0 && h("ul.notes", texts.map((text) => h("li", text)));

function sourceView({ noun, scopes, kinds }, source) {
  const scopeTiles = scopes.items.length ? tiles(scopes.items) : empty("None has this status.");
  return {
    title: source,
    content: [
      heading([], source),
      Object.keys(scopes.counts).length > 0 && section(noun, levelChips(scopes.counts), scopeTiles, pager(scopes)),
      section("Kinds", null, tiles(kinds.items), pager(kinds, "kinds")),
    ],
  };
}

/** An empty list says that there are none only if every feed behind it has delivered. */
const nothing = (doubt) => empty(doubt === "incomplete" ? "Nothing is known of this yet. It may exist, and hold anything." : "Nothing here.");

const entityList = ({ list, doubt }, options) => [
  levelChips(list.counts),
  list.items.length ? entityTable(list.items, options) : nothing(doubt),
  pager(list),
];

function kindView(data, source) {
  return {
    title: data.title,
    content: [
      heading(source ? [[source, scopeAddress(source)]] : [], data.title, flag(data.doubt)),
      notes(data.notes),
      entityList(data, { withScope: data.with_scope }),
    ],
  };
}

function scopeView(data, list) {
  const { source, scope, kind, owner } = data;
  const title = data.in || source;
  const attention = address({ view: "browse", source, scope, list: "attention" });
  const tabs = [
    chip(scopeAddress(source, scope), !data.list, "Summary"),
    h("a.chip", { href: address({ view: "timeline", source, scope }) }, "Timeline"),
    scope && h("a.chip", { href: address({ view: "changes", source, scope }) }, "Changes"),
    data.list && !kind && list && chip(attention, true, "Needs attention"),
    data.tabs.map((tab) => chip(scopeAddress(source, scope, tab.kind), tab.kind === kind, tab.title, h("b", number(tab.total)))),
    owner && h("a.chip", { href: entityAddress(owner) }, "Settings"),
  ];
  const part = (name, { items, total }, href) => {
    const rest = total > items.length && h("a", { href }, `${items.length} of ${number(total)}: show all`);
    return total > 0 && section(name, rest, entityTable(items));
  };
  const summary = () => [
    part("Needs attention", data.attention, attention),
    data.sections.map((each) => part(each.title, each, scopeAddress(source, scope, each.kind))),
    !data.sections.length && nothing(data.doubt),
    scope && recentChanges({ source, scope }),
  ];
  return {
    title,
    content: [
      heading([[source, scopeAddress(source)]], title, verdict(data)),
      h("nav.tabs", { "aria-label": "Kinds" }, tabs),
      notes(data.notes),
      data.list ? entityList(data) : summary(),
    ],
  };
}
