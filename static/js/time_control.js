// The reader enters times in their own zone. The URL holds them in UTC, so that a link means the same to everyone.
const form = document.getElementById("time-control");

export function showWindow(since, until) {
  const query = new URLSearchParams(location.search);
  for (const name of ["page", "from", "range", "at"]) query.delete(name);
  for (const [name, value] of Object.entries({ since, until })) value ? query.set(name, value) : query.delete(name);
  location.assign(location.pathname + (query.size ? `?${query}` : ""));
}

const inUtc = ({ value }) => value && new Date(value).toISOString().replace(".000", "");

for (const input of form.querySelectorAll("input")) {
  input.title = `In ${Intl.DateTimeFormat().resolvedOptions().timeZone} time`;
  input.max = "9999-12-30T00:00";
  if (!input.dataset.time) continue;
  const date = new Date(input.dataset.time * 1000);
  input.value = new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

form.addEventListener("click", ({ target }) => "since" in target.dataset && showWindow(target.dataset.since, ""));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  showWindow(inUtc(form.since), inUtc(form.until));
});
