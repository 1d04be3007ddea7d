// How an entity is doing. Each level has a shape and a word as well as a colour.

export const WORST_FIRST = ["red", "yellow", "unknown", "busy", "green", "plain"];
export const LABELS = {
  red: "Failing",
  yellow: "Warning",
  unknown: "Unknown",
  busy: "Busy",
  green: "Healthy",
  plain: "Other",
};

export const noCounts = () => ({ red: 0, yellow: 0, unknown: 0, busy: 0, green: 0, plain: 0 });
export const isTrouble = (level) => level === "red" || level === "yellow";

const WORDS = {
  red: "error failed failure lost down dead",
  yellow: "blocked broken suspended degraded warning",
  busy: "pending waiting maintenance allocating executing working queued starting provisioning terminating dying destroying joining",
  green: "active available bound completed done joined ready running started succeeded success",
};
const BY_WORD = new Map(
  Object.entries(WORDS).flatMap(([level, words]) => words.split(" ").map((word) => [word, level])),
);

export const levelOf = (word) => BY_WORD.get(word.toLowerCase()) ?? "plain";

/** Upstreams may put anything in any field. */
export const text = (value) => (value == null || typeof value === "object" ? "" : String(value));
export const list = (value) => (Array.isArray(value) ? value.filter((item) => item != null) : []);

export const state = (word, message, level = levelOf(text(word))) => ({
  level,
  word: text(word),
  message: text(message),
});
