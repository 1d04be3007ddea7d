// Starts the page, and ties it to the browser: keys, the search field and the clock.

import { draw } from "./app.js";
import { askAgain, session } from "./ask.js";
import { address, go, here, startPlaces } from "./place.js";
import { openBest } from "./view-search.js";

const TYPING_REST_MS = 120;

const main = document.getElementById("main");
const search = document.getElementById("search");
let typing = null;

/** A search is one step of history, however many keys it took. */
function searchNow() {
  const { view, show } = here();
  const isOpen = view === "search";
  if (isOpen || search.value) go(address({ view: "search", q: search.value, show: isOpen ? show : null }), { replace: isOpen });
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(searchNow, TYPING_REST_MS);
});
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing && search.value.trim()) {
    searchNow();
    openBest();
    draw();
  }
  if (event.key !== "Escape") return;
  event.preventDefault();
  main.focus({ preventScroll: true });
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  search.focus();
  search.select();
});
document.addEventListener("visibilitychange", () => document.hidden || askAgain());
document.getElementById("skip").addEventListener("click", () => main.focus());

session.onChange = draw;
setInterval(() => document.hidden || draw(), 1000);
startPlaces((how) => {
  if (how?.moved) {
    clearTimeout(typing);
    search.value = here().q ?? "";
  }
  draw(how);
});
