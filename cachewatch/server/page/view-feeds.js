// The health of sources and their feeds.

import { h } from "./dom.js";
import { count, duration, number, shorten, someOf } from "./format.js";
import { scopeAddress } from "./location.js";
import { byLevel, empty, heading, paged, status, table, worstFirst } from "./widgets.js";

const SOURCES_SHOWN = 8;

function rated(app) {
  const isKnown = app.stream.isInTouch;
  return app.feeds().map((feed) => {
    const undecodable = Object.entries(feed.undecodable ?? {}).map(([key, why]) => `${key}: ${why}`);
    const notes = [feed.error, feed.warning, someOf(undecodable)].filter(Boolean).join("; ");
    const level =
      feed.state === "stale" || feed.error ? "red" : feed.state !== "live" ? "busy" : notes ? "yellow" : "green";
    return { ...feed, notes, level: isKnown ? level : "unknown", word: isKnown ? feed.state : `was ${feed.state}` };
  });
}

export function feeds(app) {
  const { shown, filter } = byLevel(rated(app));
  const columns = [
    ["Feed", (feed) => feed.name, "name"],
    ["State", (feed) => status(feed.level, feed.word)],
    ["Not live for", (feed) => feed.state !== "live" && feed.stale_for > 0 && duration(1000 * feed.stale_for)],
    ["Received", (feed) => feed.state !== "live" && feed.received > 0 && number(feed.received)],
    ["Last contact", (feed) => lastContact(feed.last_contact)],
    ["Restarts", (feed) => number(feed.restarts ?? 0)],
    ["Required", (feed) => (feed.required ? "yes" : "no")],
    ["Problem", (feed) => feed.notes && h("span", shorten(feed.notes, 2000)), "prose"],
  ];
  const draw = (page) => (page.length ? table(page, columns, (feed) => feed.name) : empty("No feeds to show."));
  return { title: "Feeds", content: [heading([], "Feeds"), filter, paged(shown, draw)] };
}

/** The stream gives Unix time, and /v1/sources text. */
function lastContact(time) {
  if (time == null) return "never";
  return `${duration(Date.now() - (typeof time === "number" ? 1000 * time : Date.parse(time)))} ago`;
}

/** A line for each source, with the state of its worst feed. */
export function sourceList(app) {
  const sources = [...Map.groupBy(rated(app), (feed) => feed.source).values()].map((all) => ({
    ...worstFirst(all, 1)[0],
    all,
  }));
  if (!sources.length) return empty("There are no feeds.");
  const line = ({ source, feed, level, word, notes, all }) => {
    const live = all.filter((each) => each.state === "live").length;
    // An optional feed fails alone.
    const isPartial = level === "red" && live > 0 && all.every((each) => each.state === "live" || !each.required);
    const tally = live === all.length ? count(live, "feed") : `${number(live)} of ${count(all.length, "feed")} live`;
    return h(
      "li",
      { key: source },
      h(
        "div.change-head",
        h("a", { href: scopeAddress(source) }, source),
        isPartial ? status("yellow", "partly live") : status(level, word),
        h("span.tally", tally),
      ),
      notes && h("div.muted", shorten(`${feed}: ${notes}`, 200)),
    );
  };
  const rest = sources.length - SOURCES_SHOWN;
  return h(
    "ul.changes.card",
    worstFirst(sources, SOURCES_SHOWN).map(line),
    rest > 0 && h("li.muted", `and ${number(rest)} more`),
  );
}
