// The levels of health that the daemon gives. Each has a shape and a word as well as a colour.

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

/** Upstreams may put anything in any field. */
export const text = (value) => (value == null || typeof value === "object" ? "" : String(value));
export const list = (value) => (Array.isArray(value) ? value.filter((item) => item != null) : []);
