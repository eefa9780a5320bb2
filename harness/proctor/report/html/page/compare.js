// Two trials of one task side by side. The route's `with` is "baseline", or "AGENT_INDEX-ATTEMPT".

const CALL_ROWS_PER_PAGE = 200;

/** List the trials with which `trial` can be compared, starting with those that best explain its status. */
function listCounterparts(row, agentIndex, trial) {
  const counterparts = row.outcomes.flatMap((outcome, otherIndex) =>
    parseAllTrials(outcome)
      .filter(({ attempt }) => otherIndex !== agentIndex || attempt !== trial.attempt)
      .filter(({ status }) => status === "passed" || isFailure(status))
      .map((summary) => ({
        value: `${otherIndex}-${summary.attempt}`,
        label: `${pageData.agents[otherIndex].name}, attempt ${summary.attempt}`,
        status: summary.status,
        isOtherAgent: otherIndex !== agentIndex,
        loadData: () => loadTrial(otherIndex, row.index, summary),
      })),
  );
  const { baseline } = trial;
  if (baseline) {
    const { agent, attempt, status } = baseline;
    const label = `Baseline run: ${agent}, attempt ${attempt}`;
    const isOtherAgent = agent !== trial.agent;
    counterparts.push({ value: "baseline", label, status, isOtherAgent, loadData: () => baseline });
  }
  // The same order as `rank_counterpart` in counterparts.py.
  const getRank = ({ status, isOtherAgent }) =>
    4 * (status === "error") + 2 * (status === trial.status) + isOtherAgent;
  return counterparts.sort((left, right) => getRank(left) - getRank(right));
}

/** Return the same [left, right] pairs of calls as `align_calls` in alignment.py. */
function alignCalls(leftCalls, rightCalls) {
  const listKeys = (calls) => calls.map((call) => call.call_key);
  const leftIterator = leftCalls.values();
  const rightIterator = rightCalls.values();
  const pairs = [];
  let unpairedIndex = 0;
  for (const [sign] of computeEditScript(listKeys(leftCalls), listKeys(rightCalls))) {
    const calls = [
      sign === "+" ? null : leftIterator.next().value,
      sign === "-" ? null : rightIterator.next().value,
    ];
    const side = sign === "-" ? 0 : 1;
    if (sign !== " " && pairs[unpairedIndex] && !pairs[unpairedIndex][side]) {
      pairs[unpairedIndex++][side] = calls[side];
    } else {
      pairs.push(calls);
    }
    if (sign === " ") unpairedIndex = pairs.length;
  }
  return pairs;
}

const listCallFields = (call) => [...call.fields, ...(call.error ? [["Error", call.error]] : [])];
const isSameCall = ([left, right]) => left?.call_key === right?.call_key;

function isIdenticalPair(pair) {
  // `call_key` covers a tool's arguments in any key order, but not the message of a turn with the user.
  const serializeContent = (call) =>
    JSON.stringify(listCallFields(call).filter(([label]) => label !== "Arguments" || call.kind === "user"));
  return isSameCall(pair) && serializeContent(pair[0]) === serializeContent(pair[1]);
}

/** Render `text`, and highlight its lines that `otherText` lacks, unless that is undefined. */
function renderComparedText(text, otherText) {
  const normalizeLine = (line) => line.replace(/,$/, "");
  const otherLines = new Set((otherText ?? text).split("\n").map(normalizeLine));
  const renderLine = (line) => [otherLines.has(normalizeLine(line)) ? line : buildNode("mark", line), "\n"];
  return buildNode("pre", text.split("\n").map(renderLine));
}

function renderComparedCall(call, otherCall) {
  if (!call) return buildNode(".muted", "No call");
  const otherFields = new Map(call.name === otherCall?.name ? listCallFields(otherCall) : []);
  return buildNode(
    "div",
    buildNode(".step-title", buildNode("span.index", call.call_index + 1), buildNode("b", call.name)),
    listCallFields(call).map(([label, text]) => [
      buildNode("h3", label),
      renderComparedText(text, otherFields.get(label)),
    ]),
  );
}

