// The health of feeds. The stream tells each change at once. /v1/sources adds what the stream leaves out: feeds that
// hold no entities, times and undecodable items, and everything while the daemon is not ready.

import { request } from "./api.js";

const POLL_MS = 5000;

const nameOf = (source, feed) => `${source}/${feed}`;

export class Health {
  #streamed = new Map();
  #polled = new Map();
  #polledAt = -Infinity;
  #lagging = null;

  apply(frame) {
    if (frame.type === "synced")
      this.#streamed = new Map(frame.feeds.map((feed) => [nameOf(feed.source, feed.feed), feed]));
    else if (frame.type === "feed") this.#streamed.set(nameOf(frame.source, frame.feed), frame);
    else if (frame.type === "feed_removed") {
      this.#streamed.delete(nameOf(frame.source, frame.feed));
      this.#polled.delete(nameOf(frame.source, frame.feed));
    } else return;
    this.#lagging = null;
  }

  /** Ask /v1/sources if that is due, and say whether there is news. */
  async poll() {
    if (performance.now() - this.#polledAt < POLL_MS) return false;
    this.#polledAt = performance.now();
    try {
      const { items } = await (await request("v1/sources", AbortSignal.timeout(2 * POLL_MS))).json();
      const feeds = items.flatMap(({ name: source, feeds }) =>
        feeds.map((feed) => ({ ...feed, source, feed: feed.name })),
      );
      this.#polled = new Map(feeds.map((feed) => [nameOf(feed.source, feed.feed), feed]));
      return true;
    } catch {
      return false; // the stream finds out why, and says so
    }
  }

  feeds(isStreaming) {
    const feeds = new Map(this.#polled);
    for (const [name, feed] of isStreaming ? this.#streamed : []) {
      feeds.set(name, { ...feed, ...feeds.get(name), state: feed.state, error: feed.error, warning: feed.warning });
    }
    return [...feeds].map(([name, feed]) => ({ ...feed, name }));
  }

  /** The feeds that hold entities, or will, and are not live. */
  lagging() {
    return [...this.#streamed.values()].filter((feed) => feed.state !== "live");
  }

  /** "incomplete", "stale" or null, for some tables of one source, in one scope or (undefined) in all. */
  doubt(source, scope, tables) {
    this.#lagging ??= Map.groupBy(this.lagging(), (feed) => feed.scope ?? null);
    const nearby = scope === undefined ? this.lagging() : [null, scope].flatMap((key) => this.#lagging.get(key) ?? []);
    const reports = (feed) =>
      !feed.kinds || tables.some((table) => table?.names.some((name) => feed.kinds.includes(name)));
    const feeds = nearby.filter((feed) => feed.source === source && reports(feed));
    return feeds.some((feed) => !feed.readable) ? "incomplete" : feeds.length ? "stale" : null;
  }
}
