// Asking the daemon. Whatever the last drawing asked for is asked again every second, and nothing else is kept.
// The token is kept for this tab only, and travels only in a header.

import { setClock } from "./format.js";
import { here, stored } from "./place.js";

const TOKEN_KEY = `cachewatch token ${location.pathname}`;
const REST_MS = 1000;
const SILENCE_MS = 7000;
/** The one that tells whether the daemon answers. Any other may take its time. */
const PULSE = "pulse";

/** Thrown by `ask` until the answer has come. */
export const PENDING = Symbol("pending");

/** The daemon's reason for having no answer. Its `code` is refused, not_ready or internal. */
export class Refusal extends Error {
  constructor({ code, message, parameter }) {
    super(message.replace(`${parameter}: `, ""));
    Object.assign(this, { code, parameter });
  }
}

export const session = { token: stored(TOKEN_KEY), isLocked: false, problem: "", onChange: null };
const questions = new Map();
let wanted = new Set();

class Question {
  answer = null;
  /** Why the last try failed. */
  failure = null;
  /** When the answer was last known to be right. */
  currentAt = null;
  #timer;
  #request;

  constructor(path, isFollowed) {
    Object.assign(this, { path, isFollowed });
    this.send();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    this.#request = null;
  }

  async send() {
    this.stop();
    const request = (this.#request = new AbortController());
    const silence = this.path === PULSE && setTimeout(() => request.abort("it has not answered for 7 seconds"), SILENCE_MS);
    const headers = { ...(session.token && { Authorization: `Bearer ${session.token}` }) };
    if (this.answer) headers["Page-Has"] = this.answer.version;
    let status, body, failure;
    try {
      const response = await fetch(`page/api/${this.path}`, { headers, cache: "no-store", signal: request.signal });
      status = response.status;
      body = await response.json();
    } catch {
      failure = request.signal.reason ?? (status > 200 ? `something on the way answers ${status}` : "it cannot be reached");
    }
    clearTimeout(silence);
    if (this.#request !== request) return;
    if (status === 401) return lock(session.token ? "The daemon does not accept that token." : "");
    this.failure = failure ?? (body?.version ? null : (body?.error?.message ?? `it answers ${status}`));
    if (!this.failure) {
      if (body.version !== this.answer?.version) this.answer = body;
      this.currentAt = Date.now() - 1000 * body.behind;
      setClock({ daemon: body.now });
      if (session.isLocked) Object.assign(session, { isLocked: false, problem: "" });
    }
    const isUnfinished = !this.failure && this.answer.data?.unfinished;
    if (this.isFollowed || this.failure || isUnfinished) this.#rest(isUnfinished ? 50 : REST_MS);
    session.onChange();
  }

  #rest(milliseconds) {
    this.#timer = setTimeout(() => (document.hidden ? this.#rest(REST_MS) : this.send()), milliseconds);
  }
}

/** The state of a question, for the frame. Views use `ask` or `peek`. */
export function question(name, parameters = {}) {
  const given = Object.entries({ at: here().at || null, ...parameters }).filter(([, value]) => value != null);
  const path = given.length ? `${name}?${new URLSearchParams(given.sort())}` : name;
  // The past does not change.
  if (!questions.has(path)) questions.set(path, new Question(path, !given.some(([key]) => key === "at")));
  wanted.add(path);
  return questions.get(path);
}

/** What the daemon's view `name` gives, or undefined until it has. It is at the moment shown, unless `at` is null. */
export function peek(name, parameters) {
  const { answer } = question(name, parameters);
  if (answer?.error) throw new Refusal(answer.error);
  return answer?.data;
}

/** As `peek`, for what a view cannot be drawn without. */
export function ask(name, parameters) {
  const data = peek(name, parameters);
  if (data === undefined) throw PENDING;
  return data;
}

/** Drop the questions that have not been put since the last call, and return the rest. */
export function sweep() {
  for (const [path, each] of questions) {
    if (wanted.has(path)) continue;
    each.stop();
    questions.delete(path);
  }
  wanted = new Set();
  return [...questions.values()];
}

export function askAgain() {
  for (const each of questions.values()) if (each.isFollowed || each.failure) each.send();
}

function setToken(token, problem) {
  Object.assign(session, { token, problem, isLocked: true });
  stored(TOKEN_KEY, token);
  wanted.clear();
  sweep();
  session.onChange();
}

export const lock = (problem) => setToken(null, problem);

/** It stays locked until the daemon has taken the token. */
export function tryToken(token) {
  if (/^[!-~]+$/.test(token)) setToken(token, "");
  else lock("A token has only ASCII letters, digits and punctuation.");
}
