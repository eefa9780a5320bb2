// The failures grouped by cause. Python computes the groups; a cause keeps its id when their order changes.

const VISIBLE_CAUSE_COUNT = 5;
const SUSPECT_EXPLANATION = "Every agent fails this task in the same way. Check the task before the agents.";

const getCauseByTrialId = cacheByPageData(
  () => new Map(pageData.causes.flatMap((cause) => cause.trials.map((trialId) => [trialId, cause]))),
);
const getSuspectTasks = cacheByPageData(() => new Set(pageData.suspect_tasks));
const formatCause = ({ source, difference }) => (difference ? `${source}: ${difference}` : source);

const renderSuspectMark = (row) =>
  getSuspectTasks().has(row.key) && buildNode("span.mark.suspect", { title: SUSPECT_EXPLANATION }, "Suspect");

/** Render the groups, unless each has one trial. `selectGroup(name, value)` filters the task table. */
function renderCausesCard(selectGroup) {
  const { causes, suspect_tasks: suspectTasks } = pageData;
  if (!(causes[0]?.trials.length > 1)) return null;
  const failureCount = getCauseByTrialId().size;

  function renderRow(cause) {
    const trialCount = cause.trials.length;
    const agentCounts = cause.agent_counts.map((entry) => entry.join(" ")).join(" · ");
    const title = [buildNode("code", cause.source), " ", buildNode("b", cause.difference)];
    const width = formatExactPercent(trialCount / failureCount);
    const share = buildNode(`.${cause.status}`, { style: { width } });
    return buildNode(
      "tr",
      { onclick: () => hasTextSelection() || selectGroup("cause", cause.id) },
      buildNode("td.numeric", buildNode("b", formatNumber(trialCount)), buildNode(".bar", share)),
      buildNode("td", buildNode("button.link", title), buildNode(".reason", cause.example)),
      buildNode(
        "td",
        formatCount(cause.task_count, "task"),
        isMultiAgentRun() && buildNode(".subtitle", { title: agentCounts }, agentCounts),
      ),
    );
  }

  const suspectButton =
    suspectTasks.length > 0 &&
    buildNode(
      "button.link",
      { title: SUSPECT_EXPLANATION, onclick: () => selectGroup("outcome", "suspect") },
      formatCount(suspectTasks.length, "suspect task"),
    );
  return renderCard(
    "causes",
    "Failures by cause",
    [suspectButton, `${formatCount(failureCount, "trial")}, ${formatCount(causes.length, "cause")}`],
    renderTable("list.causes", null, causes, renderRow, VISIBLE_CAUSE_COUNT),
  );
}

/** Render a link to the other trials with the cause of `trialId`, if there are any. */
function renderCauseLink(trialId) {
  const cause = getCauseByTrialId().get(trialId);
  if (!(cause?.trials.length > 1)) return null;
  const label = `${formatCause(cause)} (${formatCount(cause.trials.length, "trial")})`;
  return buildNode("a", { href: buildFragment({ cause: cause.id }) }, label);
}
