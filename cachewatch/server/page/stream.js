// Follows /v1/watch for good: resumes after a break, and finds a silent connection by its missed heartbeats.

import { Refusal, request } from "./api.js";

const STREAM_VERSION = 1;
const HEARTBEAT_SECONDS = 2;
const SILENCE_MS = 3.5 * HEARTBEAT_SECONDS * 1000;
const FIRST_DELAY_MS = 250;
const LONGEST_DELAY_MS = 5000;
const SLICE_MS = 12;
const NEWLINE = 10;
const CHANGES = new Set(["added", "updated", "removed", "forgotten"]);

export class Stream {
  /** connecting, syncing, live, not-ready, disconnected or locked. */
  phase = "connecting";
  reason = "";
  /** While not ready: the feeds that the daemon waits for. */
  awaited = [];
  /** The daemon's last word on its own data: `ready`, `stale` and `incomplete`. */
  verdict = null;
  /** When the daemon last vouched for what we hold. */
  currentAt = null;

  #revision = null;
  #heardAt = 0;
  #delay = FIRST_DELAY_MS;
  #attempt = null;
  #retry = null;

  constructor(onFrame, onPhase) {
    this.onFrame = onFrame;
    this.onPhase = onPhase;
  }

  /** Whether what the daemon last said of its feeds still holds. */
  get isInTouch() {
    return this.phase === "live" || this.phase === "not-ready";
  }

  /** Connect now, in place of any connection or wait under way. */
  async connect() {
    this.#stop();
    const attempt = (this.#attempt = new AbortController());
    const query = new URLSearchParams({ heartbeat: `${HEARTBEAT_SECONDS}s`, rows: "true" });
    if (this.#revision) query.set("since", this.#revision);
    this.#heardAt = Date.now();
    let response;
    try {
      response = await request(`v1/watch?${query}`, attempt.signal);
      await this.#read(response.body.getReader(), attempt.signal);
      throw new Error("the daemon ended the stream");
    } catch (error) {
      if (attempt.signal.aborted) return;
      this.awaited = error.feeds ?? [];
      if (error instanceof Refusal && error.code === "unauthorized") this.lock(error.message);
      else if (error instanceof Refusal && error.code === "not_ready") this.#fail("not-ready", error.message);
      else if (error.name !== "TypeError") this.#fail("disconnected", error.message);
      else this.#fail("disconnected", response ? "the connection broke" : "the daemon cannot be reached");
    }
  }

  /** Stop until there is a token. */
  lock(reason) {
    this.#stop();
    this.#revision = this.verdict = this.currentAt = null;
    this.#enter("locked", reason);
  }

  /** Call this often. It reads the wall clock, because timers stand still while a computer sleeps. */
  checkSilence() {
    if (this.#attempt && Date.now() - this.#heardAt > SILENCE_MS) {
      this.#fail("disconnected", "the daemon's heartbeats have stopped");
    }
  }

  #stop() {
    clearTimeout(this.#retry);
    this.#attempt?.abort();
    this.#attempt = null;
  }

  #fail(phase, reason) {
    this.#stop();
    this.#retry = setTimeout(() => this.connect(), this.#delay * (0.5 + Math.random() / 2));
    this.#delay = Math.min(2 * this.#delay, LONGEST_DELAY_MS);
    this.#enter(phase, reason);
  }

  #enter(phase, reason = "") {
    Object.assign(this, { phase, reason });
    this.onPhase(phase);
  }

  async #read(reader, signal) {
    // Each line is decoded alone: a slice of a longer string would keep all of it alive.
    const decoder = new TextDecoder();
    let start = "";
    let pauseAt = performance.now() + SLICE_MS;
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const bytes = read.value;
      let from = 0;
      this.#heardAt = Date.now();
      for (let end; (end = bytes.indexOf(NEWLINE, from)) >= 0; from = end + 1) {
        signal.throwIfAborted();
        this.#take(start + decoder.decode(bytes.subarray(from, end)));
        start = "";
        if (performance.now() > pauseAt) {
          await letOthersRun();
          pauseAt = performance.now() + SLICE_MS;
        }
      }
      start += decoder.decode(bytes.subarray(from), { stream: true });
    }
  }

  #take(line) {
    const frame = parseFrame(line);
    this.onFrame(frame, line);
    if (frame.type === "hello") {
      if (frame.version !== STREAM_VERSION) throw new Error("the daemon is of another release; reload this page");
      this.#enter("syncing");
    } else if (frame.type === "resync" || frame.type === "snapshot") {
      this.#revision = null; // half a snapshot cannot be resumed
      this.#enter("syncing", frame.reason ?? this.reason);
    } else if (frame.type === "error") {
      throw new Error(frame.message);
    } else if (frame.type === "synced") {
      this.#revision = frame.revision;
      this.#delay = FIRST_DELAY_MS;
      this.#enter("live");
    } else if (this.#revision && CHANGES.has(frame.type)) {
      this.#revision = frame.revision;
    }
    if (this.phase === "live" && (frame.type === "synced" || frame.type === "heartbeat")) {
      this.verdict = { ready: frame.ready, stale: frame.stale, incomplete: frame.incomplete };
      this.currentAt = Date.now();
    }
  }
}

function parseFrame(line) {
  try {
    return JSON.parse(line);
  } catch {
    throw new Error("the answer is not a watch stream");
  }
}

// Unlike a timer, a message is not held back in a hidden tab.
const channel = new MessageChannel();
const paused = [];
channel.port1.onmessage = () => paused.shift()();

function letOthersRun() {
  return new Promise((resolve) => {
    paused.push(resolve);
    channel.port2.postMessage(null);
  });
}
