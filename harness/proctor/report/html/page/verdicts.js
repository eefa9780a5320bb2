// Reviewers' verdicts and notes: the form and the list in the trial view, and the summary in the run view.

const VERDICT_LABELS = { pass: "Should pass", fail: "Should fail" };
const REVIEWS_PAGE_SIZE = 10;
/** The notes that are typed but not submitted, by trial. They outlive a change of view. */
const draftNoteByTrial = new Map();

const formatTrialKey = ({ agent, suite, task, attempt }) => JSON.stringify([agent, suite, task, attempt]);
const findTrialReviews = (trial) =>
  pageData.reviews.trials.find((entry) => formatTrialKey(entry) === formatTrialKey(trial));
const findOwnReview = (trial) =>
  findTrialReviews(trial)?.reviews.find(({ reviewer }) => reviewer === pageData.reviewer);
const renderVerdictBadge = (verdict) =>
  verdict && buildNode(`span.badge.${verdict === "pass" ? "passed" : "failed"}`, VERDICT_LABELS[verdict]);
const renderDisputeMark = (entry) => entry?.disputed && buildNode("span.mark.changed", "Disputed");

function renderReview({ reviewer, reviewed_at: reviewedAt, verdict, note }) {
  const timestamp = buildNode("span.muted", formatTimestamp(reviewedAt));
  return buildNode(
    ".review",
    buildNode(".inline", buildNode("b", reviewer), renderVerdictBadge(verdict), timestamp),
    note && buildNode(".prose", note),
  );
}

/** Render the reviews of `trial`, with a form if a server can store one. */
function renderReviewCard(trial) {
  if (!isServed && !findTrialReviews(trial)) return null;
  const disputeMark = buildNode("span");
  const list = buildNode("div");
  function refreshReviews() {
    const entry = findTrialReviews(trial);
    setChildren(disputeMark, renderDisputeMark(entry));
    setChildren(list, entry?.reviews.map(renderReview));
  }
  refreshReviews();
  return renderCard("review", "Review", disputeMark, list, isServed && renderReviewForm(trial, refreshReviews));
}

/** Store `review` ({verdict, note, saves_trial}) for `trial`, and return the server's response. */
async function postReview(trial, review) {
  const agentIndex = pageData.agents.findIndex(({ name }) => name === trial.agent);
  const taskIndex = pageData.tasks.findIndex(({ key }) => key === `${trial.suite}/${trial.task}`);
  const response = await fetchJson(`review/${agentIndex}-${taskIndex}-${trial.attempt}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...review, started_at: trial.started_at }),
  });
  pageData.reviews = response.reviews;
  return response;
}

function renderReviewForm(trial, refreshReviews) {
  const trialKey = formatTrialKey(trial);
  const getOwnVerdict = () => findOwnReview(trial)?.verdict ?? null;
  const message = buildNode(".review-message", { role: "status" });
  const noteInput = buildNode("textarea", {
    rows: 2,
    maxlength: pageData.reviews.max_note_chars,
    placeholder: `Note by ${pageData.reviewer}`,
    "aria-label": "Note",
    oninput() {
      draftNoteByTrial.set(trialKey, noteInput.value);
      setChildren(message);
    },
  });
  noteInput.value = draftNoteByTrial.get(trialKey) ?? findOwnReview(trial)?.note ?? "";

  // Submissions are sequential, so that each one reads the verdict that the previous one stored.
  let lastSubmission = Promise.resolve();
  const buildHandler = (getVerdict, savesTrial) => () => {
    lastSubmission = lastSubmission.then(() => submitReview(getVerdict(), savesTrial));
  };
  const verdictButtons = Object.entries(VERDICT_LABELS).map(([verdict, label]) => {
    const onclick = buildHandler(() => (getOwnVerdict() === verdict ? null : verdict), false);
    return buildNode("button", { value: verdict, onclick }, label);
  });
  const noteButton = buildNode("button", { onclick: buildHandler(getOwnVerdict, false) }, "Save note");
  const taskButton = buildNode(
    "button",
    { onclick: buildHandler(getOwnVerdict, true), title: "proctor check will require this verdict" },
    "Save into task",
  );

  function refreshButtons() {
    for (const button of verdictButtons) button.setAttribute("aria-pressed", button.value === getOwnVerdict());
    taskButton.disabled = !getOwnVerdict();
  }

  async function submitReview(verdict, savesTrial) {
    const note = noteInput.value;
    try {
      const response = await postReview(trial, { verdict, note: note.toWellFormed(), saves_trial: savesTrial });
      if (draftNoteByTrial.get(trialKey) === note) draftNoteByTrial.delete(trialKey);
      refreshReviews();
      refreshButtons();
      if (response.save_error) throw new Error(`Not saved into the task: ${response.save_error}`);
      const savedMessage = response.saved_path && `Saved as a trial that must ${verdict}: ${response.saved_path}`;
      setChildren(message, savedMessage ?? "Saved.");
    } catch (error) {
      setChildren(message, buildNode("span.failed", error.message));
    }
  }

  refreshButtons();
  const buttons = buildNode(".inline", buildNode(".tabs", verdictButtons), noteButton, taskButton);
  return buildNode(".body.review-form", noteInput, buttons, message);
}

function renderReviewedTrialRow(entry) {
  const { agent, attempt, status, verdict, reviews } = entry;
  const taskKey = `${entry.suite}/${entry.task}`;
  const notes = reviews.map(({ reviewer, note }) => (note ? `${reviewer}: ${note}` : reviewer));
  return buildNode(
    "tr",
    buildNode(
      "td",
      buildNode("a.name", { href: buildFragment({ task: taskKey, agent, attempt }) }, taskKey),
      buildNode(".subtitle", `${agent} · attempt ${attempt}`),
    ),
    buildNode("td", renderStatusBadge(status)),
    buildNode("td", buildNode(".inline", renderVerdictBadge(verdict), renderDisputeMark(entry))),
    buildNode("td", buildNode(".reason", notes.join(" · "))),
  );
}

/** Render the agreement with reviewers and the reviewed trials, or nothing if there is no review. */
function renderReviewSummaryCard() {
  const { summary, trials } = pageData.reviews;
  if (!summary.length && !trials.length) return null;
  const disputedCount = trials.filter(({ disputed }) => disputed).length;
  const sentences = summary.map((sentence) => buildNode("div", sentence));
  const headers = ["Trial", "Status", "Verdict", "Notes"];
  return renderCard(
    "reviews",
    "Reviews",
    `${formatCount(trials.length, "trial")}, ${formatNumber(disputedCount)} disputed`,
    sentences.length > 0 && buildNode(".body", sentences),
    renderTable("list.reviewed", headers, trials, renderReviewedTrialRow, REVIEWS_PAGE_SIZE),
  );
}
