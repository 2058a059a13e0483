"use strict";

const ROW_HEIGHT = 24;
const MAX_ELEMENT_HEIGHT = 15e6; // browsers clip taller elements
const DIMENSIONS = "capture coverage matching values order streams entropy isolation artifacts outcome".split(" ");
const [START, MICROS, NAME, BRANCH, SCOPE, OUTCOME, ARGUMENTS, RESULT] = Array(8).keys();
const getById = (id) => document.getElementById(id);

// Control characters are invisible, and bidirectional ones reorder the surrounding text.
const CONTROL_CHARACTERS = /(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu;
const escapeControlCharacters = (text) =>
  text.replace(CONTROL_CHARACTERS, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

// Strings become text nodes, so recorded text is never parsed as HTML.
function createElement(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(
    ...children
      .filter((child) => child != null)
      .map((child) => (typeof child === "string" ? escapeControlCharacters(child) : child)),
  );
  return element;
}

const getStatusClass = (label) => String(label).toLowerCase().replace(/\W/g, "");
const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function formatDuration(micros) {
  if (micros == null) return "";
  if (micros < 1e3) return `${Math.round(micros)} µs`;
  return micros < 1e6 ? `${(micros / 1e3).toFixed(1)} ms` : `${(micros / 1e6).toFixed(2)} s`;
}

// Indents the text without parsing it, since JSON.parse() would round large integers.
function indentPayload(text) {
  let depth = 0;
  const getLineBreak = () => "\n" + "  ".repeat(Math.min(Math.max(depth, 0), 20));
  const tokens = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[[{][^[\]{}]{0,34}[\]}]|\([^()]{0,60}\)|[[\]{}]|, /g;
  return text.replace(tokens, (token) => {
    if (token === ", ") return "," + getLineBreak();
    if (token === "{" || token === "[") return (++depth, token + getLineBreak());
    if (token === "}" || token === "]") return (--depth, getLineBreak() + token);
    return token;
  });
}

// A list that renders only the visible rows.
class VirtualList {
  constructor(container, renderRow, onSelect) {
    Object.assign(this, {
      container,
      renderRow,
      onSelect,
      items: [],
      selectedIndex: -1,
      content: createElement("div", ""),
    });
    container.append(this.content);
    container.onscroll = () => this.renderRows();
    container.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.selectItem(this.selectedIndex + step);
      const top = (this.selectedIndex * ROW_HEIGHT) / this.scrollScale;
      container.scrollTop = Math.min(
        top,
        Math.max(container.scrollTop, top + (ROW_HEIGHT - container.clientHeight) / this.scrollScale),
      );
    };
    new ResizeObserver(() => this.renderRows()).observe(container);
  }

  // Greater than 1 if the list is taller than MAX_ELEMENT_HEIGHT.
  get scrollScale() {
    const [height, viewportHeight] = [this.items.length * ROW_HEIGHT, this.container.clientHeight];
    return Math.max(1, (height - viewportHeight) / (MAX_ELEMENT_HEIGHT - viewportHeight));
  }

  setItems(items) {
    Object.assign(this, { items, selectedIndex: -1 });
    this.content.style.height = `${Math.min(items.length * ROW_HEIGHT, MAX_ELEMENT_HEIGHT)}px`;
    this.container.scrollTop = 0;
    this.renderRows();
  }

  selectItem(index) {
    if (!this.items[index]) return;
    this.selectedIndex = index;
    this.renderRows();
    this.onSelect(this.items[index]);
  }

  renderRows() {
    const offset = this.container.scrollTop * this.scrollScale;
    const first = Math.floor(offset / ROW_HEIGHT);
    const rows = this.items.slice(first, first + this.container.clientHeight / ROW_HEIGHT + 2).map((item, index) => {
      const row = this.renderRow(item);
      row.role = "option";
      row.ariaSelected = first + index === this.selectedIndex;
      row.style.top = `${this.container.scrollTop + (first + index) * ROW_HEIGHT - offset}px`;
      row.onclick = () => this.selectItem(first + index);
      return row;
    });
    this.content.replaceChildren(...rows);
  }
}

function initializePage({ path, status, problems, runs, texts, reports }) {
  const verdicts = Map.groupBy(
    reports.flatMap((report) => report.runs.map((line) => ({ ...line, report: report.name }))),
    (line) => line.run,
  );
  const getVerdicts = (run) => verdicts.get(run.id) ?? [];
  const runList = new VirtualList(getById("runs"), renderRunRow, showRun);
  const callList = new VirtualList(getById("calls"), renderCallRow, showCall);
  let matches = null; // for each index in `texts`, whether it matches the search query
  let span = { from: 0, length: 1 };

  const isMatchingCall = (call) => [NAME, SCOPE, ARGUMENTS, RESULT].some((field) => matches[call[field]]);
  const renderSection = (title, textIndex) =>
    textIndex == null
      ? []
      : [createElement("h3", "", title), createElement("pre", "", indentPayload(texts[textIndex]))];
  const renderProperties = (properties) =>
    Object.entries(properties)
      .filter(([, value]) => value != null && value !== "" && value.length !== 0)
      .map(([name, value]) =>
        createElement("p", "", createElement("span", "muted", `${name} `), value.join?.("; ") ?? String(value)),
      );

  function getProblemLabel(run) {
    if (run.state && run.state !== "ok") return run.state;
    if (run.problems?.length) return "incomplete";
    return getVerdicts(run).find((line) => !["passed", "MATCH"].includes(line.verdict))?.verdict;
  }

  function renderRunRow(run) {
    const label = getProblemLabel(run);
    const badge = label && createElement("span", getStatusClass(label), String(label).toLowerCase());
    return createElement(
      "div",
      "row",
      createElement("span", "name", run.name),
      badge,
      createElement("span", "time", formatDuration(run.micros)),
    );
  }

  function renderCallRow(call) {
    if (call.branch != null) return createElement("div", "row branch", createElement("span", "name", call.branch));
    const outcome = getStatusClass(texts[call[OUTCOME]]);
    const bar = createElement("span", `bar ${outcome}`);
    bar.style.left = `${((call[START] - span.from) / span.length) * 100}%`;
    bar.style.width = `${(call[MICROS] / span.length) * 100}%`;
    const argumentPreview = createElement("span", "muted", " " + texts[call[ARGUMENTS]].slice(0, 160));
    const name = createElement("span", `name ${outcome}`, texts[call[NAME]], argumentPreview);
    return createElement(
      "div",
      "row",
      name,
      createElement("span", "timeline", bar),
      createElement("span", "time", formatDuration(call[MICROS])),
    );
  }

  // Without a replay report, only the `capture` dimension is known.
  function getFidelity(run) {
    const replayed = getVerdicts(run).findLast((line) => line.fidelity)?.fidelity.dimensions;
    const runProblems = run.problems ?? problems;
    const unreplayed = { capture: { status: runProblems.length ? "failed" : "exact", reasons: runProblems } };
    return DIMENSIONS.map((name) => ({ name, status: "unknown", reasons: [], ...(replayed ?? unreplayed)[name] }));
  }

  function showRun(run) {
    const fidelity = getFidelity(run);
    const chips = fidelity.map(({ name, status }) =>
      createElement("span", `chip ${getStatusClass(status)}`, `${name} ${status}`),
    );
    const details = [run.id, run.started, formatDuration(run.micros), formatCount(run.calls.length, "call")];
    getById("heading").replaceChildren(
      createElement("h2", "", run.name),
      createElement("p", "muted", details.filter(Boolean).join(" · ")),
      createElement("div", "fidelity", ...chips),
    );
    const from = run.calls.reduce((minimum, call) => Math.min(minimum, call[START]), 0);
    const end = run.calls.reduce((maximum, call) => Math.max(maximum, call[START] + call[MICROS]), run.micros ?? 1);
    span = { from, length: end - from };
    const matchingCalls = matches ? run.calls.filter(isMatchingCall) : [];
    const calls = (matchingCalls.length ? matchingCalls : run.calls).toSorted((a, b) => a[START] - b[START]);
    const branches = [...Map.groupBy(calls, (call) => call[BRANCH])];
    callList.setItems(branches.flatMap(([branch, branchCalls]) => [{ branch: texts[branch] }].concat(branchCalls)));
    getById("detail").replaceChildren(
      createElement("h2", "", "Run"),
      ...renderProperties({ state: run.state, ...run.properties }),
      ...renderProperties(Object.fromEntries(fidelity.map(({ name, reasons }) => [name, reasons]))),
      ...getVerdicts(run).flatMap(renderVerdict),
      ...renderSection("Arguments", run.arguments),
      ...renderSection("Outcome", run.result),
    );
  }

  function renderVerdict({ report, verdict, cause, message, differences }) {
    const fields = (differences ?? []).map(
      (difference) => `${difference.path}\n  baseline ${difference.baseline}\n  candidate ${difference.candidate}`,
    );
    const text = [message || cause, ...fields].filter(Boolean).join("\n");
    return [
      createElement("h3", "", `${report}: `, createElement("span", getStatusClass(verdict), verdict)),
      ...(text ? [createElement("pre", "", text)] : []),
    ];
  }

  function showCall(call) {
    if (call.branch != null) return;
    const times = { after: formatDuration(call[START] - span.from), took: formatDuration(call[MICROS]) };
    getById("detail").replaceChildren(
      createElement("h2", "", texts[call[NAME]]),
      ...renderProperties({
        outcome: texts[call[OUTCOME]],
        scope: texts[call[SCOPE]],
        branch: texts[call[BRANCH]],
        ...times,
      }),
      ...renderSection("Arguments", call[ARGUMENTS]),
      ...renderSection("Result", call[RESULT]),
    );
  }

  function showOverview() {
    const renderSummary = ({ type, tool, verdict, ...rest }) => [
      createElement("p", "", `${tool}: `, createElement("strong", getStatusClass(verdict), verdict)),
      createElement("pre", "", JSON.stringify(rest, null, 2)),
    ];
    const renderReport = ({ name, summaries }) => [
      createElement("h2", "", name),
      ...(summaries.length
        ? summaries.flatMap(renderSummary)
        : [createElement("p", "incomplete", "The report is truncated: it has no summary line.")]),
    ];
    const problemElements = problems.slice(0, 200).map((problem) => createElement("p", "incomplete", problem));
    getById("detail").replaceChildren(
      createElement("h2", "", "Journal"),
      ...renderProperties({ status }),
      ...problemElements,
      ...reports.flatMap(renderReport),
    );
  }

  function applyFilters() {
    const query = getById("search").value.trim().toLowerCase();
    const containsQuery = (text) =>
      String(text ?? "")
        .toLowerCase()
        .includes(query);
    matches = query ? texts.map(containsQuery) : null;
    const isMatchingRun = (run) =>
      [run.id, run.name, ...Object.values(run.properties ?? {})].some(containsQuery) ||
      matches[run.arguments] ||
      matches[run.result] ||
      run.calls.some(isMatchingCall);
    const visibleRuns = runs.filter(
      (run) => (!getById("problems-only").checked || getProblemLabel(run)) && (!query || isMatchingRun(run)),
    );
    runList.setItems(visibleRuns);
    callList.setItems([]);
    getById("heading").replaceChildren(createElement("h2", "muted", "No run matches"));
    getById("detail").replaceChildren();
    runList.selectItem(0);
  }

  const callCount = runs.reduce((sum, run) => sum + run.calls.length, 0);
  const state = problems.length ? createElement("span", "incomplete", "incomplete") : "complete";
  document.title = getById("path").textContent = path;
  getById("totals").replaceChildren(
    `${formatCount(runs.filter((run) => run.state).length, "run")} · ${formatCount(callCount, "call")} · `,
    state,
  );
  getById("search").oninput = getById("problems-only").onchange = applyFilters;
  getById("overview").onclick = showOverview;
  applyFilters();
}

async function loadData() {
  const binary = atob(getById("data").textContent);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

loadData()
  .then(initializePage)
  .catch((error) => getById("totals").replaceChildren(`This page cannot be shown: ${error}`));
