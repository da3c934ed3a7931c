// Draws status.json. Names and errors come from users and from the chain, so all that is shown goes
// in as text nodes, never as markup.
"use strict";

const REFRESH_MILLIS = 1000;
const TIMEOUT_MILLIS = 5000;
const NAMES_SHOWN = 3;
// Above these, a column's boxes get one line each, and the streams that are up to date fold away.
const CROWD = 6;
const ROWS_SHOWN = 8;
const SPARK = { width: 120, height: 26, samples: 60 };
// The gravest first.
const TONES = {
  stopped: "bad", failing: "bad", blocked: "warn", loading: "busy", replaying: "busy",
  "catching up": "busy", waiting: "idle", starting: "idle", standby: "idle",
  streaming: "good", healthy: "good",
};

const main = document.querySelector("main");
const unfolded = new Set();
let shown = "";

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.flat().filter((child) => child));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const titled = (element, title) => Object.assign(element, { title });
const number = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en-US"));
const count = (value, noun) => `${number(value)} ${noun}${Math.round(value) === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((a, b) => (b != null && (a == null || b > a) ? b : a), null);
const badge = (phase) => html("span", `badge ${TONES[phase]}`, phase);
const gravity = (phase) => Object.keys(TONES).indexOf(phase);
const rate = (destination) => destination.rates.at(-1) ?? 0;

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function someOf(names, most) {
  const more = names.length > most ? ` and ${names.length - most} more` : "";
  return titled(html("span", "name", names.slice(0, most).join(", "), html("span", "quiet", more)), names.join(", "));
}

function phaseOf(destination) {
  const phases = destination.streams.map((stream) => stream.phase);
  return phases.sort((a, b) => gravity(a) - gravity(b))[0] ?? destination.phase;
}

function spark(rates) {
  const { width, height, samples } = SPARK;
  const top = Math.max(1, ...rates);
  const x = (index) => (width * (samples - rates.length + index)) / (samples - 1);
  const points = rates.map((value, index) => `${x(index)},${height * (1 - value / top)}`);
  return svg("svg", { class: "spark", role: "img" },
    svg("title", {}, `The last two minutes; at most ${count(Math.max(0, ...rates), "change")} a second`),
    svg("line", { x1: 0, x2: width, y1: height, y2: height }),
    svg("polyline", { points: points.join(" ") }));
}

function box(node, streams, isCrowded) {
  if (node.kind === "subgraph") {
    const own = streams.filter((stream) => stream.subgraph === node.names[0]);
    // The head is read once a second, so a sink may have seen a later block.
    const head = largest(own.flatMap((stream) => [stream.head, stream.block]));
    return html("div", "node subgraph",
      html("div", "row", someOf(node.names, 1), html("span", "quiet", head != null && `head ${number(head)}`)),
      html("div", "quiet", own[0]?.network));
  }
  if (node.kind !== "sink") return html("div", `node ${node.kind}`, someOf(node.names, isCrowded ? 1 : NAMES_SHOWN));
  const { destination } = node;
  const phase = phaseOf(destination);
  return html("div", `node sink ${TONES[phase]}`,
    html("div", "row", someOf(node.names, 2), badge(phase)),
    html("div", "row",
      html("span", "quiet", `${destination.kind} · ${number(rate(destination))}/s`), spark(destination.rates)));
}

// Puts the nodes in columns. An edge that skips a column gets a place in it, to pass between the boxes.
function layOut(nodes) {
  for (const node of nodes) {
    node.inputs = node.inputs.map((index) => nodes[index]);
    node.depth = Math.max(-1, ...node.inputs.map((input) => input.depth)) + 1;
  }
  const last = Math.max(...nodes.map((node) => node.depth));
  const columns = Array.from({ length: last + 1 }, () => []);
  const reaching = (node, depth) => {
    if (node.depth === depth) return node;
    if (!node.passing) {
      node.passing = { kind: "passing", names: [], inputs: [node], depth: node.depth + 1 };
      columns[node.depth + 1].push(node.passing);
    }
    return reaching(node.passing, depth);
  };
  for (const node of nodes) {
    if (node.kind === "sink") node.depth = last;
    node.inputs = node.inputs.map((input) => reaching(input, node.depth - 1));
    columns[node.depth].push(node);
  }
  // Fewer edges cross if each node follows its first input, and each subgraph is beside its readers.
  const arrange = (column, height) =>
    column.sort((a, b) => height(a) - height(b)).forEach((node, place) => (node.place = place));
  for (const column of columns) arrange(column, (node) => Math.min(...node.inputs.map((input) => input.place), nodes.length));
  arrange(columns[0], (subgraph) => {
    const places = columns[1].filter((node) => node.inputs.includes(subgraph)).map((node) => node.place);
    return sum(places) / places.length;
  });
  return columns;
}

function graph(nodes, streams) {
  const columns = layOut(nodes);
  const title = (depth) => (depth === columns.length - 1 ? "Sinks" : ["Subgraphs", "Sources"][depth] ?? "Transforms");
  const edges = svg("svg", { class: "edges", "aria-hidden": true });
  const drawing = html("div", "graph", columns.map((column, depth) =>
    html("div", "column", html("h3", "", title(depth)),
      html("div", column.length > CROWD ? "nodes crowded" : "nodes",
        column.map((node) => (node.box = box(node, streams, column.length > CROWD)))))), edges);
  // The boxes have no place until they are in the page.
  new ResizeObserver((_, observer) =>
    (drawing.isConnected ? edges.replaceChildren(...columns.flat().flatMap(edgesTo)) : observer.disconnect()),
  ).observe(drawing);
  return html("div", "scroll", drawing);
}

function edgesTo(node) {
  const middle = (element) => element.offsetTop + element.offsetHeight / 2;
  const [x, y] = [node.box.offsetLeft, middle(node.box)];
  const onward = node.kind === "passing" ? `h${node.box.offsetWidth}` : "";
  return node.inputs.map(({ box: from }) => {
    const start = from.offsetLeft + from.offsetWidth;
    const bend = (start + x) / 2;
    const d = `M${start},${middle(from)} C${bend},${middle(from)} ${bend},${y} ${x},${y} ${onward}`;
    return svg("path", { d, class: node.destination ? TONES[phaseOf(node.destination)] : "" });
  });
}

function progress(stream) {
  if (stream.load_progress == null) return html("span", "progress quiet", stream.waiting);
  const bar = Object.assign(html("progress", ""), { value: stream.load_progress });
  const text = `${Math.floor(stream.load_progress * 100)}% · ${count(stream.loaded_rows, "row")}`;
  return html("span", "progress quiet", bar, text);
}

function lag({ lag_blocks: blocks, lag_seconds: seconds }) {
  if (blocks == null) return "–";
  return count(blocks, "block") + (seconds >= 1 ? `, ${duration(seconds)}` : "");
}

function table(streams) {
  const cells = (tag, values) =>
    html("tr", "", values.map((value, index) => html(tag, index > 4 ? "number" : "", value)));
  const row = (stream) => cells("td", [
    someOf(stream.sink.names, 2),
    stream.sink.destination.kind,
    stream.subgraph,
    titled(html("code", "", stream.deployment.slice(0, 8)), stream.deployment),
    [badge(stream.phase), progress(stream)],
    number(stream.block),
    lag(stream),
  ]);
  const titles = ["Sink", "Type", "Subgraph", "Deployment", "Phase", "Block", "Behind subgraph"];
  return streams.length > 0 && html("div", "scroll",
    html("table", "", html("thead", "", cells("th", titles)), html("tbody", "", streams.map(row))));
}

function tables(pipeline, streams) {
  if (streams.length <= ROWS_SHOWN) return table(streams);
  // A block or two is a stream at work, and its row would only flicker in and out.
  const isCurrent = (stream) => stream.phase === "streaming" && (!stream.lag_blocks || stream.lag_seconds < 5);
  const others = streams.filter((stream) => !isCurrent(stream)).sort((a, b) => gravity(a.phase) - gravity(b.phase));
  const current = streams.filter(isCurrent);
  const folded = html("details", "", html("summary", "", `${count(current.length, "stream")} up to date`), table(current));
  folded.open = unfolded.has(pipeline);
  folded.ontoggle = () => (folded.open ? unfolded.add(pipeline) : unfolded.delete(pipeline));
  return [table(others), current.length > 0 && folded];
}

const quoting = (text) => text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? html("code", "", part) : part));

function problem({ message, remedy, stopped }) {
  return html("div", `problem ${stopped ? "bad" : "warn"}`,
    html("p", "", html("b", "", stopped ? "Stopped: " : "Retrying: "), ...quoting(message)),
    remedy && html("p", "", html("b", "", "To mend it: "), ...quoting(remedy)));
}

function section({ name, state, problems, retained_wal_bytes: wal, graph: nodes, destinations }) {
  const sinks = (nodes ?? []).filter((node) => node.kind === "sink");
  sinks.forEach((sink, index) => (sink.destination = destinations[index]));
  const streams = sinks.flatMap((sink) => sink.destination.streams.map((stream) => ({ ...stream, sink })));
  const figure = (title, value) => html("div", "", html("dt", "", title), html("dd", "", value));
  const shards = Object.entries(wal);
  const behind = largest(streams.map((stream) => stream.lag_blocks));
  const isKnown = behind != null && problems.length === 0;
  return html("section", "",
    html("div", "heading", html("h2", "", name), badge(state), nodes && html("dl", "",
      figure("Changes a second", number(sum(destinations.map(rate)))),
      figure("Furthest behind", isKnown ? count(behind, "block") : "–"),
      shards.map(([shard, size]) => figure(shards.length > 1 ? `WAL in ${shard}` : "Retained WAL", bytes(size))))),
    problems.map(problem),
    nodes && graph(nodes, streams),
    tables(name, streams));
}

function show(text) {
  // Drawing again would drop a selection, as of a remedy that is being copied.
  if (text === shown || !getSelection().isCollapsed) return;
  const { version, pipelines } = JSON.parse(text);
  const scrolled = () => [...main.querySelectorAll(".scroll")];
  const offsets = scrolled().map((element) => element.scrollLeft);
  pipelines.sort((a, b) => (b.problems.length > 0) - (a.problems.length > 0));
  main.replaceChildren(...pipelines.map(section));
  scrolled().forEach((element, index) => (element.scrollLeft = offsets[index] ?? 0));
  document.getElementById("version").textContent = version;
  shown = text;
}

let answered;
async function refresh() {
  const offline = document.getElementById("offline");
  try {
    const reply = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
    if (!reply.ok) throw new Error(reply.statusText);
    show(await reply.text());
    answered = new Date();
    offline.hidden = true;
  } catch {
    const since = answered ? ` This is how things stood at ${answered.toLocaleTimeString()}.` : "";
    offline.textContent = `graphtap does not answer.${since}`;
    offline.hidden = false;
  }
  main.classList.toggle("stale", !offline.hidden);
  const state = offline.hidden ? main.querySelector(".heading .badge")?.textContent : "no answer";
  document.title = `${state ?? "starting"} · graphtap`;
  setTimeout(refresh, REFRESH_MILLIS);
}

refresh();
