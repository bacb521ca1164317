// Source files, with the GPU time, idle time and memory of each line.

import "./source.css";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Choice, Link, useAddress } from "./address";
import { data, type SourceFile, type Unit } from "./data";
import { format } from "./format";
import { lineOf, nameOf, profileOf, stackOf } from "./stacks";

const CONTEXT_LINES = 3;
const MEASURES: [title: string, unit: Unit][] = [
  ["GPU time", "nanoseconds"],
  ["Idle", "nanoseconds"],
  ["Memory", "bytes"],
];

/** For each measure: what is charged to a line, and that with all that it calls. */
interface Costs {
  name: number;
  own: number[];
  all: number[];
}

let known: Map<string, Map<number, Costs>> | undefined;

/** By file and line. */
function costs(): Map<string, Map<number, Costs>> {
  if (known) return known;
  const files = new Map<string, Map<number, Costs>>();
  const of = (name: number) => {
    const [file, line] = nameOf(name).place ?? [];
    if (!file || !line) return undefined;
    const lines = files.get(file) ?? new Map<number, Costs>();
    const found = lines.get(line) ?? { name, own: [0, 0, 0], all: [0, 0, 0] };
    files.set(file, lines.set(line, found));
    return found;
  };
  const charge = (measure: number, value: number, line: number, callers: number[]) => {
    const add = (sums?: number[]) => sums?.splice(measure, 1, (sums[measure] ?? 0) + value);
    add(of(line)?.own);
    for (const caller of new Set([line, ...callers].map(of))) add(caller?.all);
  };
  ["gpu-time", "gpu-idle"].forEach((type, measure) => {
    for (const [site, value] of profileOf(type)?.sums ?? []) {
      const callers = stackOf(site).filter((name) => nameOf(name).own);
      charge(measure, value, lineOf(site), callers);
    }
  });
  for (const [line, bytes] of Object.entries(data.memory)) charge(2, bytes, Number(line), []);
  known = files;
  return files;
}

const ownSum = (lines: Map<number, Costs> | undefined, measure: number) =>
  [...(lines?.values() ?? [])].reduce((sum, it) => sum + (it.own[measure] ?? 0), 0);

function Cost({ of, measure, unit, whole }: { of?: Costs; measure: number; unit: Unit; whole: number }) {
  const [own = 0, all = 0] = [of?.own[measure], of?.all[measure]];
  if (!of || !all) return <td />;
  return (
    <td class={own ? "cost" : "cost called"} style={{ "--share": `${(100 * own) / whole}%` }}>
      <Link to={{ show: `name:${of.name}` }} title={`${format(all, unit)} with what this line calls`}>
        {own ? format(own, unit) : `(${format(all, unit)})`}
      </Link>
    </td>
  );
}

function Listing({
  file,
  from,
  to,
  marked,
}: {
  file: SourceFile;
  from: number;
  to: number;
  marked?: number;
}) {
  const lines = costs().get(file.path);
  const measures = MEASURES.map(([title, unit], measure) => {
    const whole = [...costs().values()].reduce((sum, it) => sum + ownSum(it, measure), 0);
    return { title, unit, measure, whole };
  }).filter(({ whole }) => whole > 0);
  const texts = file.lines.slice(from - 1, to);
  const indent = texts.reduce(
    (least, text) => (text.trim() ? Math.min(least, text.search(/\S/)) : least),
    Infinity,
  );
  return (
    <table class="listing">
      <thead>
        <tr>
          {measures.map(({ title }) => (
            <th key={title}>{title}</th>
          ))}
          <th>Line</th>
          <th>{file.found}</th>
        </tr>
      </thead>
      <tbody>
        {texts.map((text, index) => (
          <tr key={from + index} class={from + index === marked ? "marked" : undefined}>
            {measures.map((it) => (
              <Cost key={it.title} of={lines?.get(from + index)} {...it} />
            ))}
            <td>{from + index}</td>
            <td>{text.slice(indent)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

function HowToGet() {
  return (
    <p class="hint">
      To see the source here, add <code>--source DIR</code> to <code>gpufl report</code>, with the folder that
      holds your code.
    </p>
  );
}

const Warning = ({ file }: { file: SourceFile }) =>
  file.warning ? <p class="warning">{file.warning}</p> : null;

/** The lines around a name's, if it has one. */
export function Excerpt({ name }: { name: number }) {
  const { place: [path, line] = [], own } = nameOf(name);
  if (!path || !line || !own) return null;
  if (!data.files) return <HowToGet />;
  const file = data.files.find((it) => it.path === path);
  if (!file) return null;
  return (
    <div class="excerpt">
      <Warning file={file} />
      {file.found && (
        <>
          <div class="scroll">
            <Listing
              file={file}
              from={Math.max(1, line - CONTEXT_LINES)}
              to={line + CONTEXT_LINES}
              marked={line}
            />
          </div>
          <Link to={{ view: "source", file: path, line }}>The whole file</Link>
        </>
      )}
    </div>
  );
}

export function Source() {
  const address = useAddress();
  const weight = (file: SourceFile) =>
    file.found ? ownSum(costs().get(file.path), 0) + ownSum(costs().get(file.path), 1) : -1;
  const files = (data.files ?? []).toSorted((a, b) => weight(b) - weight(a));
  const file = files.find((it) => it.path === address.file) ?? files[0];
  const lines = [...(costs().get(file?.path ?? "") ?? [])];
  const [heaviest] = lines.sort(([, a], [, b]) => (b.own[0] ?? 0) - (a.own[0] ?? 0))[0] ?? [];
  const marked = Number(address.line) || heaviest;
  const area = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (file && marked) area.current?.querySelector(".marked")?.scrollIntoView({ block: "center" });
  }, [file, marked]);
  if (!data.files) return <HowToGet />;
  if (!file) return <p>This recording names no source file of yours.</p>;
  return (
    <>
      <div class="controls">
        <Choice
          label="File"
          name="file"
          resets="line"
          value={file.path}
          options={files.map((it) => [it.path, it.found ?? `${it.path} (not shown)`])}
        />
        <span>Recorded as {file.path}</span>
      </div>
      <Warning file={file} />
      <div id="source" class="canvas" ref={area}>
        {file.found && <Listing file={file} from={1} to={file.lines.length} marked={marked} />}
      </div>
      <p class="hint">
        Times are for the whole run. One in brackets was spent in what the line calls. Memory is what the line
        held at the peak, in a recording made with <code>--memory</code>.
      </p>
    </>
  );
}
