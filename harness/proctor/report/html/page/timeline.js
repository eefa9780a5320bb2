// A trial's tool and model calls in chronological order, with their state changes.

const STEP_KIND_LABELS = {
  tool: "Tool",
  builtin: "Built-in",
  user: "User",
  model: "Model",
  judge: "Judge",
  persona: "User model",
  probe: "Probe",
  network: "Network",
  reported: "Self-reported",
};
const REFUSAL_LABELS = {
  unlisted: "not listed",
  invalid: "invalid arguments",
  limit: "limit exceeded",
  blocked: "blocked",
};

function renderStateChanges({ rows, total }) {
  const renderCell = (className, value) =>
    buildNode("td", value == null ? buildNode("span.muted", "absent") : buildNode(`pre.${className}`, value));
  const renderRow = ([path, oldValue, newValue]) =>
    buildNode(
      "tr",
      buildNode("td", buildNode("code", path)),
      renderCell("removed", oldValue),
      renderCell("added", newValue),
    );
  return [
    renderTable("list.changes", ["Path", "Before", "After"], rows, renderRow),
    total > rows.length && renderNote(`${formatCount(total - rows.length, "more change")} in evidence.json.`),
  ];
}

/** Return the start and length of the time axis that covers `steps`. */
function computeTimeAxis(steps) {
  // The agent controls the timestamps of self-reported spans, so they must not extend the axis.
  const recordedSteps = steps.filter((step) => step.kind !== "reported");
  const axisSteps = recordedSteps.length ? recordedSteps : steps;
  const startMs = Math.min(...axisSteps.map((step) => step.start_ms));
  const lengthMs = Math.max(1, ...axisSteps.map((step) => step.start_ms + step.duration_ms - startMs));
  return { startMs, lengthMs };
}

function renderTimeBar(step, axis) {
  const scaleToAxis = (milliseconds) =>
    formatExactPercent(Math.min(1, Math.max(0, milliseconds / axis.lengthMs)));
  const style = {
    left: scaleToAxis(step.start_ms - axis.startMs),
    width: scaleToAxis(step.duration_ms ?? axis.lengthMs),
  };
  return buildNode("span.time-bar", buildNode(`span.${step.kind}`, { style }));
}

function renderStepSummary(step, axis) {
  const fields = Object.fromEntries(step.fields);
  const previewSource = fields.Arguments ?? fields.Reply?.replace("[assistant]", "") ?? "";
  const errorLabel = REFUSAL_LABELS[step.refusal] ?? (step.error && "error");
  return [
    buildNode("span.index", step.call_index != null && step.call_index + 1),
    buildNode(`span.kind.${step.kind}`, STEP_KIND_LABELS[step.kind]),
    buildNode(
      "span.step-title",
      buildNode("b", step.name),
      errorLabel && buildNode("span.badge.failed", errorLabel),
      step.changes && buildNode("span.badge.error", "changed state"),
      buildNode("span.muted", previewSource.slice(0, 400).replace(/\s+/g, " ")),
    ),
    renderTimeBar(step, axis),
    buildNode("span.duration", formatDuration(step.duration_ms)),
  ];
}

function renderStepBody(step) {
  return [
    step.kind === "reported" &&
      renderNote("The agent reported this span. Proctor did not observe or grade it."),
    step.kind === "probe" &&
      renderNote("Proctor sent this request to test whether the provider was failing."),
    step.fields.map(([label, value]) => [buildNode("h3", label), buildNode("pre", value)]),
    step.error && [buildNode("h3", "Error"), buildNode("pre.removed", step.error)],
    step.kind === "tool" &&
      step.duration_ms == null &&
      renderNote("The agent exited before this call returned."),
    step.changes && [buildNode("h3", "State changes"), renderStateChanges(step.changes)],
    renderDescriptionList("meta", [
      ["Start", step.kind !== "reported" && formatDuration(step.start_ms)],
      ["Via", step.via],
      ["Tokens in / out", step.tokens && formatTokens(...step.tokens)],
      ["Cost", formatCost(step.cost_usd)],
    ]),
  ];
}

function renderStep(step, axis) {
  const node = renderCollapsible(`.step.${step.kind}`, renderStepSummary(step, axis), () =>
    renderStepBody(step),
  );
  if (step.call_index != null) node.dataset.call = step.call_index;
  return node;
}

function renderTimelineCard({ steps, omitted_step_count: omittedStepCount }) {
  const axis = computeTimeAxis(steps);
  const stepNodes = steps.map((step) => renderStep(step, axis));
  let isExpanded = false;
  function toggleAllSteps({ target }) {
    isExpanded = !isExpanded;
    for (const node of stepNodes) node.open = isExpanded;
    target.textContent = isExpanded ? "Collapse all" : "Expand all";
  }
  return renderCard(
    "timeline",
    "Timeline",
    steps.length > 0 && [
      formatCount(steps.length, "step"),
      buildNode("button.link", { onclick: toggleAllSteps }, "Expand all"),
    ],
    steps.length ? buildNode(".steps", stepNodes) : renderNote("No tool or model call was recorded."),
    omittedStepCount > 0 &&
      renderNote(`${formatCount(omittedStepCount, "later step")} omitted. See the trial's trace.jsonl.`),
  );
}
