// What the daemon does by itself: jobs, the pools that they share, and reconcilers.

import { Refusal, ask } from "./ask.js";
import { h } from "./dom.js";
import { age, capital, clock, count, duration, fullTime, momentText, now, number, sentence } from "./format.js";
import { address, amended, entityAddress, here } from "./place.js";
import { hasHistory } from "./view-changes.js";
import { chip, empty, filterChips, heading, orWhyNot, pager, section, status, table } from "./widgets.js";

const TABS = { jobs: "Jobs", pools: "Pools", reconcilers: "Reconcilers" };
const FILTERS = ["action", "trigger", "pool", "subject"];

const ahead = (time) => (time > now() ? `in ${duration(Math.ceil(time - now()))}` : "due");
const took = ({ started_at, finished_at }) =>
  started_at && finished_at && (finished_at - started_at < 1 ? "under 1s" : duration(finished_at - started_at));
const filterLink = (name, value) => value && h("a.quiet", { href: address({ view: "jobs", [name]: value }) }, value);
const entityLink = (entity, text) => h("a", { href: entityAddress(entity) }, text);
const warnings = (problems = []) => problems.map((each) => h("p.message.card.yellow", `Some jobs may be missing: ${each}`));

function askOfJobs(name, parameters) {
  if (!ask("pulse", { at: null }).jobs) throw new Refusal({ message: "this server has no jobs to show" });
  if (!ask("pulse").jobs) throw new Refusal({ message: "history has no record of the daemon's own work at this moment" });
  return ask(name, parameters);
}

const tabbed = (view, draw) => (place) => {
  const tabs = Object.entries(TABS).map(([name, text]) => chip(address({ view: name }), name === view, text));
  const content = orWhyNot(() => draw(place));
  return { title: TABS[view], content: [heading([], TABS[view]), h("nav.tabs", { "aria-label": "Work" }, tabs), content] };
};

/** What a job is doing, or waiting for, or came to. */
function news({ waits, retries, retry_at, summary, progress, started_at, finished_at }) {
  if (retry_at > now()) return [h("b", `Retry ${number(retries)} ${ahead(retry_at)}: `), summary];
  if (waits) return [sentence(waits), summary && h("span.muted", ` Before: ${summary}`)];
  return started_at && !finished_at && progress ? `${Math.round(progress)}% · ${summary}` : summary;
}

function jobTable(items) {
  const subject = ({ entity }) => entity && entityLink(entity, `${entity.kind} in ${entity.in || entity.source}`);
  const columns = [
    ["Job", (job) => h("a", { href: address({ view: "job", id: job.id }) }, job.title), "name"],
    ["Status", (job) => status(job.level, job.status), "state"],
    ["Subject", subject],
    ["Trigger", (job) => filterLink("trigger", job.trigger)],
    ["For", (job) => !job.finished_at && job.submitted_at && age(job.started_at ?? job.submitted_at)],
    ["Ended", (job) => job.finished_at && h("span", { title: fullTime(job.finished_at) }, clock(job.finished_at))],
    ["Took", took],
    ["Retries", (job) => job.finished_at && job.retries > 0 && job.retries],
    ["Message", news, "prose"],
  ];
  return table(items, columns, (job) => job.id);
}

export const jobs = tabbed("jobs", ({ action, trigger, pool, subject, state, page, queue }) => {
  const { under_way, finished, states, problems } = askOfJobs("jobs", { action, trigger, pool, subject, state, page, queue });
  const filters = FILTERS.filter((name) => here()[name]).map((name) =>
    chip(amended({ [name]: null, queue: null }), true, `${capital(name)} ${here()[name]}`, h("b", { "aria-label": "remove" }, "×")),
  );
  const chips = filterChips("state", states.map((each) => ({ ...each, value: each.state, word: capital(each.word) })));
  return [
    warnings(problems),
    filters.length > 0 && h("nav.chips", { "aria-label": "Filters" }, filters),
    section("Under way", null, under_way.total ? jobTable(under_way.items) : empty("No job runs or waits."), pager(under_way, "queue")),
    section("Finished", states.length > 0 && chips, finished.total ? jobTable(finished.items) : empty("None is kept."), pager(finished)),
  ];
});

