// The whole fleet: models, the kinds of other sources, feeds and the latest changes.

import { h } from "./dom.js";
import { count } from "./format.js";
import { scopeAddress } from "./location.js";
import { kindSummary, modelSummaries, spanSources, tiles } from "./tiles.js";
import { changeList } from "./view-changes.js";
import { sourceList } from "./view-feeds.js";
import { byLevel, empty, paged, section, worstFirst } from "./widgets.js";

const TILES_PER_PAGE = 24; // few enough that the other sources stay within reach
const KINDS_SHOWN = 12;
const CHANGES_SHOWN = 6;

export function overview(app) {
  const { fleet } = app;
  const models = modelSummaries(app);
  const { shown, filter } = byLevel(models);
  const draw = (page) => (page.length ? tiles(page, spanSources(models)) : empty("No model has this status."));
  const sources = new Set(app.feeds().map((feed) => feed.source));
  const others = Map.groupBy(
    fleet.tables().filter((table) => table.origin !== "juju"),
    (table) => table.source,
  );
  const sections = [
    models.length > 0 && section("Models", filter, paged(shown, draw, TILES_PER_PAGE)),
    ...[...others].map(([source, tables]) => {
      const kinds = tables.map((table) => kindSummary(app, table));
      if (!sources.has(source) && kinds.every((kind) => kind.size === 0)) return false; // it was taken out of the config
      const label =
        kinds.length > KINDS_SHOWN
          ? `All ${kinds.length} kinds`
          : tables[0].origin === "kubernetes"
            ? "Namespaces"
            : "Browse";
      return section(source, h("a", { href: scopeAddress(source) }, label), tiles(worstFirst(kinds, KINDS_SHOWN)));
    }),
  ].filter(Boolean);
  const totals = [models.length > 0 && count(models.length, "model"), count(fleet.size, "entity", "entities")];
  return {
    title: "Overview",
    content: [
      h("div.heading", h("div.title", h("h1", "Overview"), h("span.muted", totals.filter(Boolean).join(" · ")))),
      h(
        "div.columns",
        h("div", sections.length ? sections : empty("The cache holds no models or objects.")),
        h(
          "aside",
          section("Feeds", h("a", { href: "#/feeds" }, "Details"), sourceList(app)),
          section(
            "Recent changes",
            h("a", { href: "#/changes" }, "All"),
            changeList(fleet.changes().slice(0, CHANGES_SHOWN), 2),
          ),
        ),
      ),
    ],
  };
}
