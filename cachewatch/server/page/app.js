// Starts the page, and draws the frame with the view that the address names. The daemon decides what there is to show.

import { PENDING, Refusal, askAgain, lock, question, session, sweep, tryToken } from "./ask.js";
import { h, patch, visible } from "./dom.js";
import { clock, duration, fullTime, momentText, present, sentence, setClock, shorten } from "./format.js";
import { address, amended, forgetPlaces, go, here, keepingPlace, startPlaces } from "./place.js";
import { browse } from "./view-browse.js";
import { entity } from "./view-entity.js";
import { job, jobs, pools, reconcilers } from "./view-jobs.js";
import { feeds, overview } from "./view-overview.js";
import { changes } from "./view-changes.js";
import { momentForm, timeline } from "./view-timeline.js";
import { openBest, search } from "./view-search.js";
import { empty, heading, status } from "./widgets.js";

/** Each takes the address's parameters, and gives {title, content}. */
const VIEWS = {
  "": overview,
  changes,
  timeline,
  feeds,
  search,
  jobs,
  job,
  pools,
  reconcilers,
  browse,
  entity,
};
const SECTIONS = [
  ["", "Overview"],
  ["changes", "Changes"],
  ["jobs", "Jobs"],
  ["feeds", "Feeds"],
];
const SECTION_OF = { job: "jobs", pools: "jobs", reconcilers: "jobs" };
/** For how long the last view stays while the next is awaited, so that a quick answer needs no flash of nothing. */
const GRACE_MS = 400;
/** An answer that is older no longer passes for live. */
const BEHIND_MS = 8000;
const TYPING_REST_MS = 120;
const UNSURE = { level: "yellow", title: "Unsure", text: "The daemon cannot say whether its data is current; see its log." };

const part = (id) => document.getElementById(id);
const notice = (title, ...text) => ({ title, content: [heading([], title), empty(text)] });
const seconds = (milliseconds) => milliseconds / 1000;

let movedAt = -Infinity;

function draw({ moved = false } = {}) {
  if (moved) {
    movedAt = performance.now();
    setTimeout(draw, GRACE_MS + 1);
  }
  if (session.isLocked) return drawLocked();
  const place = here();
  const pulse = question("pulse", { at: null });
  const then = place.at ? question("pulse") : pulse;
  const moment = then.answer?.data?.at ?? null;
  // "15m" or "03:00" would mean another moment to whoever is sent the address.
  if (moment && !/^\d{4}-.*Z$/.test(place.at))
    return go(address({ ...place, at: momentText(moment) }), { replace: true, stay: true });
  setClock({ moment });
  const view = drawView(place);
  const asked = sweep();
  const shown = then.answer && view;
  const failure = asked.find((each) => each.failure)?.failure;
  if (!shown && !failure && performance.now() - movedAt < GRACE_MS) return;

  const trouble = troubleOf(asked, failure, shown) ?? then.answer?.data?.trouble ?? (pulse.answer?.error && UNSURE);
  const { title, content } = shown ?? { title: "", content: empty(failure ? "No data yet." : "Loading…") };
  const words = [place.at && "Past", trouble?.title].filter(Boolean);
  const link = ([name, text]) =>
    h("a", { href: address({ view: name }), "aria-current": name === (SECTION_OF[place.view] ?? place.view) && "page" }, text);
  const state = trouble ? status(trouble.level, trouble.title) : shown ? status("green", "Live") : status("busy", "Loading");
  keepingPlace(
    () => {
      document.body.dataset.phase = failure ? "disconnected" : "open";
      document.body.toggleAttribute("data-past", Boolean(place.at));
      patch(part("banner"), place.at && pastBanner(moment), trouble && banner(trouble, moment));
      patch(part("sections"), SECTIONS.filter(([name]) => name !== "jobs" || pulse.answer?.data?.jobs).map(link));
      patch(
        part("session"),
        pulse.answer?.data && momentForm(),
        place.at ? status("past", "Past") : state,
        session.token && h("button", { type: "button", key: "forget", onclick: () => lock("") }, "Forget token"),
      );
      patch(part("main"), h("div", { key: place.view }, content));
      document.documentElement.style.setProperty("--banners", `${part("banner").offsetHeight}px`);
    },
    !shown ? "none" : asked.every((each) => each.answer) ? "whole" : "part",
  );
  setTitle(...words.map((word) => word.toUpperCase()), moment && clock(moment), shorten(title, 80));
}

function setTitle(...parts) {
  document.title = visible([...parts, "cachewatch"].filter(Boolean).join(" · "));
}

