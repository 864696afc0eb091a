const all = (selector) => [...document.querySelectorAll(selector)];
const board = document.getElementById("leaderboard");
const ticks = all("input.row");
const eachRun = document.getElementById("each-run");
const touch = matchMedia("(pointer: coarse)").matches;
const charts = all(".figure").map((plot) => ({ plot, ...JSON.parse(plot.firstElementChild.textContent) }));

function isShown({ row, part }) {
  if (ticks[row] && !ticks[row].checked) return false;
  if (part === "peaks") return document.getElementById("peaks").checked;
  return part === "repeat" ? eachRun.checked : part === "band" ? !eachRun.checked : true;
}

// The range of the traces that are not wild, where the wild ones would squeeze them into under half of the chart.
function tameRange(traces) {
  const span = (some) => some.reduce(([low, high], { y, error_y }) => {
    y.forEach((value, index) => {
      const error = error_y?.array[index] ?? 0;
      [low, high] = [Math.min(low, value - error), Math.max(high, value + error)];
    });
    return [low, high];
  }, [Infinity, -Infinity]);
  const [low, high] = span(traces.filter(({ meta }) => !meta.wild));
  const [lowest, highest] = span(traces);
  const height = high - low || Math.abs(high) || 1;
  return low <= high && highest - lowest > 2 * height ? [low - 0.07 * height, high + 0.07 * height] : null;
}

// Plotly hovers only near a logged point. This finds the line under the mouse, and labels that line's nearest point.
function hoverOnLine(plot, { clientX, clientY, target }) {
  if (clientX === undefined) return true;
  const { xaxis, yaxis } = plot._fullLayout;
  const { left, top } = target.getBoundingClientRect();
  let nearest = { distance: 30 };
  plot.data.forEach(({ x, y, mode, hoverinfo }, curveNumber) => {
    if (hoverinfo === "skip") return;
    const isLine = mode.includes("lines");
    const points = x.map((_, index) => [left + xaxis.d2p(x[index]) - clientX, top + yaxis.d2p(y[index]) - clientY]);
    points.forEach(([fromX, fromY], index) => {
      const [toX, toY] = (isLine && points[index + 1]) || [fromX, fromY];
      const [dx, dy] = [toX - fromX, toY - fromY];
      const along = Math.min(Math.max(-(fromX * dx + fromY * dy) / (dx * dx + dy * dy) || 0, 0), 1);
      const distance = Math.hypot(fromX + along * dx, fromY + along * dy) - (isLine ? 0 : 3);  // A dot has a radius.
      if (distance <= nearest.distance) nearest = { distance, curveNumber, pointNumber: index + Math.round(along) };
    });
  });
  const { distance, ...point } = nearest;
  "curveNumber" in point ? Plotly.Fx.hover(plot, [point]) : Plotly.Fx.unhover(plot);
  return false;
}

function draw({ plot, data, layout }) {
  if (plot.nextElementSibling?.matches(".clipped")) {
    data = data.filter(({ meta }) => isShown(meta));
    const range = tameRange(data);
    layout = { ...layout, yaxis: { ...layout.yaxis, ...(range && { range }) } };
    plot.nextElementSibling.hidden = !range;
    // A ladder's logarithmic axis has no ticks for the rows of a single size.
    const ends = data.filter(({ meta }) => meta.part && meta.part !== "peaks").map(({ x }) => Math.max(...x));
    if (ends.length && Math.max(...ends) <= 10 * Math.min(...ends)) layout.xaxis = { ...layout.xaxis, type: "linear", dtick: null };
  }
  if (!data.length) {
    const text = ticks.some((tick) => tick.checked) ? "No ticked row has this curve." : "Tick a row to see its curve.";
    const annotations = [{ text, showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5, font: { size: 14, color: "#5a6272" } }];
    layout = { ...layout, xaxis: { visible: false }, yaxis: { visible: false }, dragmode: false, annotations };
  }
  plot.style.height = `${layout.height}px`;  // When the window is resized, a chart takes the height of its element.
  // A chart that takes drags keeps a finger from scrolling the page.
  const still = touch || layout.dragmode === false;
  layout = { ...structuredClone(layout), dragmode: still ? false : "zoom" };
  // Buttons are named one by one, since Plotly's own choice has one that uploads the chart.
  const buttons = still ? [] : ["zoom2d", "pan2d", "autoScale2d", "resetScale2d"];
  // `react` would keep the first drawing's ranges for "Reset axes".
  Plotly.newPlot(plot, data, layout, {
    modeBarButtons: [["toImage", ...buttons]],
    displayModeBar: touch ? false : "hover",
    showSendToCloud: false,
    displaylogo: false,
    scrollZoom: false,
    responsive: true,
  });
  if (data.some(({ meta }) => meta?.part)) plot.on("plotly_beforehover", (event) => hoverOnLine(plot, event));
}

// The choice is kept in the history, and not by the browser's own restoring of forms, which tells no script.
const boxes = all("input");
for (const box of boxes) box.checked = history.state?.[box.name] ?? box.checked;
charts.forEach(draw);

function update() {
  history.replaceState(Object.fromEntries(boxes.map((box) => [box.name, box.checked])), "");
  charts.filter(({ data }) => data.some(({ meta }) => meta?.part)).forEach(draw);
}
for (const box of boxes) box.addEventListener("change", update);
for (const button of all("[data-show]")) button.addEventListener("click", () => {
  for (const tick of ticks) tick.checked = ["all", tick.value].includes(button.dataset.show);
  update();
});

document.getElementById("more")?.addEventListener("click", ({ target }) => {
  board.classList.remove("short");
  target.parentElement.remove();
});

for (const frame of all(".scroll")) {
  const cue = Object.assign(document.createElement("p"), { className: "sideways", textContent: "Scroll the table sideways for more →" });
  frame.before(cue);
  const watch = new ResizeObserver(() => (cue.hidden = frame.scrollWidth <= frame.clientWidth));
  for (const element of [frame, frame.firstElementChild]) watch.observe(element);
}

const headings = all("#leaderboard th");
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = (row) => row.cells[column].dataset.sort ?? row.cells[column].textContent;
  const order = (a, b) => {
    if (a === "" || b === "") return (a === "") - (b === "");  // Empty cells stay last.
    return sign * (isNaN(a) || isNaN(b) ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  };
  board.tBodies[0].append(...[...board.tBodies[0].rows].sort((a, b) => order(key(a), key(b))));
}));
