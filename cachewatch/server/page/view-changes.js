// What changed, newest first: as a view of its own, and as a section of others.

import { ask, peek } from "./ask.js";
import { h } from "./dom.js";
import { clock, duration, fullTime, momentBefore, momentText, number, present, sentence } from "./format.js";
import { address, amended, entityAddress, here, recall, remember, scopeAddress } from "./place.js";
import { chip, empty, heading, orWhyNot, section, status } from "./widgets.js";

const HOW = { found: "first seen", added: "added", removed: "removed", forgotten: "out of sight; it may still exist" };
/** Changes and gaps together, in a section of another view. */
const FEW = 8;

export const hasHistory = () => Boolean(peek("pulse", { at: null })?.history);

/** Draws what a question gives, without holding up the rest of the view. */
export const aside = (name, parameters, draw) =>
  orWhyNot(() => {
    const data = peek(name, parameters);
    return data ? draw(data) : empty("Loading…");
  });

/** How far back the daemon can tell. */
export const reachText = (history, since) =>
  history
    ? `History begins at ${clock(since)}.`
    : `The daemon remembers changes since ${clock(since)}. To keep them all and pick a moment, turn on history.`;

export function changes({ source, scope, kind, name, before, all, until }) {
  const selection = { source, scope, kind, name };
  const paused = recall("paused");
  const data = ask("changes", { ...selection, before, all, until: paused ?? until });
  const title = name ? `Changes to ${data.title}` : `Changes${scope || source ? ` in ${data.in || source}` : ""}`;
  // The list ends with what is on show, whatever has happened since it was made.
  const pause = () => remember("paused", paused ? null : momentText(data.items[0]?.time ?? present()));
  const isLive = !(before || until || here().at);
  const newest = { before: null, until: null };
  const step = (text, to) => h("a.chip", { key: text, href: amended(to), "data-focus": text }, text);
  return {
    title,
    content: [
      heading(
        scope ? [[data.in, scopeAddress(source, scope)]] : [],
        title,
        isLive && h("button", { type: "button", id: "pause", onclick: pause }, paused ? "Resume" : "Pause"),
        paused && h("span.muted", "Paused: newer changes are not listed."),
        (before || until) && [h("span.flag", "Newer changes are not listed"), h("a", { href: amended(newest) }, "Show them")],
        scope && h("a", { href: address({ view: "timeline", source, scope }) }, "Timeline"),
      ),
      (all || data.folded > 0) &&
        h(
          "nav.chips",
          { "aria-label": "Bookkeeping" },
          chip(amended({ all: all ? null : 1 }), all, all ? "Hide bookkeeping" : ["Show bookkeeping", h("b", number(data.folded))]),
        ),
      changeList(data, selection),
      (before || until || data.older) &&
        h(
          "nav.pager",
          { "aria-label": "Pages" },
          (before || until) && step("Newest", newest),
          data.older && step("Older", { before: data.older }),
        ),
    ],
  };
}

/** The latest few changes to the fleet, or to a `source`, `scope`, `kind` or `name`. */
export function recentChanges({ source, scope, kind, name } = {}) {
  const selection = { source, scope: scope || null, kind, name };
  const link = h("a", { href: address({ view: "changes", ...selection }) }, "All changes");
  return section("Recent changes", link, aside("changes", { ...selection, few: 1 }, (data) => changeList(data, selection, FEW)));
}

function changeList({ items, gaps, doubts, since, older, history }, selection, most = Infinity) {
  const lines = [
    ...items.map((item) => [item.time, changeItem(item, selection)]),
    // What a resync found comes after the gap that it happened in.
    ...gaps.map((gap) => [gap.end ? gap.start : Infinity, gapItem(gap)]),
  ].sort(([a], [b]) => (a === b ? 0 : b - a));
  const nothing = `No change was seen ${here().before ? "from there back to" : "since"} ${clock(since)}.`;
  return [
    lines.length > 0 && h("ol.changes.card", lines.slice(0, most).map(([, line]) => line)),
    !items.length && empty(nothing),
    h("div.reach.muted", !older && lines.length <= most && h("p", reachText(history, since)), doubts.map((doubt) => h("p", sentence(doubt)))),
  ];
}

