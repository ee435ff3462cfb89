// Draws each [data-chart] from its data-values, and again when they, the colour scheme or its width change.
import { FIGURES, colour } from "./figures.js";

const REFRESH = 5000;
const dark = matchMedia("(prefers-color-scheme: dark)");
const drawn = new Map();

function themed({ xaxis, yaxis, ...layout }) {
  const axis = { automargin: true, fixedrange: true, gridcolor: colour("line"), zerolinecolor: colour("line") };
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 8, r: 8, t: 8, b: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    dragmode: false,
    uirevision: location.search, // A series that the reader has hidden stays hidden.
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ticklabelstandoff: 6, ...yaxis },
    ...layout,
  };
}

function draw() {
  for (const plot of drawn.keys()) {
    if (plot.isConnected) continue;
    Plotly.purge(plot);
    drawn.delete(plot);
  }
  for (const { dataset, firstElementChild: plot } of document.querySelectorAll("[data-chart]")) {
    const state = [dark.matches, plot.clientWidth, dataset.values].join();
    // Redrawing would remove the tooltip under the pointer.
    const inUse = drawn.has(plot) && plot.querySelector(".hoverlayer > *");
    if (!dataset.values || drawn.get(plot) === state || inUse) continue;
    drawn.set(plot, state);
    const [traces, layout] = FIGURES[dataset.chart](JSON.parse(dataset.values));
    Plotly.react(plot, traces, themed({ width: plot.clientWidth, ...layout }), { displayModeBar: false });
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
    section.querySelector(".notice").hidden = values !== null;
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
document.querySelectorAll("#starts").forEach(follow);
draw();
