// Shows times in the reader's zone, and keeps ages ticking by the server's clock.
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
let skew = 0;

export function setClock(serverNow) {
  skew = serverNow - Date.now() / 1000;
}

export function duration(seconds) {
  const whole = Math.max(Math.floor(seconds), 0);
  const large = UNITS.findIndex(([, size]) => whole >= size);
  if (large < 0 || large === UNITS.length - 1) return `${whole} s`;
  const [[unit, size], [smallUnit, smallSize]] = UNITS.slice(large);
  const rest = Math.floor((whole % size) / smallSize);
  return `${Math.floor(whole / size)} ${unit}` + (rest ? ` ${rest} ${smallUnit}` : "");
}

function local(date, zoned) {
  if (zoned) return date.toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
}

export function showTimes(root, selector = "time") {
  const now = Date.now() / 1000 + skew;
  for (const element of root.querySelectorAll(selector)) {
    const { since } = element.dataset;
    const text = since ? duration(now - since) : local(new Date(element.dateTime), "zoned" in element.dataset);
    if (element.firstChild && element.firstChild.data !== text) element.firstChild.data = text;
    if (!since) element.title = element.dateTime;
  }
}