/** Render a row of two cells, each with `renderCell(item, otherItem)`. */
const renderPairRow = ([left, right], renderCell) =>
  buildNode(".side-by-side", renderCell(left, right), renderCell(right, left));

function renderComparedCallsCard(trials) {
  const listCalls = ({ steps }) =>
    steps.filter((step) => step.call_key).sort((left, right) => left.call_index - right.call_index);
  const pairs = alignCalls(...trials.map(listCalls));
  const firstDifference = pairs.find((pair) => !isSameCall(pair));
  // Each section is one pair that differs, or a run of identical pairs.
  const sections = [];
  for (const pair of pairs) {
    const isIdentical = isIdenticalPair(pair);
    if (isIdentical && sections.at(-1)?.isIdentical) sections.at(-1).pairs.push(pair);
    else sections.push({ isIdentical, pairs: [pair] });
  }
  const renderPair = (pair) => renderPairRow(pair, renderComparedCall);
  function renderSection({ isIdentical, pairs: sectionPairs }) {
    const [pair] = sectionPairs;
    if (isSameCall(pair)) {
      const toolNames = sectionPairs.slice(0, 10).map(([{ name }]) => name);
      const changeLabel = pair[0].kind === "user" ? "Different wording" : "Same call, different result";
      const label = isIdentical ? formatCount(sectionPairs.length, "identical call") : changeLabel;
      const summary = [buildNode("b", label), buildNode("span.muted", toolNames.join(", "))];
      return renderCollapsible(isIdentical ? ".turn" : ".turn.changed", summary, () =>
        renderList("div", sectionPairs, renderPair),
      );
    }
    const isFirst = pair === firstDifference;
    return buildNode(
      isFirst ? ".call-difference.first" : ".call-difference",
      isFirst && buildNode("span.badge.changed", "First difference"),
      renderPair(pair),
    );
  }
  const list = buildNode("div");
  return renderCard(
    "compared-calls",
    "Calls",
    firstDifference ? `First difference at call ${pairs.indexOf(firstDifference) + 1}` : "The same in both",
    list,
    paginateItems(list, sections, renderSection, CALL_ROWS_PER_PAGE),
    !pairs.length && renderNote("Neither trial made a call."),
    trials.some((trial) => trial.omitted_step_count) && renderNote("Later steps are omitted."),
  );
}

function renderFailureList({ checks, reason }) {
  const failures = checks.filter((check) => !check.passed && check.detail !== reason);
  return buildNode(
    "div",
    reason && buildNode(".prose", reason),
    failures.map(({ name, detail }) => [buildNode("b", name), buildNode(".detail.prose", detail)]),
    !reason && !failures.length && buildNode(".muted", "None"),
  );
}

/** Render `trial` beside the one of `counterparts` that `route` selects. */
async function renderComparison(route, trial, counterparts) {
  const selected = counterparts.find(({ value }) => value === route.with);
  if (!selected) throw new Error(`This task has no trial "${route.with}" to compare with.`);
  const trials = [trial, await selected.loadData()];
  const onchange = () => navigateToFragment(buildFragment({ ...route, with: select.value }));
  const select = buildNode(
    "select",
    { "aria-label": "Compare with", onchange },
    counterparts.map(({ value, label, status }) => buildNode("option", { value }, `${label} (${status})`)),
  );
  select.value = selected.value;
  const renderAnswer = ({ answer }, other) =>
    answer.trim() ? renderComparedText(answer, other.answer) : buildNode(".muted", "No answer");
  const trialLabel = `${trial.agent}, attempt ${trial.attempt}`;
  const renderPairCard = (id, title, renderCell) =>
    renderCard(id, title, null, buildNode(".body", renderPairRow(trials, renderCell)));
  return [
    buildNode(
      ".side-by-side.compared-trials",
      buildNode(".inline", renderStatusIcon(trial.status), buildNode("b", trialLabel)),
      buildNode(".inline", renderStatusIcon(selected.status), select),
    ),
    renderComparedCallsCard(trials),
    renderPairCard("compared-answers", "Answer", renderAnswer),
    renderPairCard("compared-failures", "Failures", renderFailureList),
  ];
}
