// The trial view: the prompt, the answer, the checks, the timeline and the files of one trial.

const VERIFIER_LOG = "verifier/test-stdout.txt";
const AGENT_STDOUT_LOG = "agent/stdout.txt";
const AGENT_STDERR_LOG = "agent/stderr.txt";
const FILE_CHECK_PREFIX = "file: ";

/** Return a trial's id, as `_format_trial_id` in overview.py does. */
const formatTrialId = (agentIndex, taskIndex, attempt) => `${agentIndex}-${taskIndex}-${attempt}`;

async function loadTrial(agentIndex, taskIndex, trialSummary) {
  const trialId = formatTrialId(agentIndex, taskIndex, trialSummary.attempt);
  if (isServed) return fetchJson(`trial/${trialId}`);
  const part = await loadPart(trialSummary.partIndex);
  return part[trialId];
}

async function buildTrialView(route) {
  const row = getTaskRows().find(({ key }) => key === route.task);
  if (!row) throw new Error(`This run has no task "${route.task}".`);
  const agentIndex = route.agent ? pageData.agents.findIndex(({ name }) => name === route.agent) : 0;
  if (agentIndex < 0) throw new Error(`This run has no agent "${route.agent}".`);
  const outcome = row.outcomes[agentIndex];
  const trialSummaries = parseAllTrials(outcome);
  const selected =
    trialSummaries.find(({ attempt }) => attempt === Number(route.attempt)) ??
    trialSummaries.find(({ status }) => status === outcome.status) ??
    trialSummaries[0];
  const trial = selected && (await loadTrial(agentIndex, row.index, selected));
  const navigation = findAdjacentFailures({ row, agentIndex, attempt: selected?.attempt });
  const counterparts = trial ? listCounterparts(row, agentIndex, trial) : [];
  const toggleFragment =
    counterparts.length > 0 && buildFragment({ ...route, with: route.with ? null : counterparts[0].value });
  const toggleButton =
    toggleFragment &&
    buildNode("a.button", { href: toggleFragment }, route.with ? "Back" : "Compare", buildNode("kbd", "c"));
  const content =
    trial && (route.with ? await renderComparison(route, trial, counterparts) : renderTrialBody(trial));
  const marks = [renderMark(outcome.mark), renderSuspectMark(row)];
  return {
    title: row.key,
    breadcrumbs: [...renderRunBreadcrumbs(), buildNode("span", row.key)],
    actions: [renderFailureNavigation(navigation), toggleButton],
    shortcuts: {
      n: () => navigateToFragment(navigation.nextFragment),
      p: () => navigateToFragment(navigation.previousFragment),
      c: () => navigateToFragment(toggleFragment),
      Escape: () => navigateToFragment(buildFragment(activeFilters)),
    },
    body: [
      buildNode("h1", row.key, renderStatusBadge((selected ?? outcome).status), marks),
      row.description && buildNode("p.description", row.description),
      trial && renderTrialMetadata(trial, row, formatTrialId(agentIndex, row.index, trial.attempt)),
      renderTrialSelectors(row, agentIndex, selected?.attempt),
      trial?.history && renderTaskHistory(trial.history, row.key),
      content ?? renderProgressCard() ?? buildNode(".banner.skipped", "This task did not run."),
    ],
  };
}

function renderFailureNavigation({ previousFragment, nextFragment, position, failureCount }) {
  const label = position
    ? `Failure ${formatNumber(position)} of ${formatNumber(failureCount)}`
    : formatCount(failureCount, "failure");
  return [
    failureCount > 0 && buildNode("span.muted", label),
    nextFragment && [
      buildNode("a.button", { href: previousFragment }, "Previous", buildNode("kbd", "p")),
      buildNode("a.button.primary", { href: nextFragment }, "Next failure", buildNode("kbd", "n")),
    ],
  ];
}

