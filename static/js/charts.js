// Draws each [data-chart] from its data-values, and again when they, the colour scheme or its width change.
import { FIGURES, colour } from "./figures.js";
import { showWindow } from "./time_control.js";

const REFRESH = 5000;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
const dark = matchMedia("(prefers-color-scheme: dark)");
const drawn = new Map();
// On a touch screen a drag has to scroll the page.
const dragZooms = matchMedia("(pointer: fine)").matches;

function themed({ xaxis, yaxis, ...layout }) {
  const axis = { automargin: true, fixedrange: true, gridcolor: colour("line"), zerolinecolor: colour("line") };
  const zooms = dragZooms && xaxis?.type === "date";
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 8, r: 8, t: 8, b: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    dragmode: zooms && "zoom",
    uirevision: location.search, // A series that the reader has hidden stays hidden.
    xaxis: { ...axis, fixedrange: !zooms, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ticklabelstandoff: 6, ...yaxis },
    ...layout,
  };
}

const inUtc = (milliseconds) => new Date(milliseconds).toISOString().replace(".000", "");

function showMoment({ times, end, moments }, index) {
  const query = new URLSearchParams(location.search);
  for (const [name, time] of Object.entries({ since: times[0], until: end })) query.set(name, inUtc(time * 1000));
  query.set("at", moments[index].toFixed(6));
  location.assign(`${location.pathname}?${query}#moment`);
}

function listen(plot) {
  plot.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
    if (from === undefined || to === undefined) return;
    // Plotly gives wall-clock times, and leaves out the parts that are zero.
    const [since, until] = [from, to].map((text) => new Date(text.includes(" ") ? text.replace(" ", "T") : `${text}T00:00`) / 1000);
    showWindow(inUtc(Math.floor(since) * 1000), inUtc(Math.ceil(until) * 1000));
  });
  plot.on("plotly_click", ({ points: [point] }) => {
    const data = JSON.parse(plot.parentElement.dataset.values);
    if (data.moments) showMoment(data, point.pointIndex);
  });
}

function draw() {
  for (const plot of drawn.keys()) {
    if (plot.isConnected) continue;
    Plotly.purge(plot);
    drawn.delete(plot);
  }
  for (const { dataset, firstElementChild: plot } of document.querySelectorAll("[data-chart]")) {
    const state = [dark.matches, plot.clientWidth, dataset.values].join();
    // Redrawing would remove the tooltip under the pointer, or break off a drag.
    const inUse = drawn.has(plot) && plot.querySelector(".hoverlayer > *, .zoombox");
    if (!dataset.values || drawn.get(plot) === state || inUse) continue;
    const isNew = !drawn.has(plot);
    drawn.set(plot, state);
    const [traces, layout] = FIGURES[dataset.chart](JSON.parse(dataset.values));
    Plotly.react(plot, traces, themed({ width: plot.clientWidth, ...layout }), CONFIG);
    if (isNew) listen(plot);
  }
}

// A node's chart lies outside the page's live part, which is rendered far more often than a chart is worth.
function follow(section) {
  let askedAt = 0, latest;
  async function load() {
    askedAt = Date.now();
    const url = (latest = section.dataset.url + location.search);
    const values = await fetch(url).then((reply) => (reply.ok ? reply.text() : null)).catch(() => null);
    if (url !== latest) return;
    section.querySelector(".unanswered").hidden = values !== null;
    if (values !== null) section.querySelector("[data-chart]").dataset.values = values;
    draw();
  }
  document.addEventListener("whywait:filtered", load);
  document.addEventListener("whywait:updated", () => !document.hidden && Date.now() - askedAt > REFRESH && load());
  load();
}

document.addEventListener("whywait:updated", draw);
dark.addEventListener("change", draw);
addEventListener("resize", draw);
document.querySelectorAll("#starts:has([data-chart])").forEach(follow);
draw();
