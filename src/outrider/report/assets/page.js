"use strict";
// Text from users and models enters the page through textContent alone.
const DASHES = ["solid", "dot", "dashdot"];
const TOUCH = matchMedia("(any-pointer: coarse)").matches;

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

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
  if (trace.bars) return [{ name, x, y, type: "bar", offsetgroup: name, marker: { color } }];
  if (trace.over) {
    const marker = { color: "rgba(0,0,0,0)", line: { color: themed("text"), width: 2 } };
    return [{ name: "by noise alone", x, y, type: "bar", offsetgroup: trace.over, legendgroup: "noise", showlegend: trace.over === "left", marker }];
  }
  if (trace.sizes) return [{ name, x, y, mode: "markers", cliponaxis: false, marker: { color, size: trace.sizes, opacity: 0.6 } }];
  const line = { name, x, y, mode: x.length > 12 ? "lines" : "lines+markers", cliponaxis: false, line: { color, dash }, marker: { size: x.length > 1 ? 6 : 11 } };
  if (trace.labels) {
    const every = Math.ceil(x.length / 4);
    const text = trace.labels.map((label, i) => (i % every === 0 || i === x.length - 1 ? String(label) : ""));
    Object.assign(line, { mode: "lines+markers+text", text, textposition: "top right", textfont: { color }, hovertext: trace.labels.map((label) => `step ${label}`), hoverinfo: "x+y+text" });
  }
  if (!trace.low) return [line];
  const outline = { x: [...x, ...[...x].reverse()], y: [...trace.high, ...[...trace.low].reverse()] };
  return [{ ...outline, mode: "none", fill: "toself", fillcolor: `${color}2a`, hoverinfo: "skip", showlegend: false }, line];
}

// Plotly's own range around a single point is ± 1, which a share cannot reach. An axis that does not
// start at 0 spans about 10 points or more, so that noise does not look like a collapse.
function shareRange(values, fromZero) {
  const known = values.filter(Number.isFinite);
  const [low, high] = [Math.min(...known, fromZero ? 0 : 1), Math.max(...known, 0)];
  const pad = Math.max(0.08 * (high - low), fromZero ? 0.01 : 0.05 - (high - low) / 2);
  return [Math.max(low - pad, low < 0 ? -1 : 0), Math.min(high + pad, 1)];
}

function draw(node) {
  const chart = (node.chart ??= dataOf(node));
  const colours = themed("series").split(" ");
  let coloured = 0;
  const style = (n) => [colours[n % colours.length], DASHES[Math.floor(n / colours.length) % DASHES.length]];
  const traces = chart.traces.flatMap((trace) => plotted(trace, ...(trace.before || trace.over ? [themed("faint"), "dash"] : style(coloured++))));
  if (coloured > colours.length) node.classList.add("tall");
  const xs = chart.traces.flatMap((trace) => trace.x);
  const axis = (text) => ({ title: { text, standoff: 8 }, automargin: true, exponentformat: "e", fixedrange: TOUCH, gridcolor: themed("rule"), zerolinecolor: themed("border") });
  const [xaxis, yaxis] = [axis(chart.x), axis(chart.y)];
  if (typeof xs[0] === "string") xaxis.type = "category";
  else if (chart.log_x) Object.assign(xaxis, { type: "log", tickvals: Array.from({ length: 16 }, (_, i) => 2 ** i) });
  else if (chart.percent_x) Object.assign(xaxis, { tickformat: ".1~%", range: shareRange(xs, false) });
  else if (/tokens$/.test(chart.x)) xaxis.exponentformat = "SI";
  else if (xs.every(Number.isInteger) && new Set(xs).size < 8) xaxis.tickvals = [...new Set(xs)];
  if (chart.y.startsWith("share")) {
    const ys = chart.traces.flatMap((trace) => [trace.y, trace.low ?? [], trace.high ?? []].flat());
    Object.assign(yaxis, { tickformat: ".1~%", range: shareRange(ys, !chart.percent_x) });
  } else yaxis.rangemode = "tozero";
  const layout = { xaxis, yaxis, showlegend: chart.traces.length > 1, legend: { orientation: "h", itemsizing: "constant", y: 1.02, yanchor: "bottom" }, margin: { t: 24, r: 28, b: 8, l: 8 }, font: { family: "system-ui, sans-serif", color: themed("text") } };
  // On a touch screen, a swipe must scroll the page.
  Object.assign(layout, { dragmode: TOUCH ? false : "zoom", paper_bgcolor: themed("card"), plot_bgcolor: themed("card") });
  Plotly.react(node, traces, layout, { displayModeBar: false, responsive: true });
}

