// Says, on every view, why what is shown cannot be taken as the present state.

import { h } from "./dom.js";
import { clock, count, duration, shorten, someOf } from "./format.js";

const describe = (feed) => `${feed.source}/${feed.feed} is ${feed.state}${feed.error ? ` (${feed.error})` : ""}`;
const sentence = (text) => text && `${text[0].toUpperCase()}${shorten(text.slice(1), 600)}.`;

/** {level, title, text, detail}, or null while all is well. */
export function trouble({ stream, fleet, health }) {
  const { phase, reason, verdict, currentAt } = stream;
  const held =
    fleet.isWhole && currentAt && `Showing data from ${clock(currentAt)}, ${duration(Date.now() - currentAt)} ago.`;
  if (phase === "locked") return null;
  if (phase === "disconnected")
    return { level: "red", title: "Disconnected", text: `${sentence(reason)} Trying again.`, detail: held };
  if (phase === "not-ready") {
    const known = new Map(health.feeds(false).map((feed) => [feed.name, describe(feed)]));
    const awaited = someOf(stream.awaited.map((name) => known.get(name) ?? name));
    const text = sentence(awaited ? `waiting: ${awaited}` : reason);
    return { level: "yellow", title: "Not ready", text, detail: held };
  }
  if (phase !== "live") {
    const received = fleet.received !== null && `${count(fleet.received, "entity", "entities")} received.`;
    if (!fleet.isWhole)
      return { level: "busy", title: phase === "syncing" ? "Loading" : "Connecting", detail: received };
    return {
      level: "yellow",
      title: "Catching up",
      text: sentence(reason),
      detail: [held, received].filter(Boolean).join(" "),
    };
  }
  const { ready, stale, incomplete } = verdict;
  const titles = [!ready && "not ready", stale && "stale", incomplete.length > 0 && "incomplete"].filter(Boolean);
  if (!titles.length) return null;
  const effects = [stale && "What is shown may be out of date.", incomplete.length > 0 && "Some data is missing."];
  const cause = someOf(health.lagging().map(describe), 1) || someOf(incomplete, 1);
  const text = effects.filter(Boolean).join(" ");
  return { level: ready ? "yellow" : "red", title: sentence(titles.join(", ")).slice(0, -1), text, detail: cause };
}

export function banner(app, { level, title, text, detail }) {
  const action =
    app.stream.phase === "disconnected"
      ? h("button", { type: "button", onclick: () => app.stream.connect() }, "Try now")
      : level !== "busy" && h("a", { href: "#/feeds" }, "See feeds");
  // A screen reader is told of the trouble, but not of every retry or tick of the clock.
  return h(
    "div.banner",
    { class: level },
    h("strong", title),
    h("p", text, " ", h("span", { "aria-live": "off" }, detail)),
    action,
  );
}
