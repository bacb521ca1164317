// What `show` in the address refers to.

import { shown } from "./address";
import { data, NONE } from "./data";

export const subjectFinding = (show: string | undefined) => data.findings[shown(show, "finding")[0] ?? NONE];

/** The name that is shown, or the line of the finding that is. The views light it up. */
export function subjectName(show: string | undefined): number | undefined {
  const name = subjectFinding(show)?.line ?? shown(show, "name")[0] ?? NONE;
  return name in data.names ? name : undefined;
}
