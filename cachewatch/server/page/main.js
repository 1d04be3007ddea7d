// Starts the page, and ties it to the browser: history, keys, the search field and the clock.

import { App } from "./app.js";
import { address, here } from "./location.js";

const TYPING_REST_MS = 120;

const app = new App();
const main = document.getElementById("main");
const search = document.getElementById("search");
let shown = here();
let typing = null;

const rememberScroll = () => history.replaceState({ scroll: scrollY }, "");
const subjectOf = ({ view, source, scope, name }) => JSON.stringify([view, source, scope, name]);

function navigated() {
  clearTimeout(typing);
  const [before, place] = [shown, (shown = here())];
  const isElsewhere = subjectOf(before) !== subjectOf(place);
  if (isElsewhere) app.pausedChanges = null;
  search.value = place.q ?? "";
  app.draw();
  if (isElsewhere || document.activeElement === document.body) main.focus({ preventScroll: true });
  scrollTo(0, history.state?.scroll ?? (isElsewhere || before.page !== place.page ? 0 : scrollY));
}

/** A search is one step of history, however many keys it took. */
function searchNow() {
  clearTimeout(typing);
  const target = address({ view: "search", q: search.value });
  if (here().view === "search") history.replaceState(null, "", target);
  else if (search.value) {
    rememberScroll();
    history.pushState(null, "", target);
  } else return;
  shown = here();
  app.draw();
  scrollTo(0, 0);
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(searchNow, TYPING_REST_MS);
});
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing) {
    event.preventDefault();
    searchNow();
    main.querySelector(".tile, td a")?.focus();
  } else if (event.key === "Escape") {
    event.preventDefault();
    main.focus({ preventScroll: true });
  }
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  search.focus();
  search.select();
});
addEventListener("click", (event) => event.target.closest("a") && rememberScroll());
addEventListener("hashchange", navigated);
document.addEventListener("visibilitychange", () => app.tick());
document.getElementById("skip").addEventListener("click", () => main.focus());

history.scrollRestoration = "manual";
search.value = shown.q ?? "";
setInterval(() => app.tick(), 1000);
app.draw();
app.stream.connect();
