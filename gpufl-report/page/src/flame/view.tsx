// The flame graph, with its root at the top.

import { useMemo, useRef, useState } from "preact/hooks";
import { amend, Choice, go, Link, useAddress } from "../address";
import { changeColour, colourOf, MATCH } from "../colours";
import { at, data, NONE, type Profile } from "../data";
import { change, format, percent, profileTitle } from "../format";
import { FRAMES, framesIn, fullName, Match, nameOf, profileOf, total } from "../stacks";
import { subjectName } from "../subject";
import { hideTip, onKey, showTip, useSize } from "../surface";
import { type Box, grow, layOut, type Node } from "./tree";

const ROW = 22;

const amount = (profile: Profile, value: number) =>
  `${profile.estimated ? "~" : ""}${format(value, profile.unit)} (${percent(value / total(profile))})`;

function Matched({ profile, match }: { profile: Profile; match?: Match }) {
  if (!match) return <>{format(total(profile), profile.unit)} in all</>;
  const matched = (it: Profile) => total(it, (site) => match.has(site));
  if (matched(profile)) return <>{amount(profile, matched(profile))} matched</>;
  const other = data.profiles.find(matched);
  return (
    <>
      No match here.{" "}
      {other && <Link to={{ type: other.type }}>There is one in {profileTitle(other.type)}.</Link>}
    </>
  );
}

export function FlameGraph() {
  const address = useAddress();
  const profile = profileOf(address.type) ?? at(data.profiles, 0);
  const [frames, search, subject] = [framesIn(address.frames), address.search, subjectName(address.show)];
  const match = useMemo(() => {
    if (search?.trim()) return Match.search(search);
    return subject === undefined ? undefined : new Match([subject]);
  }, [search, subject]);
  const tree = useMemo(
    () => grow(data.compared ? data.profiles : [profile], frames, match?.names ?? new Set()),
    [profile, frames, match],
  );
  const side = data.compared ? data.profiles.indexOf(profile) : 0;
  let focus = tree.find(address.zoom);
  while (focus.parent && !focus.totals[side]) focus = focus.parent;

  const area = useRef<HTMLDivElement>(null);
  const { width } = useSize(area);
  const boxes = useMemo(() => layOut(focus, side, 1.5 / Math.max(width, 1)), [focus, side, width]);
  // Only one box is reached by Tab. The arrow keys lead to the others.
  const [visited, setVisited] = useState<Node>();
  const cursor = boxes.find((box) => box.node === visited) ?? boxes.find((box) => box.node === focus);

  const textOf = (node: Node) => (node.name === NONE ? "all" : nameOf(node.name).short);
  const figures = ({ totals: [after = 0, before = 0] }: Node) =>
    data.compared
      ? `${change(before, after)}: ${format(before, profile.unit)} in A, ${format(after, profile.unit)} in B`
      : amount(profile, after);
  const open = ({ node, isPinned }: Box) =>
    go(node.parent && (isPinned || node === focus) ? { show: `name:${node.name}` } : { zoom: node.address });
  const moveTo = (box?: Box) => box && document.getElementById(`frame-${box.node.address}`)?.focus();
  const beside = (box: Box, by: number) => {
    const row = boxes.filter(
      (it) => it.isPinned === box.isPinned && (it.isPinned || it.node.depth === box.node.depth),
    );
    return row[row.indexOf(box) + by];
  };

  const draw = (box: Box) => {
    const { node, left, isPinned } = box;
    const [after = 0, before = 0] = node.totals;
    const isMatch = match?.names.has(node.name);
    const colour = data.compared ? changeColour(before, after) : colourOf(node.name);
    const kind = node.name === NONE ? "root" : nameOf(node.name).kind;
    return (
      <button
        type="button"
        key={node.address}
        id={`frame-${node.address}`}
        class={`${kind}${isMatch ? " match" : ""}${node.depth < focus.depth ? " above" : ""}`}
        aria-label={textOf(node)}
        tabIndex={box === cursor ? 0 : -1}
        style={{
          top: `${isPinned ? 0 : node.depth * ROW}px`,
          left: `${left * 100}%`,
          width: `${box.width * 100}%`,
          background: isMatch && !data.compared ? MATCH : colour,
        }}
        onClick={() => open(box)}
        onFocus={() => setVisited(node)}
        onPointerMove={(event) => showTip(event, [node.parent ? fullName(node.name) : "all", figures(node)])}
        onPointerLeave={hideTip}
        onKeyDown={(event) =>
          onKey(event, {
            ArrowUp: () => moveTo(boxes.find((it) => it.node === node.parent)),
            ArrowDown: () => moveTo(boxes.find((it) => it.node.parent === node)),
            ArrowLeft: () => moveTo(beside(box, -1)),
            ArrowRight: () => moveTo(beside(box, 1)),
          })
        }
      >
        {box.width * width > 28 && textOf(node) + (data.compared ? ` [${change(before, after)}]` : "")}
      </button>
    );
  };
  const pinned = boxes.filter((box) => box.isPinned);

  return (
    <>
      <div class="controls">
        <Choice
          label={data.compared ? "Widths" : "Measure"}
          name="type"
          value={profile.type}
          options={data.profiles.map(({ type }) => [
            type,
            data.compared ? `Widths of ${type}` : profileTitle(type),
          ])}
        />
        <Choice label="Frames" name="frames" value={frames} options={FRAMES} />
        <input
          type="search"
          placeholder="Search"
          aria-label="Search frames"
          autocomplete="off"
          value={search ?? ""}
          onInput={(event) => amend({ search: event.currentTarget.value })}
        />
        <button type="button" disabled={!focus.parent} onClick={() => go({ zoom: undefined })}>
          Reset zoom
        </button>
        <span id="matched" aria-live="polite">
          <Matched profile={profile} match={match} />
        </span>
      </div>
      <div id="flame" class="canvas" ref={area}>
        {/* The height is that of the whole tree, so that a zoom moves nothing. */}
        <div style={{ height: `${(tree.depth + (pinned.length ? 0 : 1)) * ROW}px` }}>
          {boxes.filter((box) => !box.isPinned).map(draw)}
        </div>
        {pinned.length > 0 && <div class="pinned">{pinned.map(draw)}</div>}
      </div>
      <p class="status" aria-live="polite">
        {cursor && `${textOf(cursor.node)}: ${figures(cursor.node)}`}
      </p>
      <p class="hint">
        {data.compared && "Red grew, and blue shrank. A is scaled to B's amount of work. "}
        Click a frame to zoom, and again for its detail. Kernels and causes of idle time are in the last row.
        <span class="keys"> Keys: arrows and Enter.</span>
      </p>
    </>
  );
}
