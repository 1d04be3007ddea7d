// The page's state, and drawing it.

import { hasToken, setToken } from "./api.js";
import { banner, trouble } from "./banner.js";
import { h, patch, visible } from "./dom.js";
import { Fleet } from "./fleet.js";
import { shorten } from "./format.js";
import { Health } from "./health.js";
import { here } from "./location.js";
import { Stream } from "./stream.js";
import { browse } from "./view-browse.js";
import { changes } from "./view-changes.js";
import { entity } from "./view-entity.js";
import { feeds } from "./view-feeds.js";
import { overview } from "./view-overview.js";
import { search } from "./view-search.js";
import { tokenForm } from "./view-token.js";
import { empty, heading, status } from "./widgets.js";

const VIEWS = new Map(Object.entries({ "": overview, browse, entity, changes, feeds, search }));
const SECTIONS = [
  ["", "Overview"],
  ["changes", "Changes"],
  ["feeds", "Feeds"],
];
const SHORTEST_REST_MS = 200;
const LONGEST_REST_MS = 1000;

const part = (id) => document.getElementById(id);
const notice = (title, text) => ({ title, content: [heading([], title), empty(text)] });

export class App {
  fleet = new Fleet();
  health = new Health();
  stream = new Stream(
    (frame, line) => this.#onFrame(frame, line),
    (phase) => this.#onPhase(phase),
  );
  pausedChanges = null;
  tokenProblem = "";
  #timer = null;
  #restUntil = 0;

  feeds() {
    return this.health.feeds(this.stream.phase !== "not-ready");
  }

  isCurrent() {
    return this.stream.phase === "live" && !trouble(this);
  }

  doubt(source, scope, tables) {
    return this.health.doubt(source, scope, tables) ?? (this.stream.phase === "live" ? null : "stale");
  }

  unlock(token) {
    const fitsHeader = /^[!-~]+$/.test(token);
    this.tokenProblem = fitsHeader ? "" : "A token has only ASCII letters, digits and punctuation.";
    this.draw();
    if (!fitsHeader) return;
    setToken(token);
    this.stream.connect();
  }

  /** Once a second: ages move on, and silence is noticed. */
  async tick() {
    this.stream.checkSilence();
    this.drawSoon();
    if (this.stream.isInTouch && !document.hidden && (await this.health.poll())) this.drawSoon();
  }

  drawSoon() {
    this.#timer ??= setTimeout(() => this.draw(), this.#restUntil - performance.now());
  }

  draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const began = performance.now();
    const place = here();
    const problem = trouble(this);
    this.#drawFrame(place, problem);
    const { title, content } = this.#view(place);
    const focused = document.activeElement;
    patch(part("main"), h("div", { key: place.view }, content));
    // Moving an element, as when a tile changes its rank, takes the focus from it.
    if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
    document.title = visible(
      [problem?.title.toUpperCase(), shorten(title, 80), "cachewatch"].filter(Boolean).join(" · "),
    );
    const ended = performance.now();
    this.#restUntil = ended + Math.min(Math.max(SHORTEST_REST_MS, 8 * (ended - began)), LONGEST_REST_MS);
  }

  #drawFrame(place, problem) {
    const isLocked = this.stream.phase === "locked";
    document.body.dataset.phase = this.stream.phase;
    patch(part("banner"), problem && banner(this, problem));
    const link = ([view, text]) => h("a", { href: `#/${view}`, "aria-current": view === place.view && "page" }, text);
    patch(part("sections"), !isLocked && SECTIONS.map(link));
    const forget = () => {
      setToken(null);
      this.stream.lock("");
    };
    patch(
      part("session"),
      !isLocked && (problem ? status(problem.level, problem.title) : status("green", "Live")),
      !isLocked && hasToken() && h("button", { type: "button", key: "forget", onclick: forget }, "Forget token"),
    );
  }

  #view(place) {
    const { phase } = this.stream;
    if (phase === "locked") return tokenForm(this);
    if (!this.fleet.isWhole) return phase === "not-ready" ? feeds(this) : { title: "", content: empty("No data yet.") };
    const view = VIEWS.get(place.view);
    if (!view) return notice("No such view", "The address may be cut short or mistyped.");
    try {
      this.fleet.settle();
      return view(this, place);
    } catch (error) {
      // Or the last view would stay on show, and pass for live.
      console.error(error);
      return notice("This cannot be shown", String(error));
    }
  }

  #onFrame(frame, line) {
    this.fleet.apply(frame, line);
    this.health.apply(frame);
    this.drawSoon();
  }

  #onPhase(phase) {
    if (phase !== "locked") return this.tick();
    this.tokenProblem = hasToken() ? "The daemon does not accept that token." : "";
    setToken(null);
    Object.assign(this, { fleet: new Fleet(), health: new Health(), pausedChanges: null });
    this.draw();
    part("token").focus();
  }
}
