// The views that only `proctor view` has: all suites, pass rates over time, and each task's recent results.

const OUTDATED_LABEL = "Changed since this run";
const HISTORY_PAGE_SIZE = 25;

/** Convert a task's result in one run from its compact array form. Return null if the run lacks the task. */
function parseHistoryCell(cell) {
  if (!cell) return null;
  const [status, mark, isOutdated, passCount, gradedCount] = cell;
  return { status, mark, isOutdated, passCount, gradedCount };
}

const formatRunLabel = (run) => `${run.agent} · ${formatTimestamp(run.started_at)}`;
const buildTaskUrl = (runsPath, run, task) =>
  `${runsPath}/${run.key}/${buildFragment({ task, agent: run.agent })}`;
const renderDesktopHeader = (label) => buildNode("th.desktop-only", label);

// Charts. Coordinates are fractions from 0 to 1, with the origin at the bottom left.

const computeXCoordinate = (index, pointCount) => (pointCount > 1 ? index / (pointCount - 1) : 0.5);
const renderPolyline = (className, points) =>
  buildNode(`polyline.${className}`, {
    points: points.map(([x, y]) => `${100 * x},${100 - 100 * y}`).join(" "),
  });
const renderPlot = (...polylines) =>
  buildNode("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, polylines);

function renderSparkline(passRates) {
  const points = passRates
    .map((passRate, index) => [computeXCoordinate(index, passRates.length), passRate])
    .filter(([, passRate]) => passRate != null);
  return renderPlot(renderPolyline("trend", points));
}

/** Plot the pass rates of `runs` with their confidence band. Each point links to `buildRunFragment(run)`. */
function renderPassRateChart(runs, selectedRun, buildRunFragment) {
  const points = runs
    .map((run, index) => ({ run, x: computeXCoordinate(index, runs.length), y: run.rates.pass_rate }))
    .filter(({ y }) => y != null);
  const trendLine = points.map(({ x, y }) => [x, y]);
  const lowerBounds = points.map(({ run, x }) => [x, run.rates.interval[0]]);
  const upperBounds = points.map(({ run, x }) => [x, run.rates.interval[1]]);
  function renderPoint({ run, x, y }) {
    const title = `${formatRunLabel(run)}: ${formatPercent(y)}`;
    return buildNode(run === selectedRun ? "a.point.selected" : "a.point", {
      href: buildRunFragment(run),
      title,
      "aria-label": title,
      style: { left: formatExactPercent(x), top: formatExactPercent(1 - y) },
    });
  }
  const renderGridline = (y) =>
    buildNode(
      ".gridline",
      { style: { top: formatExactPercent(1 - y) } },
      buildNode("span", formatExactPercent(y)),
    );
  const renderTick = (run) => buildNode("span", formatTimestamp(run.started_at));
  return buildNode(
    ".chart",
    [0, 0.25, 0.5, 0.75, 1].map(renderGridline),
    renderPlot(
      renderPolyline("band", [...upperBounds, ...lowerBounds.reverse()]),
      renderPolyline("trend", trendLine),
    ),
    points.map(renderPoint),
    buildNode(".ticks", renderTick(runs[0]), runs.length > 1 && renderTick(runs.at(-1))),
  );
}

// The history view: all suites and runs

function renderSeriesRow({ suite, agent, rates, trend, run_count: runCount, latest_run: latestRun }) {
  const isInProgress = !latestRun.finished_at && !latestRun.stopped;
  const counts = isInProgress ? { ...rates.counts, skipped: 0, pending: rates.counts.skipped } : rates.counts;
  return buildNode(
    "tr",
    buildNode(
      "td",
      buildNode("a.name", { href: buildFragment({ suite, agent }) }, suite),
      buildNode(".subtitle", `${latestRun.agent} · ${formatCount(rates.tasks, "task")}`),
    ),
    buildNode("td.desktop-only", renderOutcomeBar(counts)),
    buildNode("td", renderRateBar(rates.pass_rate, rates.interval)),
    buildNode("td.sparkline.desktop-only", renderSparkline(trend)),
    buildNode(
      "td.timestamp.desktop-only",
      formatTimestamp(latestRun.started_at),
      buildNode(".subtitle", formatCount(runCount, "run")),
    ),
  );
}

function renderRunRow(run) {
  const badge = run.stopped
    ? buildNode("span.badge.cancelled", capitalizeString(run.stopped))
    : renderStatusBadge(run.finished_at ? VERDICT_BY_EXIT_CODE[run.exit_code].status : "running");
  const agentNames = run.agents.map(([name]) => buildNode("div", name));
  const rateBars = run.agents.map(([, rates]) => renderRateBar(rates.pass_rate, rates.interval));
  return buildNode(
    "tr",
    buildNode(
      "td",
      buildNode("a.name", { href: `runs/${run.key}/` }, run.id),
      buildNode(".subtitle", run.directory),
    ),
    buildNode("td", badge),
    buildNode("td.desktop-only", agentNames),
    buildNode("td", rateBars),
    buildNode("td.timestamp.desktop-only", formatTimestamp(run.started_at)),
  );
}

function buildHistoryView() {
  // A suite's combined series, whose agent is "", replaces its per-agent series in the table.
  const combinedSuites = new Set(pageData.series.filter(({ agent }) => !agent).map(({ suite }) => suite));
  const listedSeries = pageData.series.filter(({ suite, agent }) => !agent || !combinedSuites.has(suite));
  const seriesHeaders = [
    "Suite",
    renderDesktopHeader("Outcomes"),
    "Pass rate",
    renderDesktopHeader("Trend"),
    renderDesktopHeader("Last run"),
  ];
  const runHeaders = [
    "Run",
    "Result",
    renderDesktopHeader("Agent"),
    "Pass rate",
    renderDesktopHeader("Started"),
  ];
  const seriesTable = renderTable(
    "list.suites",
    seriesHeaders,
    listedSeries,
    renderSeriesRow,
    HISTORY_PAGE_SIZE,
  );
  const runTable = renderTable("list.suites", runHeaders, pageData.runs, renderRunRow, HISTORY_PAGE_SIZE);
  return {
    title: "History",
    breadcrumbs: [buildNode("a", { href: "#" }, "History")],
    body: [
      buildNode("h1", "History"),
      pageData.load_errors.map((message) => buildNode(".banner.error", message)),
      renderCard("suites", "Suites", "The latest run of each", seriesTable),
      renderCard("runs", "Runs", formatCount(pageData.runs.length, "run"), runTable),
    ],
  };
}

// The suite view: one series of runs

async function buildSuiteView({ suite, agent = "", run: requestedRunKey }) {
  const { runs, tasks } = await fetchJson(`series/${encodeURIComponent(suite)}/${encodeURIComponent(agent)}`);
  const selectedRun = runs.find(({ key }) => key === requestedRunKey) ?? runs.at(-1);
  const selectedIndex = runs.indexOf(selectedRun);
  const buildRunFragment = (run) => run && buildFragment({ suite, agent, run: run.key });
  const earlierFragment = buildRunFragment(runs[selectedIndex - 1]);
  const laterFragment = buildRunFragment(runs[selectedIndex + 1]);
  const chart = buildNode(".body", renderPassRateChart(runs, selectedRun, buildRunFragment));
  return {
    title: suite,
    breadcrumbs: [buildNode("a", { href: "#" }, "History"), buildNode("span", suite)],
    actions: buildNode(
      "a.button.primary",
      { href: `runs/${selectedRun.key}/${buildFragment({ suite })}` },
      "Open this run",
    ),
    shortcuts: {
      "/": () => findNode("#recent input").focus(),
      ArrowLeft: () => navigateToFragment(earlierFragment),
      ArrowRight: () => navigateToFragment(laterFragment),
      Escape: () => navigateToFragment("#"),
    },
    body: [
      buildNode("h1", suite),
      renderSeriesSelector(suite, agent),
      buildNode(
        ".agents",
        renderCard("chart", "Pass rate", "with its 95% interval", chart),
        renderSelectedRunCard(selectedRun, earlierFragment, laterFragment),
      ),
      renderRecentResultsCard(suite, tasks, runs, selectedIndex),
    ],
  };
}

function renderSeriesSelector(suite, selectedAgent) {
  const renderLink = ({ agent }) =>
    buildNode(
      "a",
      { href: buildFragment({ suite, agent }), "aria-current": agent === selectedAgent && "true" },
      agent || "All agents",
    );
  const links = pageData.series.filter((series) => series.suite === suite).map(renderLink);
  return buildNode(".selectors", buildNode(".tabs", links));
}

function renderSelectedRunCard(run, earlierFragment, laterFragment) {
  const { comparison } = run;
  const renderButton = (href, label) => href && buildNode("a.button", { href }, label);
  return renderCard(
    "selected",
    formatRunLabel(run),
    [renderButton(earlierFragment, "Earlier"), renderButton(laterFragment, "Later")],
    renderRates(run.rates),
    comparison &&
      buildNode(
        ".comparison",
        buildNode("b", `Since the last results: ${comparison.counts}. `),
        comparison.verdict,
      ),
  );
}

/** Return the sort key of `cell`: regressions, then by status (marked results first), then absent tasks. */
function rankHistoryCell(cell) {
  if (!cell) return STATUSES.length;
  if (cell.mark === "regressed") return -1;
  const rank = STATUSES.indexOf(cell.status);
  return cell.mark ? rank - 0.5 : rank;
}

function renderCellStatus(cell) {
  if (!cell) return buildNode("span.muted", "Not in this run");
  return [
    renderStatusBadge(cell.status),
    renderMark(cell.mark),
    cell.isOutdated && buildNode("span.muted", OUTDATED_LABEL),
  ];
}

/** Render a searchable table of `cellsByTask`, which has one cell per task for each of `runs`. */
function renderRecentResultsCard(suite, cellsByTask, runs, selectedIndex) {
  const selectedRun = runs[selectedIndex];
  const rows = Object.entries(cellsByTask)
    .map(([taskKey, cells]) => ({ taskKey, cells, selectedCell: parseHistoryCell(cells[selectedIndex]) }))
    .sort((left, right) => rankHistoryCell(left.selectedCell) - rankHistoryCell(right.selectedCell));
  function renderRow({ taskKey, cells, selectedCell }) {
    const buildUrl = (run) => buildTaskUrl("runs", run, taskKey);
    return buildNode(
      "tr",
      buildNode(
        "td",
        buildNode("a.name", { href: selectedCell && buildUrl(selectedRun) }, taskKey.slice(suite.length + 1)),
      ),
      buildNode("td", buildNode(".inline", renderCellStatus(selectedCell))),
      buildNode("td", renderHistorySquares(runs, cells, selectedRun.key, buildUrl)),
    );
  }
  const panel = buildNode("div");
  function refreshRows(query) {
    const matchingRows = rows.filter(({ taskKey }) => taskKey.toLowerCase().includes(query));
    const headers = ["Task", "In this run", "Recent results, oldest first"];
    setChildren(panel, renderTable("list.recent", headers, matchingRows, renderRow));
  }
  refreshRows("");
  const searchInput = buildNode("input", {
    type: "search",
    placeholder: "Search tasks",
    "aria-label": "Search",
    oninput: ({ target }) => refreshRows(target.value.toLowerCase()),
  });
  return renderCard(
    "recent",
    "Tasks",
    formatCount(rows.length, "task"),
    buildNode(".filters", searchInput),
    panel,
  );
}

function describeHistoryCell(cell) {
  if (!cell) return "not in this run";
  const passSummary = `${cell.status}, ${cell.passCount} of ${formatCount(cell.gradedCount, "graded attempt")} passed`;
  return [passSummary, MARK_LABELS[cell.mark], cell.isOutdated && OUTDATED_LABEL].filter(Boolean).join(" · ");
}

/** Render a task's result in each of `runs`. A hollow square marks an outdated version of the task. */
function renderHistorySquares(runs, cells, selectedRunKey, buildUrl) {
  function renderSquare(run, index) {
    const cell = parseHistoryCell(cells[index]);
    const node = renderStatusSquare(cell?.status, {
      href: cell && buildUrl(run),
      title: `${formatRunLabel(run)}: ${describeHistoryCell(cell)}`,
    });
    // The labels of these two marks start with an arrow.
    if (cell?.mark === "fixed" || cell?.mark === "regressed") node.textContent = MARK_LABELS[cell.mark][0];
    node.classList.toggle("selected", run.key === selectedRunKey);
    node.classList.toggle("outdated", Boolean(cell?.isOutdated));
    return node;
  }
  return buildNode("span.squares", runs.map(renderSquare));
}

/** Render a task's recent results in the trial view, with a banner if the task has changed since. */
function renderTaskHistory({ run_key: runKey, runs, cells }, taskKey) {
  const cell = parseHistoryCell(cells[runs.findIndex(({ key }) => key === runKey)]);
  const squares = renderHistorySquares(runs, cells, runKey, (run) => buildTaskUrl("..", run, taskKey));
  return [
    buildNode(".selectors", buildNode("span.muted", "Recent results"), squares, renderMark(cell?.mark)),
    cell?.isOutdated &&
      buildNode(
        ".banner.changed",
        renderStatusIcon("error"),
        "This task has changed since this run. This page shows the version that ran.",
      ),
  ];
}
