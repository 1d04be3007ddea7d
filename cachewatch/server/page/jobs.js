// The store's jobs. A finished one has all its facts in its spec; one under way has some in its status.

import { text } from "./levels.js";

const facts = (record) => ({ ...record, ...record?.spec, ...record?.status });
const titleOf = ({ action, subject }) => (action && subject ? `${text(action)} for ${text(subject)}` : null);

const PROFILE = { links: (record) => ({ title: titleOf(facts(record)) }) };

/** The store's kinds name no origin, so these are known by name. */
export const jobProfile = (kind) => (kind === "job" || kind === "job-history" ? PROFILE : null);