/** Null while its answer is awaited. */
function drawView(place) {
  if (!Object.hasOwn(VIEWS, place.view)) return notice("No such view", "The address may be cut short or mistyped.");
  try {
    return VIEWS[place.view](place);
  } catch (error) {
    if (error === PENDING) return null;
    // Or the last view would stay on show, and pass for live.
    if (!(error instanceof Refusal)) console.error(error);
    if (error.code === "not_ready") return notice("Not known yet", "It may exist. ", sentence(error.message));
    const isAboutTime = place.at && ["at", "history"].includes(error.parameter);
    return notice(isAboutTime ? "That moment cannot be shown" : "This cannot be shown", sentence(error.message));
  }
}

/** What only the tab can know: that the daemon does not answer, or that its answers are old. */
function troubleOf(asked, failure, shown) {
  const followed = asked.filter((each) => each.isFollowed && each.answer);
  const behind = Math.max(0, ...followed.map((each) => Date.now() - each.currentAt));
  const since = shown && !here().at && present() - seconds(behind);
  if (failure) return { level: "red", title: "Disconnected", text: `No answer from the daemon: ${failure}. Trying again.`, since };
  if (behind < BEHIND_MS || !since || asked.some((each) => each.answer?.data?.trouble)) return null;
  return { level: "yellow", title: "Behind", text: "This view is being brought up to date.", since };
}

function banner({ level, title, text, cause, since }, moment) {
  const old = since && `${clock(since)}, ${duration((moment ?? present()) - since)} ${moment ? "earlier" : "ago"}`;
  const action = cause
    ? h("a", { href: address({ view: "feeds" }) }, "See feeds")
    : h("button", { type: "button", onclick: askAgain }, "Try now");
  // A screen reader is told of the trouble, but not of every retry or tick of the clock.
  const details = h("span", { "aria-live": "off" }, old && `Showing data from ${old}. `, cause);
  return h("div.banner", { class: level, key: "trouble" }, h("strong", title), h("p", text, " ", details), action);
}

function pastBanner(moment) {
  const ago = moment && h("i", { "aria-live": "off" }, `, ${duration(present() - moment)} ago`);
  return h(
    "div.banner.past",
    h("strong", "Past"),
    h("p", moment ? ["As it was on ", h("b", fullTime(moment)), ago] : "This is not the present."),
    h("a.back", { href: amended({ at: null, page: here().page }), "data-stay": true }, "Back to now"),
  );
}

/** The field has no name and the policy allows no form to be sent, so a token cannot reach an address. */
function drawLocked() {
  const isNew = document.body.dataset.phase !== "locked";
  const checking = session.token && question("pulse", { at: null });
  sweep();
  if (isNew) forgetPlaces();
  const submit = (event) => {
    event.preventDefault();
    const token = part("token").value.trim();
    part("token").value = "";
    tryToken(token);
  };
  const waiting = checking?.failure ? `No answer from the daemon: ${checking.failure}. Trying again.` : "Checking…";
  const form = h(
    "form.token.card",
    { onsubmit: submit },
    h("h1", "This daemon needs a token"),
    h("p.muted", "Use a line of its token_file. It is kept until you close this tab."),
    h("label", { for: "token" }, "Token"),
    h("input", { id: "token", type: "password", required: true, autocomplete: "off", "aria-describedby": "problem" }),
    h("p", { id: "problem", role: "alert", class: checking && !checking.failure ? "muted" : "problem" }, checking ? waiting : session.problem),
    h("button.primary", { type: "submit" }, "Connect"),
  );
  document.body.dataset.phase = "locked";
  document.body.removeAttribute("data-past");
  for (const id of ["banner", "sections", "session"]) patch(part(id));
  patch(part("main"), form);
  setTitle("Token needed");
  if (isNew) part("token").focus();
}

// The ties to the browser: keys, the search field and the clock.

const main = part("main");
const searchField = part("search");
let typing = null;

/** A search is one step of history, however many keys it took. */
function searchNow() {
  const { view, show } = here();
  const isOpen = view === "search";
  if (isOpen || searchField.value) go(address({ view: "search", q: searchField.value, show: isOpen ? show : null }), { replace: isOpen });
}

searchField.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(searchNow, TYPING_REST_MS);
});
searchField.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing && searchField.value.trim()) {
    searchNow();
    openBest();
    draw();
  }
  if (event.key !== "Escape") return;
  event.preventDefault();
  main.focus({ preventScroll: true });
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  searchField.focus();
  searchField.select();
});
document.addEventListener("visibilitychange", () => document.hidden || askAgain());
part("skip").addEventListener("click", () => main.focus());

session.onChange = draw;
setInterval(() => document.hidden || draw(), 1000);
startPlaces((how) => {
  if (how?.moved) {
    clearTimeout(typing);
    searchField.value = here().q ?? "";
  }
  draw(how);
});
