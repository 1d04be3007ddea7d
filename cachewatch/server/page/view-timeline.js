// Health over time: what failed and what changed just before, a lane for each unit or Pod, and picking a moment.

import { ask } from "./ask.js";
import { h } from "./dom.js";
import { clock, duration, fullTime, momentText, number, present, sentence } from "./format.js";
import { address, amended, go, here, scopeAddress } from "./place.js";
import { aside, changeItem, gapText, hasHistory, reachText, subject, when } from "./view-changes.js";
import { LABELS, chip, empty, heading, mark, pager, section, status } from "./widgets.js";

const SPANS = [[900, "15m"], [3600, "1h"], [21600, "6h"], [86400, "24h"], [604800, "7d"]];
const TICKS = [1, 10, 60, 300, 900, 3600, 7200, 21600, 86400, 172800, 2592000, 7776000];
const ENDINGS = { removed: "removed", forgotten: "out of sight" };
const hours = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
const days = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

const narrow = matchMedia("(max-width: 760px)");

const timeOf = (text) => Date.parse(text) / 1000;

/** Where the span ends, or null for now. It stays put while moments within it are picked. */
function endOf({ at, until }, span) {
  const [moment, given] = [timeOf(at), timeOf(until)];
  if (Number.isNaN(moment)) return at ?? null;
  if (given - span <= moment && moment <= given) return until;
  return moment + span / 4 < present() ? momentText(moment + span / 4) : null;
}

export function timeline(place) {
  const { source, scope, application, page, incidents, first } = place;
  const span = place.span ?? 3600;
  const data = ask("timeline", { source, scope, application, span, page, incidents, first, at: endOf(place, Number(span)) });
  const title = `Timeline of ${application ?? data.in}`;
  const shift = (text, to) => chip(amended({ at: to && momentText(to), until: to && momentText(to) }), false, text);
  const later = data.until + Number(span);
  const controls = h(
    "nav.chips",
    { "aria-label": "Span" },
    SPANS.map(([seconds, text]) => chip(amended({ span: seconds, until: null }), seconds === Number(span), text)),
    data.history && (data.is_cut || data.known_since <= data.since + 1) && shift("Earlier", Math.max(data.since, data.known_since)),
    place.at && shift("Later", later < present() ? later : null),
  );
  const failed = data.incidents.items.map((each) => incident(each, data));
  return {
    title,
    content: [
      heading(
        [[data.in, scopeAddress(source, scope)]],
        title,
        application && h("a", { href: amended({ application: null }) }, `All of ${data.in}`),
        h("a", { href: address({ view: "changes", source, scope }) }, "Changes"),
      ),
      section(
        "What failed",
        controls,
        failed.length ? failed : empty(`Nothing was seen to start failing since ${clock(data.known_since)}.`),
        pager(data.incidents, "incidents"),
      ),
      section("Lanes", legend(), chart(data, place.at ? timeOf(place.at) : null), pager(data.lanes), notes(data)),
    ],
  };
}

function failure(item) {
  const { time, after, end, times } = item;
  const outcome = end && (ENDINGS[end.how] ?? status("green", "recovered"));
  const ending = end ? [outcome, ` at ${clock(end.time)}, after ${duration(end.time - time)}`] : h("b", "no recovery seen");
  const late = after === null ? "" : `Found on resync: it began ${after ? `after ${clock(after)}` : "earlier"}; `;
  return h(
    "li",
    h("div.change-head", subject(item), status(item.level, item.status), when(time)),
    item.reason && h("div", item.reason),
    h("div.muted", late, times > 1 && `${number(times)} times; `, ending),
  );
}

function incident({ time, failures, more, causes, causes_since }, data) {
  const cause = (edit) => changeItem(edit, { scope: edit.scope, before: time });
  const lanes = () => document.getElementById("lanes").focus();
  const rest = more > 0 && h("li", h("button.opener", { type: "button", onclick: lanes }, `and ${number(more)} more, in the lanes`));
  return h(
    "div.incident.card",
    { key: time, class: failures[0].level },
    h("div", h("h3", `Began at ${clock(time)}`), h("ol.changes", failures.map(failure), rest)),
    h(
      "div",
      h("h3", "Changed just before"),
      h("ol.changes", causes.length ? causes.map(cause) : h("li.muted", `No change of settings was seen since ${clock(Math.max(causes_since, data.known_since))}.`)),
    ),
  );
}