/** Render links to the other agents and attempts of the task in `row`. */
function renderTrialSelectors(row, selectedAgentIndex, selectedAttempt) {
  const renderLink = (href, status, label, isSelected) =>
    buildNode("a", { href, "aria-current": isSelected && "true" }, renderStatusIcon(status), label);
  const agentLinks = pageData.agents.map((agent, index) =>
    renderLink(
      buildTrialFragment(row, agent),
      row.outcomes[index].status,
      agent.name,
      index === selectedAgentIndex,
    ),
  );
  const selectedAgent = pageData.agents[selectedAgentIndex];
  const outcome = row.outcomes[selectedAgentIndex];
  const attemptLinks = [...outcome.trials, ...(outcome.confirmations ?? [])].map(([attempt, status], index) =>
    renderLink(
      buildTrialFragment(row, selectedAgent, attempt),
      status,
      `${index < outcome.trials.length ? "Attempt" : "Extra attempt"} ${attempt}`,
      attempt === selectedAttempt,
    ),
  );
  const passCount = outcome.trials.filter(([, status]) => status === "passed").length;
  const passSummary = `${passCount} of ${row.attempts} attempts passed; ${row.required_passes} required.`;
  return buildNode(
    ".selectors",
    isMultiAgentRun() && buildNode(".tabs", agentLinks),
    (row.attempts > 1 || outcome.confirmations) && [
      buildNode(".tabs", attemptLinks),
      buildNode("span.muted", `${capitalizeString(outcome.status)}: ${passSummary}`),
    ],
  );
}

function renderTrialMetadata(trial, row, trialId) {
  return renderDescriptionList("meta", [
    ["Reward", trial.reward],
    ...Object.entries(trial.scores).map(([name, score]) => [
      `${capitalizeString(name)} score`,
      score.toFixed(2),
    ]),
    ["Agent", trial.agent],
    ["Time", formatDuration(trial.latency_ms)],
    ["Tokens in / out", formatTokens(trial.input_tokens, trial.output_tokens)],
    ["Cost", formatCost(trial.cost_usd)],
    ["Retries", trial.retries > 0 && trial.retries],
    ["Difficulty", row.difficulty],
    ["Tags", row.tags.join(", ")],
    ["Cause", renderCauseLink(trialId)],
  ]);
}

function renderTrialBody(trial) {
  const { changes, load_errors: loadErrors } = trial;
  const answer = trial.answer.trim()
    ? buildNode(".body.prose", trial.answer)
    : renderNote("The agent gave no answer.");
  const stateCard =
    changes.total > 0 &&
    renderCard("state", "State changes", formatCount(changes.total, "change"), renderStateChanges(changes));
  const environment = renderDescriptionList("meta", [
    ["Started", formatTimestamp(trial.started_at)],
    ["Sandbox", trial.sandbox],
    ["Image", trial.image],
  ]);
  return [
    trial.reason &&
      buildNode(`.banner.${trial.status}`, renderStatusIcon(trial.status), buildNode(".prose", trial.reason)),
    loadErrors.length > 0 &&
      buildNode(".banner.error", `Cannot load part of this trial: ${loadErrors.join("; ")}.`),
    buildNode(
      ".columns",
      buildNode(
        "div",
        renderPromptCard(trial),
        renderCard("answer", "Answer", null, answer),
        renderChecksCard(trial),
      ),
      buildNode(
        "div",
        renderReviewCard(trial),
        renderTimelineCard(trial),
        stateCard,
        renderArtifactsCard(trial.files),
        renderOutputCard(trial),
      ),
    ),
    renderCard(
      "rerun",
      "Rerun command",
      null,
      buildNode(".body", renderCopyableCode(trial.command), environment),
    ),
  ];
}

function renderPromptCard({ conversation, prompt }) {
  function renderMessage([role, content]) {
    const summary = [buildNode("b", capitalizeString(role)), buildNode("span.muted", content.slice(0, 200))];
    return renderCollapsible(".turn", summary, () => buildNode(".prose", content));
  }
  return renderCard(
    "prompt",
    "Prompt",
    null,
    conversation.map(renderMessage),
    buildNode(".body.prose", prompt),
  );
}

function renderArtifactsCard({ artifacts = [], excluded = [], unlisted_count: unlistedCount }) {
  if (!artifacts.length && !excluded.length) return null;
  const renderExcludedRow = ([path, reason]) =>
    buildNode("tr", buildNode("td", buildNode("code", path)), buildNode("td", reason));
  return renderCard(
    "artifacts",
    "Artifacts",
    formatCount(artifacts.length, "file"),
    renderList("div", artifacts, (file, index) => renderFile(file, index < 3)),
    excluded.length > 0 && renderTable("list", ["Excluded file", "Reason"], excluded, renderExcludedRow, 10),
    unlistedCount > 0 && renderNote(`${formatCount(unlistedCount, "more file")} excluded.`),
  );
}

