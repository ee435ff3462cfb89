// Turns the server's numbers into Plotly's traces and layouts.
import { duration } from "./times.js";

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const REASON_COLOURS = {
  capacity: "#4c78dd", starting: "#3fa882", limit: "#9a6fd8", constraint: "#e0823d", too_large: "#d9534f",
  no_nodes: "#c95f9b", nodes_unavailable: "#a9714b", template: "#d4a72c", retry_delay: "#38a9c4", driver: "#e8937f",
  port: "#8a9a2f", distinct: "#b48ead", quota: "#5f8fa8", scheduler: "#6f7bb8", rollout: "#7fb069",
  rollout_failed: "#b23a48", paused: "#b8a078", max_in_flight: "#2f8f9d", inputs: "#e3b23c", predecessor: "#86b6e8",
  node_unreachable: "#cc6f2e", unhealthy: "#e06c8a", gave_up: "#8c4a5e", overlap: "#5bb5a2", rejected: "#a0489c",
  image: "#c4a484", config: "#b5892a", unknown: "#8b93a1",
};
const HOLDER_COLOURS = ["#e0823d", "#4c78dd", "#3fa882", "#9a6fd8", "#d4a72c", "#c95f9b"];

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly renders some tags and entities in any label.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clipped = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);

// Plotly knows no zones: it shows the wall-clock time that it is given.
function local(seconds) {
  const date = new Date(seconds * 1000);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 23);
}

const unitFor = (seconds) => UNITS.find(([, size]) => seconds >= 2 * size) ?? UNITS.at(-1);

// This matches `precise` in dashboard/wording.py, so that a value reads the same in a chart and in its table.
function formatDuration(seconds) {
  if (seconds === null) return "";
  return seconds < 59.95 ? `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))} s` : duration(Math.round(seconds));
}

function timeAxis({ times, step, end }) {
  return {
    type: "date",
    range: [local(times[0]), local(end ?? times.at(-1) + step)],
    hoverformat: step >= 86400 ? "%e %b %Y" : step >= 60 ? "%e %b, %H:%M" : "%H:%M:%S",
    showgrid: false,
  };
}

const middles = ({ times, step }) => times.map((time) => local(time + step / 2));

// Each change is a numbered line, and its number is that of the page's list. A stale time is shaded.
function timeLayout(data) {
  const upright = (time, line) => ({ type: "line", x0: local(time), x1: local(time), yref: "paper", y0: 0, y1: 1, line });
  const changes = data.changes ?? [];
  const shapes = changes.map(({ time, until }) => ({
    ...upright(time, { color: colour("muted"), dash: "dot", width: 1 }),
    ...(until && { type: "rect", x1: local(until), fillcolor: colour("muted"), opacity: 0.2 }),
  }));
  if (data.at) shapes.push(upright(data.at, { color: colour("accent"), width: 2 }));
  const annotations = changes.map(({ time, number, text }, index) => ({
    x: local(time), yref: "paper", y: 1, yanchor: "top", yshift: -17 * (index % 3), showarrow: false, text: `${number}`,
    hovertext: escaped(clipped(text, 120)), font: { size: 10 }, bgcolor: colour("card"), bordercolor: colour("line"),
  }));
  return { xaxis: timeAxis(data), shapes, annotations };
}

function durations(data, styles) {
  const [unit, size] = unitFor(Math.max(...Object.keys(styles).flatMap((name) => data[name])));
  const traces = Object.entries(styles).map(([name, style]) => ({
    name,
    y: data[name].map((seconds) => (seconds === null ? null : seconds / size)),
    customdata: data[name].map((seconds, index) => [formatDuration(seconds), data.size[index].toLocaleString()]),
    hovertemplate: name === "p50" ? "%{customdata[0]} (of %{customdata[1]})" : "%{customdata[0]}",
    ...style,
  }));
  return [traces, { ticksuffix: ` ${unit}` }];
}

function percentiles(data) {
  const line = (tone, dash, symbol) => ({
    x: middles(data), mode: "lines+markers", line: { color: colour(tone), dash, width: 2 }, marker: { size: 5, symbol },
  });
  const styles = { p50: line("accent", "solid", "circle"), p95: line("unsure", "dash", "diamond"), p99: line("bad", "dot", "x") };
  const [traces, yaxis] = durations(data, styles);
  return [traces, { ...timeLayout(data), yaxis }];
}

function depth(data) {
  const traces = data.reasons.map(({ reason, label, copies }) => ({
    type: "bar",
    name: label,
    x: middles(data),
    y: copies.map((mean) => mean || null),
    width: data.step * 900,
    marker: { color: REASON_COLOURS[reason] },
    hovertemplate: "%{y:,.3~r}",
  }));
  if (data.peaks) {
    const line = { shape: "hvh", color: colour("text"), width: 1 };
    traces.push({ name: "Most at once", x: middles(data), y: data.peaks, mode: "lines", line, hovertemplate: "%{y:,.0f}" });
  }
  return [traces, { ...timeLayout(data), barmode: "stack" }];
}