/** For the overview. Each incident leads to its timeline. */
export function recentFailures() {
  const item = ({ id, time, failures, more }) => {
    const { source, scope } = failures[0];
    const end = here().at ? timeOf(here().at) : present();
    const [span] = SPANS.find(([seconds]) => seconds >= end - time + 1800) ?? SPANS.at(-1);
    const href = address({ view: "timeline", source, scope: scope || null, span, first: id, until: here().at });
    const rest = more > 0 && h("li", h("a", { href }, `and ${number(more)} more`));
    const head = h("h3", failures[0].in, h("a", { href }, "What happened"));
    return h("div.incident.card", { key: `${scope} ${time}`, class: failures[0].level }, h("div", head, h("ol.changes", failures.map(failure), rest)));
  };
  const draw = (data) => [
    data.items.map(item),
    pager(data, "incidents"),
    h("p.reach.muted", data.total ? "Seen since" : "None was seen since", ` ${clock(data.since)}.`, data.has_gaps && " Not all of that time was watched."),
  ];
  return section("Recent failures", null, aside("incidents", { incidents: here().incidents }, draw));
}

function legend() {
  const sample = (level) => h("span", h("span.sample", h("span.stretch", { class: level })), LABELS[level]);
  return h(
    "div.legend.muted",
    ["red", "yellow", "busy", "green"].map(sample),
    h("span", h("span.sample.hatched"), "Not watching"),
    h("span", h("span.diamond"), "Change"),
  );
}

