// Where the reader is: the address, and for each step of the tab's history its scroll, focus and choices.
// What is shown is named by the address's fragment, "#/view?parameters".

const STORAGE_KEY = `cachewatch places ${location.pathname}`;
const STEPS_KEPT = 100;

export function here() {
  const [, view, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

/** It stays at the moment that is shown, unless given another `at`, or null for now. */
export function address({ view = "", ...parameters }) {
  if (!("at" in parameters)) parameters.at = here().at || null;
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)).toString();
  return `#/${view}${query && `?${query.replaceAll("%2F", "/").replaceAll("%3A", ":")}`}`;
}

/** The present address with some parameters changed, back on its first page. */
export const amended = (changes) => address({ ...here(), page: null, ...changes });

export const scopeAddress = (source, scope, kind) => address({ view: "browse", source, scope, kind });

export const entityAddress = ({ source, kind, scope, name }) =>
  address({ view: "entity", source, kind, scope: scope || null, name });

/** A browser may be set to refuse storage; what it would hold then lasts until the page is reloaded. */
export function stored(key, text) {
  try {
    if (text === undefined) return sessionStorage.getItem(key);
    return text ? sessionStorage.setItem(key, text) : sessionStorage.removeItem(key);
  } catch {
    return null;
  }
}

const main = document.getElementById("main");
const steps = new Map(JSON.parse(stored(STORAGE_KEY) ?? "[]"));
let step = {};
let isArriving = false;
let placedOn = null; // what the arrival has given the focus so far
let nextStep = null;
let redraw;

/** A choice that is not for sharing, such as Pause. It survives Back, Forward and reload. */
export const recall = (name) => step.choices?.[name];

export function remember(name, value) {
  step.choices = { ...step.choices, [name]: value };
  redraw();
}

/** With `stay`, the scroll and the focus are left where they are, as they are for a link with `data-stay`. */
export function go(target, { replace = false, stay = false, scroll } = {}) {
  note();
  nextStep = stay ? { ...step, scroll: scroll ?? step.scroll, choices: replace ? step.choices : {} } : null;
  history[replace ? "replaceState" : "pushState"](null, "", target);
  arrive();
}

export function forgetPlaces() {
  steps.clear();
  step = {};
  stored(STORAGE_KEY, null);
}

const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";
const nameOf = (node) => node.id || node.dataset.focus || node.getAttribute("href") || node.textContent.slice(0, 80);
const namesakes = (name) => [...document.querySelectorAll(FOCUSABLE)].filter((node) => nameOf(node) === name);

function note() {
  if (isArriving) return;
  const focused = document.activeElement;
  step.scroll = scrollY;
  step.focus = focused.matches(FOCUSABLE) ? [nameOf(focused), namesakes(nameOf(focused)).indexOf(focused)] : null;
}

function arrive() {
  const id = history.state?.id ?? Math.random().toString(36).slice(2);
  if (!history.state) history.replaceState({ id }, "");
  step = steps.get(id) ?? nextStep ?? {};
  steps.delete(id);
  steps.set(id, step);
  if (steps.size > STEPS_KEPT) steps.delete(steps.keys().next().value);
  [nextStep, placedOn, isArriving] = [null, null, true];
  redraw({ moved: true });
}

function followLink(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.defaultPrevented || event.button || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const target = link.getAttribute("href");
  const list = link.closest(".pager") && (link.closest("section") ?? main);
  // A pager leads to the start of its list.
  const start = list && scrollY + list.getBoundingClientRect().top - document.getElementById("banner").offsetHeight - 16;
  const stay = Boolean(list) || "stay" in link.dataset;
  go(target, { stay, replace: target === location.hash, scroll: list ? Math.min(start, scrollY) : undefined });
}

/** Where the things on screen are, so that a redraw can keep most of them there. */
function landmarks() {
  const all = [...main.querySelectorAll("h2, tr, li, .tile, .fields > div")];
  return all.map((node) => [node, node.getBoundingClientRect().top]).filter(([, top]) => top >= 0 && top < innerHeight);
}

/**
 * Draw without moving the reader. The browser's own anchoring would follow one row wherever its status takes it.
 * `progress` is "none" while only a placeholder is drawn, "part" while side panels are awaited, and then "whole".
 */
export function keepingPlace(draw, progress) {
  const focused = document.activeElement;
  if (placedOn?.isConnected && focused !== placedOn) isArriving = false; // the reader has moved on
  const before = !isArriving && scrollY > 0 ? landmarks() : [];
  draw();
  if (isArriving && progress !== "none") {
    const [name, position] = step.focus ?? [];
    const isTyping = focused.matches("input") && focused.isConnected && !name;
    if (!isTyping) (namesakes(name)[position] ?? main).focus({ preventScroll: true });
    placedOn = document.activeElement;
    scrollTo(0, step.scroll ?? 0);
    isArriving = progress !== "whole";
    return;
  }
  const moves = before.filter(([node]) => node.isConnected).map(([node, top]) => node.getBoundingClientRect().top - top);
  if (moves.length) scrollBy(0, moves.sort((a, b) => a - b)[moves.length >> 1]);
  // Moving an element, as when a tile changes its rank, takes the focus from it.
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

export function startPlaces(onChange) {
  redraw = onChange;
  history.scrollRestoration = "manual";
  addEventListener("click", followLink);
  addEventListener("popstate", () => (note(), arrive()));
  for (const type of ["wheel", "touchmove"]) addEventListener(type, () => (isArriving = false), { passive: true });
  addEventListener("pagehide", () => (note(), stored(STORAGE_KEY, steps.size ? JSON.stringify([...steps]) : null)));
  arrive();
}