function reserved(data) {
  const x = middles(data), hovertemplate = `%{y:,.0f} ${data.unit}`;
  const traces = data.holders.map(({ name, amounts }, index) => ({
    type: "bar", name: escaped(clipped(name ?? "other work", 40)), x, y: amounts.map((amount) => amount || null),
    width: data.step * 1000, marker: { color: name === null ? REASON_COLOURS.unknown : HOLDER_COLOURS[index] }, hovertemplate,
  }));
  if (data.capacity) {
    const line = { shape: "hvh", color: colour("text"), dash: "dash", width: 1.5 };
    traces.push({ name: "Capacity", x, y: data.capacity, mode: "lines", line, hovertemplate });
  }
  return [traces, { ...timeLayout(data), barmode: "stack", yaxis: { tickformat: ",", ticksuffix: ` ${data.unit}` } }];
}

function failures(data) {
  const y = data.counts.map((count) => count || null);
  const trace = { type: "bar", name: "Failures", x: middles(data), y, width: data.step * 900, marker: { color: colour("bad") } };
  return [[trace], { ...timeLayout(data), showlegend: false, yaxis: { dtick: Math.max(...data.counts) < 6 ? 1 : undefined } }];
}

function ranking({ labels, seconds, reasons, texts: lost }) {
  const rows = labels.map((_, row) => row);
  const trace = {
    type: "bar", orientation: "h", x: seconds, y: rows, width: 0.24,
    marker: { color: reasons?.map((reason) => REASON_COLOURS[reason]) ?? colour("accent") },
    customdata: labels.map((label, row) => `${escaped(clipped(label, 80))}: ${lost[row]}`),
    hovertemplate: "%{customdata}<extra></extra>",
  };
  const above = (row, text, x, xanchor) => ({ text, x, xanchor, xref: "paper", y: row, yshift: 15, showarrow: false });
  const annotations = rows.flatMap((row) => [
    { ...above(row, escaped(clipped(labels[row], 34)), 0, "left"), font: { color: colour("text"), size: 13 } },
    above(row, lost[row], 1, "right"),
  ]);
  return [[trace], {
    annotations, height: 38 * rows.length + 8, margin: { l: 4, r: 4, t: 4, b: 4 }, showlegend: false, hovermode: "y",
    xaxis: { visible: false, range: [0, seconds[0]] }, yaxis: { visible: false, range: [rows.length - 0.7, -0.7] },
  }];
}

function crowding(data) {
  const bar = (marker) => ({ type: "bar", x: data.labels, marker });
  const styles = { p50: bar({ color: colour("accent") }), p95: bar({ color: colour("unsure"), opacity: 0.55 }) };
  const [traces, yaxis] = durations(data, styles);
  const spare = Math.max(5 - data.labels.length, 0) / 2;
  const range = [-0.5 - spare, data.labels.length - 0.5 + spare];
  return [traces, { xaxis: { type: "category", range, showgrid: false, title: { text: "starting at once", standoff: 6 } }, yaxis, bargap: 0.4 }];
}

function starts(data) {
  const x = middles(data);
  const traces = [
    { name: "Most starting at once", x, y: data.peaks, mode: "lines", fill: "tozeroy", line: { shape: "hvh", color: colour("accent"), width: 1.5 } },
    { name: "Began to run", x, y: data.started.map((count) => count || null), mode: "markers", marker: { color: colour("good"), size: 5 } },
  ];
  const label = (text, more) => ({ text, font: { size: 11, color: colour("muted") }, ...more });
  // A restart comes just before its node is ready, so their labels are kept apart.
  const shapes = data.marks.map(({ time, state }) => ({
    type: "line", x0: local(time), x1: local(time), yref: "paper", y0: 0, y1: 1,
    line: { color: colour(state === "ready" ? "good" : "unsure"), dash: "dot", width: 1.5 },
    label: label(escaped(state), { textposition: state === "restarted" ? "middle" : "end", textangle: -90, xanchor: "right", yanchor: "top" }),
  }));
  if (data.cap !== null) {
    shapes.push({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: data.cap, y1: data.cap, line: { color: colour("bad"), dash: "dash", width: 1 },
      label: label("its own cap", { textposition: "start", yanchor: "bottom" }),
    });
  }
  if (data.unheard !== null) {
    shapes.push({
      type: "rect", x0: local(Math.max(data.unheard, data.times[0])), x1: local(data.times.at(-1) + data.step),
      yref: "paper", y0: 0, y1: 1, fillcolor: colour("soft"), line: { width: 0 }, label: label("not heard from"),
    });
  }
  const top = Math.max(3, data.cap, ...data.peaks, ...data.started);
  return [traces, { xaxis: timeAxis(data), yaxis: { range: [0, top * 1.15], dtick: top < 8 ? 1 : undefined }, shapes }];
}

export const FIGURES = { percentiles, depth, reserved, failures, ranking, crowding, starts };
