// What has changed since the page was opened.

import { h } from "./dom.js";
import { CHANGES_KEPT } from "./fleet.js";
import { clock, fullName, number, shorten } from "./format.js";
import { entityAddress } from "./location.js";
import { empty, heading, paged, status } from "./widgets.js";

const FIELDS_SHOWN = 12;

export function changes(app, { source, scope }) {
  const isWanted = ({ key }) => scope === undefined || (key.source === source && key.scope === scope);
  const pause = () => {
    app.pausedChanges = app.pausedChanges ? null : app.fleet.changes();
    app.draw();
  };
  const title =
    scope === undefined ? "Recent changes" : `Recent changes in ${app.fleet.scope(source ?? "", scope)?.name || scope}`;
  const note = app.pausedChanges
    ? "Paused: newer changes are not listed."
    : `Since this page was opened, up to ${number(CHANGES_KEPT)}.`;
  return {
    title,
    content: [
      heading(
        [],
        title,
        h("button", { type: "button", onclick: pause }, app.pausedChanges ? "Resume" : "Pause"),
        h("span.muted", note),
      ),
      paged((app.pausedChanges ?? app.fleet.changes()).filter(isWanted), (page) => changeList(page, FIELDS_SHOWN)),
    ],
  };
}

export function changeList(changes, mostFields) {
  if (!changes.length) return empty("Nothing has changed since this page was opened.");
  return h(
    "ol.changes.card",
    changes.map((change) => item(change, mostFields)),
  );
}

function side(tag, text) {
  return text === undefined || text === '""' ? h("i", text ? "empty" : "absent") : h(tag, shorten(text, 200));
}

function item(change, mostFields) {
  const { key, type, fields } = change;
  const exists = type === "added" || type === "updated";
  return h(
    "li",
    { key: change.id },
    h(
      "div.change-head",
      h("a", { href: entityAddress(key) }, shorten(fullName(key.kind, key.name), 120)),
      type !== "updated" && h("span.flag.calm", type),
      exists && change.word !== "unset" && status(change.level, change.word),
      h("time", clock(change.at)),
    ),
    h(
      "div.muted",
      `${key.kind} in ${shorten(change.scopeName || key.source, 80)}`,
      change.isLate && " · found on resync",
    ),
    fields
      .slice(0, mostFields)
      .map(([path, from, to]) =>
        h("div.difference", h("span.path", shorten(path, 200), ":"), " ", side("del", from), " → ", side("ins", to)),
      ),
    fields.length > mostFields && h("div.muted", `and ${number(fields.length - mostFields)} more`),
  );
}
