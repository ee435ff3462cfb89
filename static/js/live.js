// Keeps the page's live parts current over one WebSocket, and says so when it cannot.
import { setClock, showTimes } from "./times.js";

const SILENCE = 15000;
const RIGHTS_CHANGED = 4403;
const link = document.getElementById("link");
const offline = document.getElementById("offline");
let socket, watchdog, pause = 250, updating = Promise.resolve();

const here = () => location.pathname + location.search;
htmx.config.morphIgnore.push("open");

function show(problem, state = problem ? "offline" : "live") {
  link.dataset.state = state;
  link.textContent = { live: "Live", behind: "Lagging", offline: "Not live" }[state];
  offline.className = `notice ${state === "behind" ? "unsure" : "bad"}`;
  offline.hidden = !problem;
  if (problem && offline.textContent !== problem) offline.textContent = problem;
}

async function update({ url, now, fragments, behind }) {
  if (url !== here()) return;
  setClock(now);
  if (!fragments) return show("whywait cannot update this page at the moment, so it may be out of date. Trying again.");
  if (behind === undefined) show("");
  else show(`whywait is busy and serves the gate first, so this page may be ${behind} s behind.`, "behind");
  if (!Object.keys(fragments).length) return;
  for (const [id, html] of Object.entries(fragments)) {
    // Times are formatted first, so that the morph leaves unchanged text, and any selection of it, alone.
    const draft = document.createElement("template");
    draft.innerHTML = html;
    showTimes(draft.content);
    const target = document.getElementById(id);
    await htmx.swap({ text: draft.innerHTML, target, sourceElement: target, swap: "innerMorph swapEmpty:true" });
  }
  document.dispatchEvent(new Event("whywait:updated"));
  openOnlyMatch(url);
}

const unpack = (blob) => new Response(blob.stream().pipeThrough(new DecompressionStream("deflate"))).json();

function connect() {
  socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}/ws/`);
  socket.onopen = () => socket.send(here());
  socket.onclose = reconnect;
  socket.onmessage = ({ data }) => {
    pause = 250;
    resetWatchdog();
    // Updates run one after another, so that an older update cannot finish last.
    updating = updating.then(() => unpack(data)).then(update).catch(reportError);
  };
  resetWatchdog();
}

function resetWatchdog() {
  clearTimeout(watchdog);
  watchdog = setTimeout(reconnect, SILENCE);
}

async function reconnect(event) {
  clearTimeout(watchdog);
  socket.onclose = socket.onmessage = null;
  socket.close();
  if (event?.code === RIGHTS_CHANGED) return location.reload();
  show("The connection to whywait is lost, so this page may be out of date. Reconnecting.");
  pause = Math.min(pause * 2, 4000);
  setTimeout(connect, pause * (0.5 + Math.random()));
  // A browser does not tell why a socket was refused. If the session has ended, the page itself redirects.
  const reply = await fetch(here(), { method: "HEAD" }).catch(() => null);
  if (reply?.redirected) location.reload();
}

// A filter acts as it is typed, and leaves alone the parts of the URL that its form does not have.
// With data-filters="on-submit" it waits for its button.
function filteredUrl(form) {
  const query = new URLSearchParams(location.search);
  // These two are places in the list as it was, and would hide matches of the new filter.
  for (const name of ["page", "from"]) query.delete(name);
  for (const [name, value] of new FormData(form)) value ? query.set(name, value) : query.delete(name);
  return location.pathname + (query.size ? `?${query}` : "");
}

function applyFilters(form) {
  history.replaceState(null, "", filteredUrl(form));
  if (socket.readyState === WebSocket.OPEN) socket.send(here());
  document.dispatchEvent(new Event("whywait:filtered"));
}

// Typing never leaves the page, because more keys may follow. A pasted search opens its only match.
let typing, pasted;
document.addEventListener("input", ({ target, inputType, data }) => {
  if (!target.form?.matches('[data-filters=""]')) return;
  clearTimeout(typing);
  pasted = null;
  if (target.matches("select")) return applyFilters(target.form);
  const whole = inputType === "insertFromPaste" || inputType === "insertFromDrop" || (data?.length > 1 && data === target.value);
  typing = setTimeout(() => {
    const before = here();
    applyFilters(target.form);
    if (whole) pasted = { before, url: here() };
  }, 200);
});

function openOnlyMatch(url) {
  if (pasted?.url !== url) return;
  const { before } = pasted, match = document.getElementById("only-match");
  pasted = null;
  if (!match) return;
  // The search's own URL redirects to the match, so Back could never get past it.
  history.replaceState(null, "", before);
  location.assign(match.href);
}

document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-filters]")) return;
  event.preventDefault();
  location.assign(filteredUrl(event.target));
});

document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method === "post") formData.set("csrfmiddlewaretoken", document.body.dataset.csrf);
}, true);

setClock(Number(document.body.dataset.now));
showTimes(document);
setInterval(() => showTimes(document, "time[data-since]"), 1000);
connect();
