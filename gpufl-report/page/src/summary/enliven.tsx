// Brings the summary to life: its links, findings, charts and tables.

import { render } from "preact";
import { go, shown } from "../address";
import { data } from "../data";
import { Excerpt } from "../source";
import { fullName } from "../stacks";
import { drawCharts } from "./charts";
import { addControls } from "./tables";

const LINK = "#show=";

export function enliven() {
  for (const link of document.querySelectorAll<HTMLAnchorElement>(`#summary a[href^="${LINK}"]`)) {
    const show = link.getAttribute("href")?.slice(LINK.length);
    const [name] = shown(show, "name");
    if (name !== undefined) link.title = fullName(name);
    // The bare link would drop the filters that are in the address.
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      go({ show });
    });
  }
  document.querySelectorAll(".finding").forEach((element, index) => {
    const line = data.findings[index]?.line ?? null;
    // Without source files, saying once how to get them is enough.
    if (line !== null && (data.files || index === 0)) {
      render(<Excerpt name={line} />, element.appendChild(document.createElement("div")));
    }
  });
  const charts = document.getElementById("charts");
  if (charts) drawCharts(charts);
  for (const section of document.querySelectorAll("#summary section")) {
    section.querySelectorAll("table[data-rows]").forEach((table, index) => {
      if (table instanceof HTMLTableElement) addControls(table, section.id + (index || ""));
    });
  }
}
