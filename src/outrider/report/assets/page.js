"use strict";
// Text from users and models enters the page through textContent alone.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b5ea7", "#8c6d31"];
const DASHES = ["solid", "dot", "dashdot"];
const GREY = "#6b7484";

function dataOf(node) {
  return JSON.parse(node.querySelector("script").textContent);
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

function plotted(trace, color, dash) {
  const { name, x, y } = trace;
  if (trace.bars) return [{ name, x, y, type: "bar", marker: { color } }];
  if (trace.sizes) return [{ name, x, y, mode: "markers", cliponaxis: false, marker: { color, size: trace.sizes, opacity: 0.6 } }];
  const line = { name, x, y, mode: x.length > 12 ? "lines" : "lines+markers", line: { color, dash } };
  if (trace.labels) {
    const every = Math.ceil(x.length / 4);
    const text = trace.labels.map((label, i) => (i % every === 0 || i === x.length - 1 ? String(label) : ""));
    Object.assign(line, { mode: "lines+markers+text", text, textposition: "top right", cliponaxis: false, textfont: { color }, hovertext: trace.labels.map((label) => `step ${label}`), hoverinfo: "x+y+text" });
  }
  if (!trace.low) return [line];
  const outline = { x: [...x, ...[...x].reverse()], y: [...trace.high, ...[...trace.low].reverse()] };
  return [{ ...outline, mode: "none", fill: "toself", fillcolor: `${color}22`, hoverinfo: "skip", showlegend: false }, line];
}

function draw(node) {
  const chart = dataOf(node);
  let coloured = 0;
  const style = (n) => [COLOURS[n % COLOURS.length], DASHES[Math.floor(n / COLOURS.length) % DASHES.length]];
  const traces = chart.traces.flatMap((trace) => plotted(trace, ...(trace.before ? [GREY, "dash"] : style(coloured++))));
  if (coloured > COLOURS.length) node.classList.add("tall");
  const xs = chart.traces.flatMap((trace) => trace.x);
  const axis = (text) => ({ title: { text, standoff: 8 }, automargin: true, exponentformat: "e", gridcolor: "#eceff3", zerolinecolor: "#c9ced8" });
  const [xaxis, yaxis] = [axis(chart.x), axis(chart.y)];
  if (typeof xs[0] === "string") xaxis.type = "category";
  else if (chart.log_x) Object.assign(xaxis, { type: "log", tickvals: Array.from({ length: 16 }, (_, i) => 2 ** i) });
  else if (chart.percent_x) xaxis.tickformat = ".1~%";
  else if (xs.every(Number.isInteger) && new Set(xs).size < 8) xaxis.tickvals = [...new Set(xs)];
  if (/tokens$/.test(chart.x)) xaxis.exponentformat = "SI";
  if (chart.y.startsWith("share")) yaxis.tickformat = ".1~%";
  if (!chart.percent_x) yaxis.rangemode = "tozero";
  const layout = { xaxis, yaxis, showlegend: chart.traces.length > 1, legend: { orientation: "h", itemsizing: "constant", y: 1.02, yanchor: "bottom" }, margin: { t: 24, r: 28, b: 8, l: 8 }, font: { family: "system-ui, sans-serif", color: "#1c2330" } };
  Plotly.newPlot(node, traces, layout, { displayModeBar: false, responsive: true });
}

function tag(text) {
  const kind = /^(correct|entered)/.test(text) ? "good" : /^(wrong|left)/.test(text) ? "bad" : "";
  return element("span", `tag ${kind}`, text);
}

function sideOf(side) {
  const rollouts = side.rollouts.flatMap((rollout) => [
    element("div", "note", tag(rollout.verdict), rollout.cutOff && tag("cut off"), `${rollout.count} of ${side.samples}`,
      rollout.verdict === "wrong" && rollout.errorClass !== null && ` · error class: ${rollout.errorClass}`),
    element("pre", "", rollout.text),
  ]);
  return element("div", "", element("b", "", side.name), ...rollouts);
}

function problemOf(problem) {
  const score = problem.sides.map((side) => `${side.correct}/${side.samples}`).join(" → ");
  const node = element("details", "", element("summary", "", tag(problem.outcome), tag(score), problem.prompt));
  const fill = () => node.append(
    element("pre", "", problem.prompt),
    element("p", "", problem.dataset, problem.answer !== null && ` · answer: ${problem.answer}`),
    element("div", "sides", ...problem.sides.map(sideOf)),
  );
  node.addEventListener("toggle", fill, { once: true });
  return node;
}

function browse(node) {
  const problems = dataOf(node);
  const [choice, search, list] = ["select", "input", ".problems"].map((part) => node.querySelector(part));
  for (const outcome of new Set(problems.map((problem) => problem.outcome))) choice.add(new Option(outcome));
  const wanted = (problem) => [problem.outcome, ""].includes(choice.value)
    && `${problem.dataset} ${problem.prompt}`.toLowerCase().includes(search.value.toLowerCase());
  const show = () => list.replaceChildren(...problems.filter(wanted).map(problemOf));
  node.addEventListener("input", show);
  show();
}

document.querySelectorAll(".chart").forEach(draw);
document.querySelectorAll(".browser").forEach(browse);
