// One entity: its status, what it is tied to, its recent changes and every field.

import { fieldsOf, parseLine } from "./changes.js";
import { h } from "./dom.js";
import { fullName, number, shorten } from "./format.js";
import { amended, scopeAddress } from "./location.js";
import { absent, findScopes } from "./view-browse.js";
import { changeList } from "./view-changes.js";
import { entityTable, flag, heading, paged, section, status, worstFirst } from "./widgets.js";

const FIELDS_PER_PAGE = 200;
const RELATED_PER_PAGE = 25;
const LONGEST_VALUE = 4000;
const UNSET = new Set(["null", '""', "{}", "[]"]);

export function entity(app, place) {
  const scopes = findScopes(app.fleet, place);
  const scope = scopes.length === 1 ? scopes[0] : { source: place.source, id: place.scope ?? "", name: place.scope };
  const key = { source: scope.source ?? "", kind: place.kind, scope: scope.id, name: place.name };
  const row = app.fleet.row(key);
  const changes = app.fleet
    .changes()
    .filter((change) => Object.keys(key).every((part) => change.key[part] === key[part]));
  const history = changes.length > 0 && section("Recent changes", null, changeList(changes.slice(0, 10), 12));
  const trail = [
    [key.source, scopeAddress(key.source)],
    [key.scope && scope.name, scopeAddress(key.source, key.scope)],
    [key.kind, scopeAddress(key.source, key.scope || null, key.kind)],
  ].filter(([text]) => text);
  if (!row) return absent(app, place.name, trail, history);
  const { value } = parseLine(row.line);
  return {
    title: fullName(key.kind, row.name),
    content: [
      heading(
        trail,
        fullName(key.kind, row.name),
        status(row.level, row.word),
        flag(app.doubt(key.source, key.scope, [row.table])),
      ),
      row.message && h("p.message.card", { class: row.level }, shorten(row.message, LONGEST_VALUE)),
      !row.problem && row.table.profile.related(row, value, app.fleet).map(relatives),
      history,
      row.line && fieldSection(value, place),
    ],
  };
}

function relatives([title, rows]) {
  if (!rows.length) return null;
  const ordered = worstFirst(rows, rows.length);
  return section(
    title,
    null,
    paged(ordered, (page) => entityTable(page), RELATED_PER_PAGE, title.toLowerCase()),
  );
}

function fieldSection(value, { unset, whole }) {
  const all = fieldsOf(value);
  const set = all.filter(([, text]) => !UNSET.has(text));
  const label = unset ? "Hide empty fields" : `Show ${number(all.length - set.length)} empty`;
  const toggle = set.length < all.length && h("a", { href: amended({ unset: unset ? null : "show" }) }, label);
  const field = ([path, text]) => {
    const isCut = text.length > LONGEST_VALUE && whole !== path;
    const rest = isCut && h("a", { href: amended({ whole: path }) }, ` Show all ${number(text.length)} characters`);
    return h(
      "div",
      { key: path },
      h("dt", shorten(path, 300)),
      h("dd", isCut ? shorten(text, LONGEST_VALUE) : text, rest),
    );
  };
  return section(
    "Fields",
    toggle,
    paged(unset ? all : set, (page) => h("dl.fields.card", page.map(field)), FIELDS_PER_PAGE),
  );
}
