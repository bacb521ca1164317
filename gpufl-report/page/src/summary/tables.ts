// Sorts, filters and opens the summary's tables. Their state is in the address.

import { amend, follow, go } from "../address";
import { at } from "../data";
import { format } from "../format";

/** A shorter table is taken in at a glance. */
const MIN_ROWS_TO_FILTER = 5;

/** `order` is a column's number, from one. It is negative for the greatest first. */
function sorted(rows: HTMLTableRowElement[], order: number, isNumeric: boolean) {
  const cell = (row: HTMLTableRowElement) => at(row.cells, Math.abs(order) - 1);
  const value = (row: HTMLTableRowElement) => Number(cell(row).dataset.value ?? -Number.MAX_VALUE);
  const collator = new Intl.Collator("en", { numeric: true });
  return rows.toSorted(
    (a, b) =>
      Math.sign(order) *
      (isNumeric ? value(a) - value(b) : collator.compare(cell(a).textContent, cell(b).textContent)),
  );
}

/** A row's text, with the whole of its shortened names. */
function textOf(row: HTMLTableRowElement): string {
  const titles = [...row.querySelectorAll<HTMLElement>("[title]")].map((element) => element.title);
  return [...[...row.cells].map((cell) => cell.textContent), ...titles].join("\n").toLowerCase();
}

export function addControls(table: HTMLTableElement, key: string) {
  const body = at(table.tBodies, 0);
  const [rows, headings] = [[...body.rows], [...table.querySelectorAll("th")]];
  const limit = Number(table.dataset.rows);
  const [filterKey, sortKey, allKey] = [`${key}.filter`, `${key}.sort`, `${key}.all`];

  const filter = Object.assign(document.createElement("input"), {
    type: "search",
    className: "filter",
    placeholder: "Filter",
    ariaLabel: "Filter the table",
    autocomplete: "off",
    oninput: () => amend({ [filterKey]: filter.value }),
  });
  const more = Object.assign(document.createElement("button"), { className: "more" });
  if (rows.length >= MIN_ROWS_TO_FILTER) table.parentElement?.before(filter);
  table.parentElement?.after(more);

  let drawn = "";
  follow(({ [filterKey]: query = "", [sortKey]: sort, [allKey]: all }) => {
    const state = JSON.stringify([query, sort, all]);
    if (state === drawn) return;
    drawn = state;
    filter.value = query;

    const order = Number(sort);
    headings.forEach((heading, index) => {
      const own = index + 1;
      heading.ariaSort = Math.abs(order) !== own ? null : order < 0 ? "descending" : "ascending";
      const first = heading.classList.contains("number") ? -own : own;
      heading.onclick = () => amend({ [sortKey]: Math.abs(order) === own ? -order : first });
    });
    const column = headings[Math.abs(order) - 1];
    const ordered = column ? sorted(rows, order, column.classList.contains("number")) : rows;
    if (ordered.some((row, index) => body.rows[index] !== row)) body.append(...ordered);

    const matching = query ? ordered.filter((row) => textOf(row).includes(query.toLowerCase())) : ordered;
    const visible = new Set(all ? matching : matching.slice(0, limit));
    for (const row of rows) row.hidden = !visible.has(row);
    const rest = matching.length - limit;
    more.hidden = rest <= 0 && matching.length > 0;
    if (matching.length === 0) {
      more.textContent = "No row matches. Clear the filter";
      more.onclick = () => go({ [filterKey]: undefined });
    } else {
      more.textContent = all ? "Show fewer" : `… and ${format(rest, "count")} more`;
      more.onclick = () => go({ [allKey]: all ? undefined : 1 });
    }
  });
}
