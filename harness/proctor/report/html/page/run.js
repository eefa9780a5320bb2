// The run view: the verdict and the pass rates.

const VERDICT_BY_EXIT_CODE = {
  0: { status: "passed", title: "All thresholds are met" },
  1: { status: "failed", title: "A threshold failed" },
  3: { status: "error", title: "Some tasks could not be graded" },
};

const renderRunBreadcrumbs = () => [
  isServed && buildNode("a", { href: "../../" }, "History"),
  buildNode("a", { href: buildFragment(activeFilters) }, pageData.id),
];

function buildRunView(route) {
  activeFilters = route;
  const { id, agents, started_at: startedAt, finished_at: finishedAt } = pageData;
  const openFirstFailure = () => navigateToFragment(findAdjacentFailures().nextFragment);
  const hasFailures = agents.some((agent) => agent.tasks.some(hasFailedTrial));
  const taskTable = buildTaskTable();
  return {
    title: `Run ${id}`,
    breadcrumbs: renderRunBreadcrumbs(),
    actions:
      hasFailures &&
      buildNode("button.primary", { onclick: openFirstFailure }, "Review failures", buildNode("kbd", "n")),
    shortcuts: { n: openFirstFailure, "/": () => findNode("input").focus() },
    body: [
      buildNode("h1", `Run ${id}`),
      renderDescriptionList("meta", [
        ["Started", formatTimestamp(startedAt)],
        ["Duration", finishedAt && formatDuration(new Date(finishedAt) - new Date(startedAt))],
        ["Sandbox", pageData.sandbox],
        ["Seed", pageData.seed],
        ["Baseline", pageData.baseline],
      ]),
      renderProgressCard() ?? renderVerdictBanner(),
      renderCausesCard(taskTable.selectGroup),
      buildNode(".agents", agents.map(renderAgentCard)),
      renderReviewSummaryCard(),
      renderBreakdownCard(taskTable.selectGroup),
      taskTable.card,
    ],
  };
}

/** Describe why the run is incomplete, or return null if it finished normally. */
function describeIncompleteRun() {
  if (pageData.stopped === "interrupted") return "the run was interrupted";
  if (pageData.stopped) return `the run ${pageData.stopped}`;
  return pageData.finished_at ? null : "the run has not finished";
}

function renderVerdictBanner() {
  const { status, title } = VERDICT_BY_EXIT_CODE[pageData.exit_code];
  const violations = pageData.agents.flatMap((agent) =>
    agent.violations.map(([suite, detail]) => [
      isMultiAgentRun() ? `${agent.name} · ${suite}` : suite,
      detail,
    ]),
  );
  const details = [
    `exit code ${pageData.exit_code}`,
    describeIncompleteRun(),
    pageData.partial && "some tasks were filtered out",
  ];
  const summary = [
    renderStatusIcon(status),
    buildNode("b", title),
    buildNode("span.muted", details.filter(Boolean).join(" · ")),
  ];
  if (!violations.length) return buildNode(`.banner.${status}`, summary);
  const renderViolation = ([scope, detail]) => buildNode("li", buildNode("b", scope), ": ", detail);
  return renderCollapsible(
    `.banner.${status}`,
    [summary, buildNode("span.muted.count", formatCount(violations.length, "reason"))],
    () => renderList("ul", violations, renderViolation),
    violations.length <= 3,
  );
}

/** Return [label, value] pairs for pass@1 and the largest k, or none if each task had one attempt. */
function buildPassAtKEntries(estimates) {
  if (estimates.length < 2) return [];
  const largest = estimates.at(-1);
  return [
    ["pass@1", formatPercent(estimates[0].pass_at)],
    [`pass@${largest.k}`, formatPercent(largest.pass_at)],
    [`pass^${largest.k}`, formatPercent(largest.pass_all)],
  ];
}

