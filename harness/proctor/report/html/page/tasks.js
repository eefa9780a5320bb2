// The task table of the run view, with its filter controls.

const MAX_ATTEMPT_SQUARES = 10;

/** Render the select element for the filter `name`, or return null if there are too few `values`. */
function renderFilterSelect(name, label, values, formatValue = String) {
  const minValueCount = name === "suite" ? 2 : 1;
  if (values.length < minValueCount && !activeFilters[name]) return null;
  // A URL from another run can filter by a value that this run does not have.
  const optionValues = [...new Set([...values, activeFilters[name]])].filter(Boolean);
  const renderOption = (value, text) => Object.assign(buildNode("option", text), { value });
  const options = optionValues.map((value) => renderOption(value, formatValue(value)));
  return buildNode("select", { name, "aria-label": label }, renderOption("", label), options);
}

function renderFilterControls(setFilter) {
  const outcomes = [...STATUSES, ...Object.keys(MARK_LABELS), "flaky", "differs", "suspect"].filter((outcome) =>
    getTaskRows().some((row) => hasOutcome(row, outcome)),
  );
  const formatOutcome = (outcome) => (outcome === "differs" ? "Agents differ" : capitalizeString(outcome));
  const getGroupNames = (dimension) => pageData.agents[0].groups[dimension].map(([name]) => name);
  const causeById = new Map(pageData.causes.map((cause) => [cause.id, cause]));
  const formatCauseId = (id) => formatCause(causeById.get(id) ?? { source: "A cause that this run does not have" });
  const controls = [
    buildNode("input", {
      name: "q",
      type: "search",
      placeholder: "Search tasks, answers, calls and file names",
      onfocus: loadSearchIndex,
      "aria-label": "Search",
    }),
    renderFilterSelect("outcome", "All outcomes", outcomes, formatOutcome),
    renderFilterSelect("cause", "All causes", [...causeById.keys()], formatCauseId),
    renderFilterSelect("suite", "All suites", getGroupNames("suite")),
    renderFilterSelect("tag", "All tags", getGroupNames("tag")),
    renderFilterSelect("difficulty", "Any difficulty", getGroupNames("difficulty")),
  ].filter(Boolean);
  for (const control of controls) {
    control.value = activeFilters[control.name] ?? "";
    control.oninput = () => setFilter(control.name, control.value);
  }
  return buildNode(".filters", controls);
}

/** Build the task table. Return its `card`, and `selectGroup`, which sets a filter and scrolls to it. */
function buildTaskTable() {
  const panel = buildNode(".panel");
  const countLabel = buildNode("span", { role: "status" });
  let pendingRefresh;

  function refreshRows() {
    const rows = filterTaskRows(activeFilters);
    const totalLabel = formatCount(pageData.tasks.length, "task");
    countLabel.textContent =
      rows.length < pageData.tasks.length ? `${formatNumber(rows.length)} of ${totalLabel}` : totalLabel;
    const isSearching = activeFilters.q && isSearchIndexPending();
    if (isSearching) pendingRefresh ??= loadSearchIndex().then(refreshRows);
    setChildren(
      panel,
      activeFilters.q && renderSearchNotice(),
      rows.length ? renderTaskRows(rows) : !isSearching && renderNote("No task matches the filters."),
    );
  }

  function setFilter(name, value) {
    activeFilters = { ...activeFilters, [name]: value };
    history.replaceState(null, "", buildFragment(activeFilters));
    refreshRows();
  }

  function selectGroup(dimension, groupName) {
    setFilter(dimension, groupName);
    findNode(`[name=${dimension}]`).value = groupName;
    findNode("#tasks").scrollIntoView();
  }

  refreshRows();
  return {
    selectGroup,
    card: renderCard("tasks", "Tasks", countLabel, renderFilterControls(setFilter), panel),
  };
}

function renderTaskRows(rows) {
  const hasCost = pageData.agents.some(({ rates }) => rates.cost_usd != null);
  const trialFilter = hasTrialFilter(activeFilters) && createTrialFilter(activeFilters);
  const search = createSearch(activeFilters.q);
  const renderRow = (row) =>
    renderTaskRow(row, hasCost, trialFilter && findMatchingTrial(row, trialFilter), search);
  if (isMultiAgentRun()) {
    const agentNames = pageData.agents.map(({ name }) => name);
    return renderTable("list.tasks.multi-agent", ["Task", ...agentNames], rows, renderRow);
  }
  const headers = [
    "Task",
    "Outcome",
    "Reason",
    buildNode("th.numeric", "Time"),
    hasCost && buildNode("th.numeric", "Cost"),
  ];
  return renderTable("list.tasks", headers, rows, renderRow);
}

/** Render a table row that links to the trial `match`, or else to the first agent that did not pass. */
function renderTaskRow(row, hasCost, match, search) {
  const failedAgentIndex = row.outcomes.findIndex(({ status }) => status !== "passed");
  const { agentIndex, attempt } = match || { agentIndex: Math.max(0, failedAgentIndex) };
  const href = buildTrialFragment(row, pageData.agents[agentIndex], attempt);
  function handleClick({ target }) {
    if (!target.closest("a") && !hasTextSelection()) navigateToFragment(href);
  }
  return buildNode(
    "tr",
    { onclick: handleClick },
    buildNode(
      "td",
      buildNode("a.name", { href }, row.key),
      renderSuspectMark(row),
      buildNode(".subtitle", row.description || row.prompt),
      match && search.renderExcerpt(formatTrialId(agentIndex, row.index, attempt)),
    ),
    pageData.agents.map((agent, index) => renderOutcomeCell(row, agent, row.outcomes[index])),
    !isMultiAgentRun() && renderDetailCells(row.outcomes[0], hasCost),
  );
}

/** Render the reason, mean latency and total cost of `outcome`. Only a single-agent run has these columns. */
function renderDetailCells(outcome, hasCost) {
  const trials = parseTrials(outcome);
  const latencies = trials.map(({ latencyMs }) => latencyMs).filter(isPresent);
  const costs = trials.map(({ costUsd }) => costUsd).filter(isPresent);
  const sumValues = (values) => values.reduce((total, value) => total + value);
  const meanLatencyMs = latencies.length ? sumValues(latencies) / latencies.length : null;
  return [
    buildNode("td", buildNode(".reason", outcome.reason)),
    buildNode("td.numeric", { title: "Mean agent latency" }, formatDuration(meanLatencyMs)),
    hasCost && buildNode("td.numeric", formatCost(costs.length ? sumValues(costs) : null)),
  ];
}

function renderOutcomeCell(row, agent, outcome) {
  const renderAttempt = ([attempt, status]) =>
    renderStatusSquare(status, {
      href: buildTrialFragment(row, agent, attempt),
      title: `Attempt ${attempt}: ${status}`,
    });
  const attemptSquares =
    row.attempts > 1 &&
    buildNode(
      "span.squares",
      outcome.trials.slice(0, MAX_ATTEMPT_SQUARES).map(renderAttempt),
      outcome.trials.length > MAX_ATTEMPT_SQUARES && "…",
    );
  const badgeLink = buildNode(
    "a",
    { href: buildTrialFragment(row, agent) },
    renderStatusBadge(outcome.status),
  );
  return buildNode(
    "td.outcome",
    buildNode(".inline", { "data-agent": agent.name }, badgeLink, attemptSquares, renderMark(outcome.mark)),
    isMultiAgentRun() && buildNode(".reason", outcome.reason),
  );
}
