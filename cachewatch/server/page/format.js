// Numbers, times and text, as people read them.

const numbers = new Intl.NumberFormat("en");
const times = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

export const number = (n) => numbers.format(n);
export const count = (n, noun, plural = `${noun}s`) => `${number(n)} ${n === 1 ? noun : plural}`;
export const clock = (milliseconds) => times.format(milliseconds);
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

/** A bare number, as machines have, needs its kind beside it. */
export const fullName = (kind, name) => (/^\d+(\/|$)/.test(name) ? `${kind} ${name}` : name);

export function duration(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  if (seconds < 120) return `${seconds}s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)}m`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)}h` : `${Math.floor(seconds / 86400)}d`;
}

/** A cell of the daemon's. One that shows elapsed time is `{since, text}`. */
export function cellText(cell) {
  if (cell?.since !== undefined) return cell.text.replace("{}", duration(Date.now() - 1000 * cell.since));
  return cell === null || cell === "<none>" ? "" : String(cell);
}

export function someOf(texts, most = 3) {
  const rest = texts.length - most;
  return (
    texts
      .slice(0, most)
      .map((text) => shorten(text, 200))
      .join("; ") + (rest > 0 ? `; and ${number(rest)} more` : "")
  );
}

/** Compares so that mysql/2 comes before mysql/10. A collator is too slow for 100,000 names. */
export const sortKey = (name) => name.replace(/\d+/g, (digits) => digits.padStart(8, "0"));
export const bySortKey = (a, b) => (a.sortKey < b.sortKey ? -1 : a.sortKey > b.sortKey ? 1 : 0);