/** Render the trial's logs, without the agent's stdout if it only repeats the answer. */
function renderOutputCard({ files, answer, status }) {
  const isCopyOfAnswer = (log) =>
    log.name === AGENT_STDOUT_LOG &&
    isFullyEmbedded(log) &&
    decodeUtf8(decodeBase64(log.data)).trim() === answer.trim();
  const logs = (files.logs ?? []).filter((log) => !isCopyOfAnswer(log));
  const renderLog = (log) =>
    renderFile(log, status !== "passed" && [VERIFIER_LOG, AGENT_STDERR_LOG].includes(log.name));
  return logs.length > 0 && renderCard("output", "Output", null, renderList("div", logs, renderLog));
}

/** Render a verdict that a regrade replaced. */
function renderEarlierVerdict({ until, status, checks }) {
  const failedNames = checks.filter((check) => !check.passed).map((check) => check.name);
  return renderNote(
    `Before a regrade on ${formatTimestamp(until)}: `,
    renderStatusBadge(status),
    " ",
    failedNames.join(", "),
  );
}

function renderChecksCard({ checks, not_run: skippedChecks, earlier: earlierVerdicts }) {
  const failedChecks = checks.filter((check) => !check.passed);
  const passedChecks = checks.filter((check) => check.passed);
  return renderCard(
    "checks",
    "Checks",
    checks.length > 0 && `${formatNumber(passedChecks.length)} of ${formatNumber(checks.length)} passed`,
    renderList("div", [...failedChecks, ...passedChecks], renderCheck),
    !checks.length && renderNote("This trial was not graded."),
    skippedChecks.length > 0 &&
      renderNote(`Skipped because no judge was configured: ${skippedChecks.join(", ")}.`),
    earlierVerdicts?.map(renderEarlierVerdict),
  );
}

function formatCallReferences(callIndexes) {
  if (!callIndexes.length) return "";
  const noun = callIndexes.length > 1 ? "calls" : "call";
  const callNumbers = callIndexes.slice(0, 4).map((index) => index + 1);
  const ellipsis = callIndexes.length > callNumbers.length ? "…" : "";
  return `${noun} ${callNumbers.join(", ")}${ellipsis} →`;
}

function renderCheck(check) {
  const status = check.passed ? "passed" : "failed";
  const header = buildNode(
    "button.check-header",
    renderStatusIcon(status),
    buildNode("b", check.name),
    check.score != null && buildNode("span.muted", `score ${check.score.toFixed(2)}`),
    buildNode("span.call-references", formatCallReferences(check.calls)),
  );
  const detail = buildNode(check.detail.includes("\n") ? "pre.detail" : ".detail", check.detail);
  const values = renderDescriptionList("check-values", [
    ["Expected", check.expected],
    ["Actual", check.actual === "" ? buildNode("i", "empty") : check.actual],
    ["Reasoning", check.reasoning],
  ]);
  const node = buildNode(`.check.${status}`, header, detail, values);
  node.onclick = () => {
    if (!hasTextSelection()) highlightCheck(node, findCheckTargets(check).filter(Boolean));
  };
  return node;
}

/** Return the nodes of a check's calls, or else of the section it evaluated. A missing node is null. */
function findCheckTargets({ name, calls, reasoning }) {
  if (calls.length) return calls.map((index) => findNode(`[data-call="${Number(index)}"]`));
  if (name.startsWith(FILE_CHECK_PREFIX)) {
    const pathSuffix = `/${name.slice(FILE_CHECK_PREFIX.length).replace(/^\.?\//, "")}`;
    const fileNodes = [...document.querySelectorAll("#artifacts .file")];
    return [fileNodes.find((node) => node.dataset.name.endsWith(pathSuffix)) ?? findNode("#artifacts")];
  }
  if (/^(state|nothing_else_changed)/.test(name)) return [findNode("#state") ?? findNode("#timeline")];
  if (/^(must_(not_)?call|call_|max_(steps|tool_calls)|no_un)/.test(name)) return [findNode("#timeline")];
  if (reasoning != null || /^(answer|must_not_|(min|max)_length|judge|rubric)/.test(name)) {
    return [findNode("#answer")];
  }
  const logName = name === "agent_finished" ? AGENT_STDERR_LOG : VERIFIER_LOG;
  return [findNode(`#output [data-name="${logName}"]`)];
}

/** Highlight `checkNode` and `targetNodes`, expand the targets, and scroll to the first. */
function highlightCheck(checkNode, targetNodes) {
  for (const node of document.querySelectorAll(".highlighted")) node.classList.remove("highlighted");
  for (const node of [checkNode, ...targetNodes]) {
    node.classList.add("highlighted");
    node.expand?.();
  }
  targetNodes[0]?.scrollIntoView({ block: "nearest" });
}