export function gapText({ start, end }) {
  if (!end) return `since ${clock(start)}`;
  return end - start < 1 ? `for a moment at ${clock(start)}` : `from ${clock(start)} to ${clock(end)} (${duration(end - start)})`;
}

const gapItem = (gap) =>
  h("li.gap.hatched", { key: gap.start }, h("b", `Not watching ${gapText(gap)}`), h("div.muted", sentence(gap.why)));

/** The name, leading to the entity. One that is gone is shown as it last was. */
export function subject(item) {
  const { source, kind, scope, name, type, time } = item;
  let href = entityAddress(item);
  if (!item.exists) {
    const at = type === "removed" || type === "forgotten" ? momentBefore(time) : momentText(time);
    const where = hasHistory() ? { view: "entity", at } : { view: "changes" };
    href = address({ ...where, source, kind, scope: scope || null, name });
  }
  return h("a", { href }, item.title);
}

/** With history, it leads to that moment. */
export function when(time) {
  const text = h("time", { title: fullTime(time) }, clock(time));
  const href = amended({ at: momentText(time), before: null, until: here().view === "timeline" ? here().until : null });
  return hasHistory() ? h("a.when", { href, title: "Show this moment", "data-stay": true }, text) : text;
}

/** `before` is the time of a failure that it may have caused. */
export function changeItem(item, { scope, name, before } = {}) {
  const { type, was, health, time, after } = item;
  const key = `${item.source} ${item.kind} ${item.scope} ${item.name} ${time} ${item.id}`;
  const isOpen = recall(key);
  const isNews = type !== "updated" || was;
  const late = after ? `between ${clock(after)} and ${clock(time)}` : "at some time before";
  const opener =
    type !== "updated"
      ? `Show it as it ${health ? "then" : "last"} was`
      : item.more > 0
        ? item.differences.length
          ? `and ${number(item.more)}${item.is_counted ? "" : " or"} more`
          : "Show the fields"
        : item.differences.some((each) => each.is_cut) && "Show in full";
  const brief = item.differences.map((each) => difference(each));
  const whole = (data) => (data.value ? h("pre.value", data.value) : data.differences.map((each) => difference(each, true)));
  const which = { source: item.source, kind: item.kind, scope: item.scope, name: item.name, id: item.id };
  return h(
    "li",
    { key },
    h(
      "div.change-head",
      subject(item),
      type !== "updated" && h("span.flag.calm", HOW[type]),
      was && was.status && [status(was.level, was.status), h("span.muted", "→")],
      isNews && health && status(health.level, health.status),
      before && h("span.muted", `${duration(before - time)} earlier`),
      when(time),
    ),
    h(
      "div.muted",
      [!name && (scope ? item.kind : `${item.kind} in ${item.in}`), after !== null && type !== "found" && `found on resync: it happened ${late}`]
        .filter(Boolean)
        .join(" · "),
    ),
    item.reason && h("div", item.reason),
    isOpen ? aside("change", { ...which, until: momentText(time + 0.01), at: null }, whole) : brief,
    opener &&
      h("button.opener", { type: "button", "aria-expanded": String(Boolean(isOpen)), onclick: () => remember(key, !isOpen) }, isOpen ? "Show less" : opener),
  );
}

function difference({ path, old, new: fresh, is_secret, note, excerpt }, isWhole) {
  const side = (tag, text) => (text === "" ? h("i", "empty") : h(tag, text));
  const line = ([sign, at, text]) => h(sign === "-" ? "del" : sign === "+" ? "ins" : "span", `${at || ""} ${sign} ${text}`);
  let values = [side("del", old), " → ", side("ins", fresh)];
  if (is_secret) values = h("i", `${note ? "may have " : ""}changed (redacted)`);
  else if (old === null) values = [h("i", "added "), side("ins", fresh)];
  else if (fresh === null) values = [h("i", "removed "), side("del", old)];
  else if (excerpt.length) {
    const texts = isWhole && [h("i", "before"), h("pre.value", old), h("i", "after"), h("pre.value", fresh)];
    values = [h("div.excerpt", excerpt.map(line)), texts];
  }
  return h("div.difference", h("span.path", path, ":"), " ", values, note && h("i", ` (${note})`));
}
