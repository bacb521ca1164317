// The flame graph, root at the top. A profile is a flat list of (parent, frame, own value).
(() => {
  const graph = byId("flame");
  if (!graph) return;
  const ROW = 20;
  const HIDDEN = { default: [], python: ["native"], native: ["python"] };
  const drawn = new WeakMap();
  let profile, root, focus;

  const newNode = (parent, [name, kind, full]) =>
    ({ parent, name, kind, full: full ?? name, total: 0, children: new Map() });

  function build() {
    profile = data.profiles[byId("type").selectedIndex];
    const hidden = HIDDEN[byId("frames").value];
    root = focus = newNode(null, ["all", "marker"]);
    const nodes = [root];
    const totals = [0];
    for (let at = 0; at < profile.nodes.length; at += 3) {
      const [parentIndex, frameIndex, value] = profile.nodes.slice(at, at + 3);
      const frame = data.frames[frameIndex];
      let node = nodes[parentIndex];
      if (!hidden.includes(frame[1])) {
        if (!node.children.has(frameIndex)) node.children.set(frameIndex, newNode(node, frame));
        node = node.children.get(frameIndex);
      }
      nodes.push(node);
      totals.push(value);
    }
    nodes.forEach((node, index) => {
      for (; node && totals[index]; node = node.parent) node.total += totals[index];
    });
    draw();
  }

  // A regular expression where it is one, else plain text.
  function matcher() {
    const query = byId("search").value;
    if (!query) return () => false;
    const literal = (node) => node.full.toLowerCase().includes(query.toLowerCase());
    try {
      const pattern = new RegExp(query, "i");
      return (node) => literal(node) || pattern.test(node.full);
    } catch {
      return literal;
    }
  }

  function draw() {
    const matches = matcher();
    const boxes = document.createDocumentFragment();
    const narrowest = 1.5 / graph.clientWidth;
    let rows = 0;
    const box = (node, depth, left, width) => {
      const div = element(boxes, "div", width * graph.clientWidth > 28 ? node.name : "");
      div.className = node.kind;
      div.classList.toggle("match", matches(node));
      div.style.cssText = `top:${depth * ROW}px;left:${left * 100}%;width:${width * 100}%`;
      drawn.set(div, node);
      rows = Math.max(rows, depth + 1);
      return div;
    };
    const descend = (node, depth, left) => {
      if (node.total / focus.total < narrowest) return;
      box(node, depth, left, node.total / focus.total);
      for (const child of [...node.children.values()].sort((a, b) => b.total - a.total)) {
        descend(child, depth + 1, left);
        left += child.total / focus.total;
      }
    };
    const above = [];
    for (let node = focus.parent; node; node = node.parent) above.unshift(node);
    above.forEach((node, depth) => box(node, depth, 0, 1).classList.add("above"));
    descend(focus, above.length, 0);
    graph.replaceChildren(boxes);
    graph.style.height = rows * ROW + "px";

    const matched = (node) =>
      matches(node) ? node.total : [...node.children.values()].reduce((sum, c) => sum + matched(c), 0);
    byId("matched").textContent = byId("search").value
      ? `${amount(matched(root))} matched`
      : `${format(root.total, profile.unit)} in all`;
    byId("reset").disabled = focus === root;
  }

  const amount = (value) =>
    `${format(value, profile.unit)} (${((100 * value) / root.total).toFixed(1)}%)`;

  function zoom(node) {
    focus = node ?? focus;
    draw();
  }

  for (const { type } of data.profiles) element(byId("type"), "option", type);
  byId("type").addEventListener("change", build);
  byId("frames").addEventListener("change", build);
  byId("search").addEventListener("input", draw);
  byId("reset").addEventListener("click", () => zoom(root));
  graph.addEventListener("click", (event) => zoom(drawn.get(event.target)));
  addEventListener("keydown", (event) => event.key === "Escape" && zoom(root));
  addEventListener("resize", draw);
  tooltip(graph, (event) => {
    const node = drawn.get(event.target);
    return node ? `${node.full}\n${amount(node.total)}` : "";
  });
  byId("frames").value = data.view;
  build();
})();
