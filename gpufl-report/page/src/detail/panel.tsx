// The panel that shows whatever `show` in the address names.

import { useEffect, useMemo, useRef } from "preact/hooks";
import { go, Link, useAddress } from "../address";
import { subjectFinding, subjectName } from "../subject";
import { subjectEvent, subjectGap, subjectStep } from "../timeline/model";
import { EventDetail, GapDetail, StepDetail } from "./moment";
import { FindingDetail, NameDetail } from "./name";

const CLOSED = { show: undefined, at: undefined };

function contentOf(show: string) {
  const [finding, name] = [subjectFinding(show), subjectName(show)];
  if (finding) return <FindingDetail finding={finding} />;
  if (name !== undefined) return <NameDetail name={name} />;
  const [event, gap, step] = [subjectEvent(show), subjectGap(show), subjectStep(show)];
  if (event) return <EventDetail event={event} />;
  if (gap) return <GapDetail gap={gap} />;
  return step ? <StepDetail step={step} /> : <p>This page has nothing at that address.</p>;
}

export function Detail() {
  const { show } = useAddress();
  const content = useMemo(() => show && contentOf(show), [show]);
  const panel = useRef<HTMLElement>(null);
  useEffect(() => {
    if (!show) return;
    // A link hands the keyboard over to the panel, and gets it back. A graph keeps it.
    const opener = document.activeElement;
    const isLink = opener instanceof HTMLAnchorElement;
    if (isLink || opener === document.body) panel.current?.focus({ preventScroll: true });
    const close = (event: KeyboardEvent) => {
      if (event.key !== "Escape" || event.target instanceof HTMLInputElement) return;
      go(CLOSED);
      if (isLink) opener.focus({ preventScroll: true });
    };
    addEventListener("keydown", close);
    return () => removeEventListener("keydown", close);
  }, [show]);
  if (!show) return null;
  return (
    <aside id="detail" key={show} ref={panel} tabIndex={-1} aria-label="Detail">
      <Link class="close" to={CLOSED} title="Close">
        ✕
      </Link>
      {content}
    </aside>
  );
}
