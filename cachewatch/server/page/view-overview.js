// The whole fleet: models, the kinds of other sources, and the health of feeds.

import { ask } from "./ask.js";
import { h } from "./dom.js";
import { age, count, number, sentence } from "./format.js";
import { address, scopeAddress } from "./place.js";
import { recentChanges } from "./view-changes.js";
import { recentFailures } from "./view-timeline.js";
import { andMore, empty, heading, levelChips, pager, section, status, sum, table, tiles } from "./widgets.js";

export function overview({ page, show }) {
  const { models, others, sources, source_count, entities } = ask("overview", { page, show });
  const modelCount = sum(Object.values(models.counts));
  const modelTiles = models.items.length ? tiles(models.items) : empty("No model has this status.");
  const sections = [
    modelCount > 0 && section("Models", levelChips(models.counts), modelTiles, pager(models)),
    ...others.map((each) => section(each.source, h("a", { href: scopeAddress(each.source) }, each.rest), tiles(each.tiles))),
  ].filter(Boolean);
  const totals = [modelCount > 0 && count(modelCount, "model"), entities > 0 && count(entities, "entity")];
  const isWaiting = sources.some((source) => source.live < source.feeds);
  return {
    title: "Overview",
    content: [
      h("div.heading", h("div.title", h("h1", "Overview"), h("span.muted", totals.filter(Boolean).join(" · ")))),
      h(
        "div.columns",
        h("div", sections.length ? sections : empty(isWaiting ? "No data yet." : "There are no models or objects.")),
        h(
          "aside",
          recentFailures(),
          section("Feeds", h("a", { href: address({ view: "feeds" }) }, "Details"), sourceList(sources, source_count)),
          recentChanges(),
        ),
      ),
    ],
  };
}

function sourceList(sources, total) {
  if (!total) return empty("There are no feeds.");
  const line = ({ source, level, state, live, feeds, problem }) =>
    h(
      "li",
      { key: source },
      h(
        "div.change-head",
        h("a", { href: scopeAddress(source) }, source),
        status(level, state),
        h("span.tally", live === feeds ? count(live, "feed") : `${number(live)} of ${count(feeds, "feed")} live`),
      ),
      problem && h("div.muted", problem),
    );
  return h("ul.changes.card", sources.map(line), andMore(total - sources.length));
}

export function feeds({ page, show }) {
  const list = ask("feeds", { page, show });
  const columns = [
    ["Feed", (feed) => feed.name, "name"],
    ["State", (feed) => status(feed.level, feed.state), "state"],
    ["Not live for", (feed) => feed.since && age(feed.since)],
    ["Received", (feed) => feed.received > 0 && number(feed.received)],
    ["Last contact", (feed) => "contact" in feed && (feed.contact ? `${age(feed.contact)} ago` : "never")],
    ["Restarts", (feed) => "restarts" in feed && number(feed.restarts)],
    ["Required", (feed) => (feed.required ? "yes" : "no")],
    ["Problem", (feed) => feed.problem, "prose"],
  ];
  return {
    title: "Feeds",
    content: [
      heading([], "Feeds"),
      list.history && h("p.message.card.yellow", sentence(`history: ${list.history}`)),
      levelChips(list.counts),
      list.items.length ? table(list.items, columns, (feed) => feed.name) : empty("No feeds to show."),
      pager(list),
    ],
  };
}