function renderRates(rates) {
  const passSummary = `${formatNumber(rates.counts.passed)} of ${formatCount(rates.graded, "graded task")} passed`;
  const headline = buildNode(
    ".headline",
    buildNode("b", formatPercent(rates.pass_rate)),
    buildNode(
      "div",
      buildNode("div", rates.graded ? passSummary : "No task was graded"),
      buildNode(".muted", rates.interval && `95% interval ${formatInterval(rates.interval)}`),
    ),
  );
  const metrics = renderDescriptionList("metrics", [
    ["Of all tasks", formatPercent(rates.pass_rate_of_all)],
    ["Trials", formatNumber(rates.trials)],
    ...buildPassAtKEntries(rates.at_k),
    ["Mean reward", rates.mean_reward?.toFixed(2)],
    ["Median time", formatDuration(rates.latency_p50_ms)],
    ["p95 time", formatDuration(rates.latency_p95_ms)],
    ["Cost", formatCost(rates.cost_usd)],
    ["Unpriced trials", rates.unpriced_trials > 0 && formatNumber(rates.unpriced_trials)],
    ["Tokens in / out", formatTokens(rates.input_tokens, rates.output_tokens)],
  ]);
  return buildNode(".body.agent", buildNode("div", headline, renderOutcomeBar(rates.counts)), metrics);
}

function renderBaselineComparison({ counts, verdict, removed_tasks: removedTasks }) {
  const removedList =
    removedTasks.length > 0 &&
    renderCollapsible("", `${formatCount(removedTasks.length, "task")} gone`, () => removedTasks.join(", "));
  return buildNode(".comparison", buildNode("b", `Against the baseline: ${counts}. `), verdict, removedList);
}

/** Render the named metrics, or a confusion matrix. The first of the rows of strings is the header. */
function renderMetricTable([header, ...rows]) {
  const renderCells = (tag, cells) =>
    cells.map((cell, index) => buildNode(index ? `${tag}.numeric` : tag, cell));
  const renderRow = (row) => buildNode("tr", renderCells("td", row));
  return renderTable("list.metric-table", renderCells("th", header), rows, renderRow, 20);
}

function renderAgentCard({ name, model, rates, comparison, notices, metric_tables: metricTables }) {
  return renderCard(
    null,
    name,
    model !== name && model,
    renderRates(rates),
    ...metricTables.flatMap(renderMetricTable),
    comparison && renderBaselineComparison(comparison),
    notices.length > 0 && buildNode(".comparison", notices.join(" ")),
  );
}

/** Render the pass rates by `dimension`: "suite", "tag" or "difficulty". */
function renderGroupTable(dimension, selectGroup) {
  function renderRow([groupName, taskCount], groupIndex) {
    const button = buildNode("button.link", { onclick: () => selectGroup(dimension, groupName) }, groupName);
    const rateCells = pageData.agents.map(({ groups }) => {
      const [, , passRate, interval] = groups[dimension][groupIndex];
      return buildNode("td", renderRateBar(passRate, interval));
    });
    return buildNode(
      "tr",
      buildNode("td", button),
      buildNode("td.numeric", formatNumber(taskCount)),
      rateCells,
    );
  }
  const rateHeaders = isMultiAgentRun()
    ? pageData.agents.map(({ name }) => name)
    : ["Pass rate, with its 95% interval"];
  const headers = [capitalizeString(dimension), buildNode("th.numeric", "Tasks"), ...rateHeaders];
  return renderTable("list.groups", headers, pageData.agents[0].groups[dimension], renderRow, 8);
}

function renderBreakdownCard(selectGroup) {
  const { groups } = pageData.agents[0];
  const tabs = Object.keys(groups)
    .filter((dimension) => groups[dimension].length >= (dimension === "suite" ? 2 : 1))
    .map((dimension) => [`By ${dimension}`, () => renderGroupTable(dimension, selectGroup)]);
  if (!tabs.length) return null;
  const [tabBar, panel] = renderTabs(tabs);
  return renderCard("breakdown", "Breakdown", tabBar, panel);
}