function chart(data, moment) {
  const { since, until, lanes } = data;
  if (!lanes.total) return empty("No unit or Pod is known in this span.");
  const percent = (time) => (100 * (Math.min(Math.max(time, since), until) - since)) / (until - since);
  const at = (time) => `left: ${percent(time)}%`;
  const over = (start, end) => `${at(start)}; width: ${percent(end) - percent(start)}%`;
  const unseen = data.known_since > since + 1 ? [{ start: since, end: data.known_since, why: "Not known" }] : [];
  const overlay = [
    [...unseen, ...data.gaps].map((gap) => h("span.hatched", { style: over(gap.start, gap.end ?? until), title: `${gap.why}, ${gapText(gap)}` })),
    moment && h("span.cursor", { style: at(moment) }),
  ];
  const pick = (time, replace) => {
    const to = Math.min(Math.max(time, since, data.known_since), until);
    go(amended({ at: momentText(to), until: momentText(until), page: here().page }), { stay: true, replace });
  };
  const onclick = ({ target, currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    if (!data.history || target.closest("a")) return;
    // A stretch may be drawn wider than it lasted.
    const { start = since, end = until } = target.closest(".stretch")?.dataset ?? {};
    const time = since + ((until - since) * (clientX - left)) / width;
    pick(time < Number(start) || time >= Number(end) - 0.001 ? Number(start) : time);
  };
  const stretch = ({ start, end, level, status: word, reason }) => {
    const label = `${[word || LABELS[level], reason].filter(Boolean).join(": ")}, ${clock(start)} to ${clock(end)}`;
    const attributes = { class: level, style: over(start, end), title: label, "aria-label": label, role: "img" };
    return h("span.stretch", { ...attributes, "data-start": start, "data-end": end }, ["red", "yellow"].includes(level) && word);
  };
  const isUnwatched = data.gaps.some(({ start, end }) => start <= (moment ?? until) && (!end || (moment ?? until) < end));
  const lane = (item) => {
    const then = item.segments.findLast(({ start, end }) => start <= (moment ?? until) + 0.001 && (moment ?? until) <= end + 0.001);
    const link = subject({ ...item, exists: item.gone ? moment && then : !moment || then, type: item.gone, time: item.time ?? item.segments[0]?.start });
    const title = isUnwatched ? `Not watching; last seen as ${then?.status}` : then?.status;
    const state = then ? h("span", { title }, mark(isUnwatched ? "unknown" : then.level)) : mark("plain");
    return h(
      "li.lane",
      { key: `${item.kind} ${item.name}` },
      h("div.label", state, link, item.gone && h("span.muted", ENDINGS[item.gone])),
      h("div.track", { onclick }, item.segments.map(stretch), overlay),
    );
  };
  const edit = ({ source, scope, title, time, text }) => {
    const label = `${clock(time)} ${title}: ${text}`;
    const href = address({ view: "changes", source, scope: scope || null, until: momentText(time), at: null });
    return h("a.diamond", { href, style: at(time), title: label, "aria-label": label });
  };
  const turns = [...lanes.items.flatMap((item) => item.segments.map((each) => each.start)), ...data.edits.map((each) => each.time)];
  const onkeydown = (event) => {
    const [from, step] = [timeOf(here().at) || until, (until - since) / 60];
    const to = {
      ArrowLeft: from - step,
      ArrowRight: from + step,
      PageUp: Math.max(since, ...turns.filter((time) => time < from - 0.002)),
      PageDown: Math.min(until, ...turns.filter((time) => time > from)),
      Home: since,
      End: until,
    }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    pick(to, Boolean(here().at));
  };
  const slider = data.history && {
    id: "moment",
    role: "slider",
    tabindex: 0,
    "aria-label": "Moment",
    "aria-valuemin": Math.floor(since),
    "aria-valuemax": Math.ceil(until),
    "aria-valuenow": Math.round(moment ?? until),
    "aria-valuetext": moment ? fullTime(moment) : "now",
    onkeydown,
  };
  const ticks = ticksOf(since, until).map(([time, text]) => h("span.tick", { style: at(time) }, text));
  return h(
    "ol.lanes.card",
    { id: "lanes", tabindex: -1, class: data.history && "picks" },
    h("li.lane", h("div.label"), h("div.track.axis", { ...slider, onclick }, ticks, overlay[1])),
    h("li.lane", h("div.label.muted", "Changes"), h("div.track", { onclick }, overlay, data.edits.toReversed().map(edit))),
    lanes.items.map(lane),
  );
}

/** At round times in the reader's zone. */
function ticksOf(since, until) {
  const step = TICKS.find((each) => (until - since) / each <= 5) ?? TICKS.at(-1);
  const zone = -60 * new Date(1000 * until).getTimezoneOffset();
  const first = Math.ceil((since + zone) / step) * step - zone;
  const times = Array.from({ length: 6 }, (_, n) => first + n * step).filter((time) => time < until - (until - since) / 9);
  return times.map((time) => [time, step < 60 ? clock(time) : (step < 86400 ? hours : days).format(1000 * time)]);
}

function notes({ since, known_since, is_cut, history, gaps, doubts }) {
  const reach = is_cut
    ? `There are too many changes to go back beyond ${clock(known_since)}${history ? "; choose Earlier for more" : ""}.`
    : reachText(history, known_since);
  return h(
    "div.reach.muted",
    history && h("p", "Click a lane to see everything as it then was. On the axis, the arrow keys move in time, and Page Up and Page Down from change to change."),
    (known_since > since + 1 || !history) && h("p", reach),
    gaps.map((gap) => h("p", `Not watching ${gapText(gap)}. ${sentence(gap.why)}`)),
    doubts.map((doubt) => h("p", sentence(doubt))),
  );
}

/** For the header. A time of day is the reader's, like all that the page shows; the daemon reads the other forms. */
export function momentForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    const field = document.getElementById("at");
    const text = field.value.trim();
    field.value = "";
    if (text) go(amended({ at: text.toLowerCase() === "now" ? null : (localTime(text) ?? text), before: null, until: null }), { stay: true });
  };
  const attributes = { id: "at", placeholder: narrow.matches ? "Go to time" : "Go to: 15m, 03:00", "aria-label": "Go to a time", autocomplete: "off", enterkeyhint: "go" };
  return hasHistory() && h("form", { key: "at", onsubmit }, h("input", attributes));
}

function localTime(text) {
  const [, day, hour, rest] = /^(?:(\d{4}-\d\d-\d\d)[ T])?(\d\d?)(:\d\d(?::\d\d)?)$/.exec(text) ?? [];
  if (!hour) return null;
  const today = new Date(1000 * present());
  const date = day ?? new Date(today - 60000 * today.getTimezoneOffset()).toISOString().slice(0, 10);
  const time = new Date(`${date}T${hour.padStart(2, "0")}${rest}`);
  if (!day && time > today) time.setDate(time.getDate() - 1);
  return Number.isNaN(time.getTime()) ? null : momentText(time / 1000);
}
