// Line charts over time, one line for each GPU. A null is a time that was not observed.
(() => {
  const area = byId("charts");
  if (!area) return;
  const COLOURS = ["#1a9e72", "#3b82f6", "#f59e0b", "#a855f7", "#ef4444", "#06b6d4", "#84cc16", "#ec4899"];
  const [LEFT, TOP, BOTTOM] = [58, 10, 138];

  function shape(parent, tag, attributes, text = "") {
    const child = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
    for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
    child.textContent = text;
    return child;
  }

  // A round number that is no less than value.
  function ceiling(value, unit) {
    if (unit === "share") return 1;
    if (unit === "bytes") return 2 ** Math.ceil(Math.log2(value || 1));
    const step = 10 ** Math.floor(Math.log10(value || 1));
    return Math.ceil(value / step) * step || 1;
  }

  // The unbroken runs of a series, as lists of [index, value].
  function runs(values) {
    const all = [[]];
    values.forEach((value, at) => (value === null ? all.push([]) : all.at(-1).push([at, value])));
    return all.filter((run) => run.length);
  }

  function plot(chart, svg) {
    const right = svg.clientWidth - 2;
    const points = chart.series[0].values.length;
    const top = ceiling(Math.max(...chart.series.map((s) => Math.max(...s.values))), chart.unit);
    const x = (at) => LEFT + ((right - LEFT) * at) / points;
    const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
    svg.replaceChildren();
    for (const [part, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
      const level = y(top * part);
      shape(svg, "line", { x1: LEFT, x2: right, y1: level, y2: level });
      shape(svg, "text", { x: LEFT - 6, y: level + 4, "text-anchor": "end" }, format(top * part, chart.unit));
      const time = part ? format(points * part * chart.step_ns, "nanoseconds") : "0";
      shape(svg, "text", { x: x(points * part), y: BOTTOM + 16, "text-anchor": anchor }, time);
    }
    chart.series.forEach((series, index) => {
      const colour = COLOURS[index % COLOURS.length];
      for (const run of runs(series.values)) {
        const [[first, opening], [last, closing]] = [run[0], run.at(-1)];
        const line = [[first, opening], ...run.map(([at, v]) => [at + 0.5, v]), [last + 1, closing]]
          .map(([at, value]) => `${x(at)},${y(value)}`)
          .join(" ");
        const outline = `${x(first)},${BOTTOM} ${line} ${x(last + 1)},${BOTTOM}`;
        shape(svg, "polygon", { points: outline, fill: colour, opacity: 0.14 / chart.series.length });
        shape(svg, "polyline", { points: line, fill: "none", stroke: colour, "stroke-width": 1.6 });
      }
    });
  }

  function describe(chart, svg, event) {
    const bounds = svg.getBoundingClientRect();
    const part = (event.clientX - bounds.left - LEFT) / (bounds.width - 2 - LEFT);
    if (part < 0 || part >= 1) return "";
    const at = Math.floor(part * chart.series[0].values.length);
    const lines = chart.series.map(({ name, values }) =>
      `${name}: ${values[at] === null ? "not observed" : format(values[at], chart.unit)}`);
    return ["+" + format(at * chart.step_ns, "nanoseconds"), ...lines].join("\n");
  }

  for (const chart of data.charts) {
    const panel = element(area, "div");
    element(panel, "h3", chart.title);
    const svg = shape(panel, "svg", { role: "img", "aria-label": chart.title });
    const legend = element(panel, "div");
    legend.className = "legend";
    chart.series.forEach((series, index) => {
      const entry = element(legend, "span");
      element(entry, "i").style.background = COLOURS[index % COLOURS.length];
      entry.append(series.name);
    });
    new ResizeObserver(() => plot(chart, svg)).observe(panel);
    tooltip(svg, (event) => describe(chart, svg, event));
  }
})();
