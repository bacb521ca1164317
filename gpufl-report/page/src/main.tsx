// Adds the other views, and the panel of details, to the summary that gpufl wrote as HTML.

import "./views.css";
import { type FunctionComponent, render } from "preact";
import { useLayoutEffect } from "preact/hooks";
import { Link, useAddress } from "./address";
import { data } from "./data";
import { Detail } from "./detail/panel";
import { FlameGraph } from "./flame/view";
import { hasRanks, Ranks } from "./ranks";
import { Source } from "./source";
import { enliven } from "./summary/enliven";
import { Timeline } from "./timeline/view";

const ALL_VIEWS: [key: string, title: string, isThere: boolean, View?: FunctionComponent][] = [
  ["summary", "Summary", true],
  ["timeline", "Timeline", data.timeline !== null, Timeline],
  ["flame", "Flame graph", data.profiles.length > 0, FlameGraph],
  ["ranks", "Ranks", hasRanks, Ranks],
  ["source", "Source", !data.compared, Source],
];
const VIEWS = ALL_VIEWS.filter(([, , isThere]) => isThere);

function App() {
  const address = useAddress();
  const [view = "summary", title, , View] = VIEWS.find(([key]) => key === address.view) ?? [];
  // The summary stays in place under other views, so that it keeps its scroll position.
  useLayoutEffect(() => {
    document.documentElement.dataset.view = view;
  }, [view]);
  return (
    <>
      <nav id="views" aria-label="Views">
        <b>gpufl</b>
        {VIEWS.map(([key, text]) => (
          <Link key={key} to={{ view: key }} current={key === view}>
            {text}
          </Link>
        ))}
      </nav>
      {View && (
        <section id="view" aria-label={title}>
          <View />
        </section>
      )}
      <Detail />
    </>
  );
}

enliven();
render(<App />, document.getElementById("app") ?? document.body);
