// What the page's parts share, and its tables. Names reach the page only through textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const SCALES = {
  nanoseconds: [[1, " ns"], [1e3, " µs"], [1e6, " ms"], [1e9, " s"], [3.6e12, " h"]],
  bytes: [[1, " B"], [2 ** 10, " KiB"], [2 ** 20, " MiB"], [2 ** 30, " GiB"], [2 ** 40, " TiB"]],
  share: [[0.01, "%"]],
  watts: [[1, " W"]],
};

function format(value, unit) {
  if (unit === "count") return Math.round(value).toLocaleString("en-US");
  const [size, suffix] = SCALES[unit].findLast(([size]) => value >= size) ?? SCALES[unit][0];
  return Number((value / size).toPrecision(3)) + suffix;
}

function element(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

// Shows describe(event) beside the pointer while it is over target.
function tooltip(target, describe) {
  const tip = byId("tip");
  target.addEventListener("mouseleave", () => (tip.hidden = true));
  target.addEventListener("mousemove", (event) => {
    tip.textContent = describe(event);
    tip.hidden = !tip.textContent;
    const place = (at, size, room) => Math.max(0, Math.min(at + 14, room - size - 20)) + "px";
    tip.style.left = "0";
    tip.style.left = place(event.clientX, tip.offsetWidth, innerWidth);
    tip.style.top = place(event.clientY, tip.offsetHeight, innerHeight);
  });
}

function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const was = heading.getAttribute("aria-sort");
  const descending = was ? was === "ascending" : numeric;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const cell = (row) => row.cells[heading.cellIndex];
  const value = (row) => Number(cell(row).dataset.value ?? -Number.MAX_VALUE);
  const compare = numeric
    ? (a, b) => value(a) - value(b)
    : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
