// One entity: its status, what it is tied to, its changes and every field.

import { ask } from "./ask.js";
import { h } from "./dom.js";
import { clock, count, momentBefore, number } from "./format.js";
import { address, amended, scopeAddress } from "./place.js";
import { absent, notes } from "./view-browse.js";
import { recentChanges } from "./view-changes.js";
import { job } from "./view-jobs.js";
import { cellOf, entityTable, flag, heading, marks, pager, section, status } from "./widgets.js";

export function entity({ view, ...place }) {
  const data = ask("entity", place);
  if (data.job) return job({ id: data.job });
  if (data.choices) return choice(place.name, data);
  if (data.absent) {
    const { key, gone, title: name } = data;
    const changes = key.source && key.kind && key.name && recentChanges(key);
    if (!gone) return absent(trail(key), name, data.absent, changes);
    return { title: name, content: [heading(trail(key), name), departure(gone), notes(data.absent.why), changes] };
  }
  const { entity: row, title } = data;
  const timeline = data.timeline && h("a", { href: address({ view: "timeline", ...data.timeline }) }, "Timeline");
  const unwatched = data.ties.filter((tie) => !tie.is_watched && !tie.lacking.length).map((tie) => tie.title);
  return {
    title,
    content: [
      heading(trail(row), title, status(row.level, row.status), marks(row), flag(data.doubt), timeline),
      row.reason && h("p.message.card", { class: row.level }, row.reason),
      notes(data.notes),
      facts(row),
      data.ties.map((tie) => tied(tie, row)),
      unwatched.length > 0 && notes([`Not watched, so not shown: ${unwatched.join(", ")}.`]),
      recentChanges(row),
      data.fields && fields(data.fields, place),
    ],
  };
}

const trail = ({ source, scope, kind, kind_title, in: scopeName }) =>
  [
    [source, scopeAddress(source)],
    [scopeName, scopeAddress(source, scope)],
    [kind_title, scopeAddress(source, scope || null, kind)],
  ].filter(([text]) => text);

function choice(name, { choices, total }) {
  const rest = total > choices.length && ` These are ${choices.length} of ${number(total)}.`;
  const text = h("p.notes", "This address could mean more than one. Choose among those that exist.", rest);
  return { title: name, content: [heading([], name), text, entityTable(choices, { withScope: true })] };
}

/** A resync finds a removal late. Until then the cache had it, so the moment before still shows it. */
function departure({ key, type, time, after }) {
  const when = after ? `between ${clock(after)} and ${clock(time)}` : `at ${clock(time)}`;
  const text = type === "removed" ? `It was removed ${when}.` : `It went out of sight ${when}, and may still exist.`;
  const href = address({ view: "entity", ...key, at: momentBefore(time) });
  return h("p.message.card.plain", text, " ", h("a", { href }, "See it as it last was"));
}

/** Its row of its kind's table. */
function facts(row) {
  const cells = row.cells.map(([title]) => [title, cellOf(row, title)]);
  const fact = ([title, content]) => content && h("div", { key: title }, h("span.muted", title), " ", content);
  return cells.some(([, content]) => content) && h("div.cells.card", cells.map(fact));
}

function tied(tie, row) {
  const { title, items, lacking, is_watched } = tie;
  const withScope = items.some((each) => each.scope && each.scope !== row.scope);
  const why = is_watched ? "is not in the cache: it is gone, or not watched" : "is not watched";
  return (
    items.length + lacking.length > 0 &&
    section(
      title,
      null,
      items.length > 0 && entityTable(items, { withScope, withKind: tie.is_open }),
      lacking.map((name) => h("p.notes", h("b", name), ` ${why}.`)),
      pager(tie, tie.parameter),
    )
  );
}

function fields(list, { unset, page }) {
  const label = unset ? "Hide empty fields" : `Show ${number(list.empty)} empty`;
  const toggle = list.empty > 0 && h("a", { href: amended({ unset: unset ? null : "show" }), "data-stay": true }, label);
  const field = ({ path, text, rest, is_whole }) => {
    const more = `… ${count(rest, "more character")}`;
    const link = is_whole ? h("i.muted", more) : h("a", { href: amended({ whole: path, page }), "data-stay": true }, more);
    return h("div", { key: path }, h("dt", path), h("dd", text, rest > 0 && link));
  };
  return section("Fields", toggle, h("dl.fields.card", list.items.map(field)), pager(list));
}