function tag(text) {
  const kind = /^(correct|entered)/.test(text) ? "good" : /^(wrong|left)/.test(text) ? "bad" : "";
  return element("span", `tag ${kind}`, text);
}

function counted(number) {
  return number.toLocaleString("en");
}

function textsOf(side) {
  return side.classes.flatMap((each) => each.texts);
}

function classOf(each, side, query) {
  const response = ([number, text]) => element("pre", "", element("span", "number", `#${number}`), text);
  const [first, ...others] = each.texts;
  const more = others.length > 0 && element("details", "more", element("summary", "note", `${others.length} more`), ...others.map(response));
  if (more && query) more.open = others.some(([, text]) => text.toLowerCase().includes(query));
  const heading = element("div", "note", tag(each.verdict), each.truncated && tag("truncated"), `${each.count} of ${side.samples}`,
    each.verdict === "wrong" && each.errorClass !== null && ` · error class: ${each.errorClass}`);
  return element("div", "class", heading, response(first), more);
}

function sideOf(side, query) {
  const source = `${textsOf(side).length} of ${side.samples} responses are here. All are stored in full on ${side.source}.`;
  return element("div", "", element("b", "", side.name), element("p", "note", source), ...side.classes.map((each) => classOf(each, side, query)));
}

function problemOf(problem, query) {
  const score = problem.sides.map((side) => `${side.correct}/${side.samples}`).join(" → ");
  const node = element("details", "problem", element("summary", "", tag(problem.outcome), tag(score), element("span", "title", problem.title)));
  const fill = () => node.append(
    element("pre", "", problem.prompt),
    element("p", "", problem.dataset, problem.answer !== null && ` · answer: ${problem.answer}`),
    element("div", "sides", ...problem.sides.map((side) => sideOf(side, query))),
  );
  node.addEventListener("toggle", fill, { once: true });
  return node;
}

function browse(node) {
  const { problems, totals } = dataOf(node);
  const [choice, search, count, list] = ["select", "input", ".count", ".problems"].map((part) => node.querySelector(part));
  const having = (outcome) => problems.filter((problem) => [problem.outcome, ""].includes(outcome));
  const total = (outcome) => totals.reduce((sum, [name, number]) => sum + ([name, ""].includes(outcome) ? number : 0), 0);
  for (const [outcome, number] of totals) choice.add(new Option(`${outcome} (${counted(number)})`, outcome));
  const searched = new Map(problems.map((problem) => {
    const responses = problem.sides.flatMap(textsOf).map(([, text]) => text);
    return [problem, [problem.dataset, problem.prompt, problem.answer, ...responses].join("\n").toLowerCase()];
  }));
  const show = () => {
    const [listed, query] = [having(choice.value), search.value.toLowerCase()];
    const found = listed.filter((problem) => searched.get(problem).includes(query));
    const sides = listed.flatMap((problem) => problem.sides);
    const [here, all] = [sides.flatMap(textsOf).length, sides.reduce((sum, side) => sum + side.samples, 0)];
    const holds = `This page holds ${counted(listed.length)} of these ${counted(total(choice.value))} problems, and ${counted(here)} of their ${counted(all)} responses.`;
    count.textContent = query ? `${counted(found.length)} of ${counted(listed.length)} problems match. ${holds} Only the text on this page is searched.` : holds;
    list.replaceChildren(...found.map((problem) => problemOf(problem, query)));
  };
  node.addEventListener("input", show);
  show();
}

const drawAll = () => document.querySelectorAll(".chart").forEach(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
document.querySelectorAll(".browser").forEach(browse);
