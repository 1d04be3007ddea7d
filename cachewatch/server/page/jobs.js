// The store's jobs. A finished one has all its facts in its spec; one under way has some in its status.

import { age } from "./format.js";
import { state, text } from "./levels.js";

const facts = (record) => ({ ...record, ...record?.spec, ...record?.status });
const ago = (seconds) => seconds > 0 && `${age(new Date(1000 * seconds).toJSON())} ago`;
const titleOf = ({ action, subject }) => (action && subject ? `${text(action)} for ${text(subject)}` : null);

const PROFILE = {
  state: (record) => state(facts(record).state, facts(record).message),
  links: (record) => ({ title: titleOf(facts(record)) }),
  columns: [
    ["Subject", (record) => text(facts(record).subject)],
    ["Action", (record) => text(facts(record).action)],
    ["Progress", (record) => facts(record).state === "working" && `${Math.round(facts(record).progress ?? 0)}%`],
    ["Finished", (record) => ago(facts(record).finished_at)],
  ],
};

/** The store's kinds name no origin, so these are known by name. */
export const jobProfile = (kind) => (kind === "job" || kind === "job-history" ? PROFILE : null);