export function job({ id }) {
  const { job, others, problems } = askOfJobs("job", { id });
  const trail = [["Jobs", address({ view: "jobs" })]];
  if (!job) {
    const text = "No job has this id or name. Finished jobs are kept for a limited time.";
    return { title: "No such job", content: [heading(trail, "No such job"), warnings(problems), empty(text)] };
  }
  const { entity, message, summary } = job;
  const when = (time) => time && [fullTime(time), h("span.muted", ` · ${time > now() ? ahead(time) : `${age(time)} ago`}`)];
  const asItWas = entity && hasHistory() && address({ view: "entity", ...entity, in: null, at: momentText(job.submitted_at) });
  const subject = entity && [entityLink(entity, `${entity.kind} ${entity.name}`), entity.in && ` in ${entity.in}`];
  const facts = Object.entries({
    Subject: [subject || job.subject, asItWas && [" · ", h("a", { href: asItWas }, "as it was when queued")]],
    Trigger: filterLink("trigger", job.trigger) || "None: it was submitted directly",
    Action: filterLink("action", job.action),
    Pool: [filterLink("pool", job.pool), job.needs && h("span.muted", ` · needs ${job.needs}`)],
    Queued: when(job.submitted_at),
    Started: when(job.started_at),
    Ended: when(job.finished_at),
    Took: took(job),
    Retries: job.retries > 0 && number(job.retries),
    "Next try": when(job.retry_at),
    Worker: job.worker,
  }).filter(([, value]) => value);
  const text = (title, content) => content && section(title, null, h("pre.output.card", content));
  return {
    title: job.title,
    content: [
      heading(trail, job.title, status(job.level, job.status)),
      news(job) && h("p.message.card", { class: job.level }, news(job)),
      section(
        "Details",
        h("a", { href: address({ view: "entity", ...job.record, record: 1 }) }, "Its record"),
        h("dl.details.card", facts.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value)))),
      ),
      text("Output", message !== summary && message),
      text("Errors", job.errors.join("\n")),
      text("Warnings", job.warnings.join("\n")),
      others.length > 0 && section("Other runs", null, jobTable(others)),
      text("Input", job.input),
    ],
  };
}

export const pools = tabbed("pools", ({ page }) => {
  const list = askOfJobs("pools", { page });
  const name = ({ path, is_leaf }) =>
    is_leaf ? h("a", { href: address({ view: "jobs", pool: path }) }, path) : path === "/" ? "All pools" : path;
  const use = ({ kind, used, limit }) =>
    h("div.use", h("progress", { value: used, max: limit || 1, "aria-hidden": "true" }), `${number(used)} of ${number(limit)} ${kind}`);
  const reserved = ({ kind, reserved, is_static }) =>
    reserved > 0 && `${kind}: ${number(reserved)}, ${is_static ? "kept free" : "lent out while idle"}`;
  const columns = [
    ["Pool", name, "name"],
    ["In use", (pool) => pool.resources.map(use), "prose"],
    ["Reserved", (pool) => pool.resources.map(reserved).filter(Boolean).join("; ")],
    ["Running", (pool) => number(pool.running)],
    ["Waiting", (pool) => number(pool.waiting)],
    ["Why they wait", (pool) => pool.reasons.length > 0 && pool.reasons.map(([why, n]) => h("div", `${count(n, "job")}: ${why}`)), "prose"],
  ];
  return [warnings(list.problems), table(list.items, columns, (pool) => pool.path), pager(list)];
});

export const reconcilers = tabbed("reconcilers", ({ page }) => {
  const { runs_here, reconcilers, failing, unlisted } = askOfJobs("reconcilers", { page });
  if (!reconcilers.length) return empty(runs_here ? "This daemon has no reconcilers." : "Only the daemon that runs a reconciler can tell of it.");
  const columns = [
    ["Reconciler", (each) => each.name, "name"],
    ["Status", (each) => status(each.level, each.status), "state"],
    ["Watches", (each) => each.kind],
    ...Object.entries({ Failing: "failing", Running: "running", Queued: "waiting", "Due later": "scheduled", Paused: "held" }).map(
      ([title, field]) => [title, (each) => each[field] !== null && number(each[field])],
    ),
    ["Why", (each) => sentence(each.why), "prose"],
  ];
  const keyColumns = [
    ["Object", (key) => entityLink(key, key.title), "name"],
    ["In", (key) => key.in],
    ["Reconciler", (key) => key.reconciler],
    ["Failing for", (key) => age(key.since)],
    ["Tries", (key) => number(key.failures)],
    ["Next try", (key) => (typeof key.next_try === "number" ? ahead(key.next_try) : key.next_try)],
    ["Last error", (key) => key.error, "prose"],
  ];
  const more = unlisted > 0 && h("span.muted", `${number(unlisted)} more are only counted`);
  return [
    section("Reconcilers", null, table(reconcilers, columns, (each) => each.name)),
    failing.total > 0 &&
      section("Failing, longest first", more, table(failing.items, keyColumns, (key) => key.reconciler + entityAddress(key)), pager(failing)),
  ];
});
