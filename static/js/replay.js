// Asks for a replay and shows its progress. A limit's form is the question if there is one, and otherwise the URL is.
import { showTimes } from "./times.js";

const box = document.getElementById("replay");
const form = box?.closest("form");
let running, typing;

function show({ share, text, html }) {
  const status = box.querySelector(".progress"), outcome = box.querySelector(".outcome");
  status.hidden = html !== undefined;
  outcome.ariaBusy = !status.hidden;
  if (status.hidden) {
    outcome.innerHTML = html;
    return showTimes(outcome);
  }
  status.querySelector("progress").value = share;
  status.querySelector("span").textContent = `${text}…`;
}

async function* messages(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function replay() {
  running?.abort();
  const { signal } = (running = new AbortController());
  const body = new URLSearchParams(form ? new FormData(form) : location.search);
  body.set(...(form ? ["saved", box.dataset.saved] : ["csrfmiddlewaretoken", document.body.dataset.csrf]));
  show({ share: 0, text: "Starting the replay" });
  let last = {};
  try {
    for await (last of messages(await fetch(box.dataset.url, { method: "POST", body, signal }))) show(last);
  } catch {
    last = {};
  }
  if (signal.aborted) return;
  if (last.retry) setTimeout(() => signal.aborted || replay(), 2000);
  else if (last.html === undefined) show({ html: '<p class="notice bad">The replay was cut off. Try again.</p>' });
}

function replayIfFilledIn() {
  clearTimeout(typing);
  if (["source", "kind", "per", "max"].every((name) => form.elements[name]?.value !== "")) typing = setTimeout(replay, 500);
}

if (form) {
  form.addEventListener("input", replayIfFilledIn);
  box.addEventListener("click", ({ target }) => {
    if (!target.dataset.cap) return;
    for (const [name, value] of Object.entries({ kind: "starting", per: "node", max: target.dataset.cap })) form.elements[name].value = value;
    for (const type of ["input", "change"]) form.elements.max.dispatchEvent(new Event(type, { bubbles: true }));
  });
  replayIfFilledIn();
} else if (box) replay();
