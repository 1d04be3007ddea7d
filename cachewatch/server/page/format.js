// Numbers, times and text, as people read them. Times are the daemon's: Unix time, in seconds.

const numbers = new Intl.NumberFormat("en");
const times = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const days = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const zones = new Intl.DateTimeFormat(undefined, { timeZoneName: "short" });

let skew = 0;
let shownMoment = null;

/** `daemon` is its present time, which this machine's clock may differ from. `moment` is the one shown, or null. */
export function setClock({ daemon, moment }) {
  if (daemon !== undefined) skew = daemon - Date.now() / 1000;
  if (moment !== undefined) shownMoment = moment;
}

export const present = () => Date.now() / 1000 + skew;
/** The moment that is shown, from which ages count. */
export const now = () => shownMoment ?? present();

export const number = (n) => numbers.format(n);
export const count = (n, noun, plural = noun.replace(/y$/, "ie") + "s") => `${number(n)} ${n === 1 ? noun : plural}`;
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const sentence = (text) => text && `${capital(text)}${/[.?!]$/.test(text) ? "" : "."}`;

/** The time of day, after the date unless that is today's. */
export function clock(time) {
  const day = days.format(1000 * time);
  return `${day === days.format(1000 * present()) ? "" : `${day}, `}${times.format(1000 * time)}`;
}

/** With the date and the zone, for a moment that others may be told of. */
export const fullTime = (time) =>
  `${days.format(1000 * time)}, ${times.format(1000 * time)} ${zones.formatToParts(1000 * time).at(-1).value}`;

/** As `at` takes it. It is rounded up, so that what happened at `time` has happened. */
export const momentText = (time) => new Date(Math.ceil(1000 * time)).toISOString().replace(".000", "");

/** The last moment at which what went at `time` was still there. */
export const momentBefore = (time) => momentText(time - 0.001001);

export function duration(span) {
  const seconds = Math.max(0, Math.floor(span));
  if (seconds < 120) return `${seconds}s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)}m`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)}h` : `${Math.floor(seconds / 86400)}d`;
}

export const age = (time) => duration(now() - time);

/** A cell of the daemon's. One that shows elapsed time is `{since, text}`. */
export const cellText = (cell) => (cell?.since === undefined ? String(cell ?? "") : cell.text.replace("{}", age(cell.since)));
