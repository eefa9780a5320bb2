// A run in progress: its progress card, and the polling that refreshes a view without disturbing the reader.

const MIN_POLL_INTERVAL_MS = 1500;
/** The poll interval as a multiple of the response time, which limits the server's share of one CPU core. */
const POLL_INTERVAL_FACTOR = 20;
const MAX_LISTED_RUNNING_TRIALS = 24;
const CONTROL_SELECTOR = "a[href], button, input, select, summary, textarea";
/** The number of times that each "Show more" button was clicked. */
const clickCountByButton = new WeakMap();

function renderRunningTrial([agent, taskKey, attempt, elapsedMs]) {
  const label = isMultiAgentRun() ? `${taskKey} · ${agent}` : taskKey;
  const elapsedLabel = elapsedMs < 1000 ? "<1 s" : formatDuration(elapsedMs);
  return buildNode("li", buildNode("b", label), buildNode("span.muted", `#${attempt} · ${elapsedLabel}`));
}

/** Render the progress of the run, or nothing if it has ended. A view with #progress refreshes itself. */
function renderProgressCard() {
  if (!pageData.progress) return null;
  const { counts, running } = pageData.progress;
  const totalCount = Object.values(counts).reduce((total, count) => total + count, 0);
  const finishedCount = totalCount - (counts.running ?? 0) - (counts.pending ?? 0);
  const items = running.slice(0, MAX_LISTED_RUNNING_TRIALS).map(renderRunningTrial);
  const omittedCount = running.length - items.length;
  const omittedItem = omittedCount > 0 && buildNode("li", `and ${formatNumber(omittedCount)} more`);
  return renderCard(
    "progress",
    "In progress",
    `${formatNumber(finishedCount)} of ${formatCount(totalCount, "trial")} finished`,
    buildNode(".body", renderOutcomeBar(counts), buildNode("ul.running-trials", items, omittedItem)),
  );
}

/** Return a map of the controls in the view, by a key that is stable when counts and row order change. */
function indexControls() {
  const controlByKey = new Map();
  const countByLabel = new Map();
  for (const control of findNode("main").querySelectorAll(CONTROL_SELECTOR)) {
    const name = control.getAttribute("href") || control.name || control.textContent.replace(/[-\d,.%]+/g, "");
    const label = [control.closest("[id]")?.id, control.tagName, name].join("\n");
    countByLabel.set(label, (countByLabel.get(label) ?? 0) + 1);
    controlByKey.set(`${label}\n${countByLabel.get(label)}`, control);
  }
  return controlByKey;
}

/** Record what the reader has expanded, focused and scrolled to. Return a function that restores it. */
function captureViewState() {
  const getTop = (node) => node.getBoundingClientRect().top;
  const entries = [...indexControls()];
  const disclosures = entries.filter(
    ([, control]) => control.matches('summary, [aria-pressed="true"]') || clickCountByButton.has(control),
  );
  const [focusedKey, focusedControl] = entries.find(([, control]) => control === document.activeElement) ?? [];
  const caret = [focusedControl?.selectionStart, focusedControl?.selectionEnd];
  const scrollOffset = scrollY;
  const visibleTops = entries
    .map(([key, control]) => [key, getTop(control)])
    .filter(([, top]) => scrollOffset > 0 && top > 0 && top < innerHeight);

  return () => {
    let controlByKey = indexControls();
    for (const [key, oldControl] of disclosures) {
      const control = controlByKey.get(key);
      if (control && restoreDisclosure(control, oldControl)) controlByKey = indexControls();
    }
    const control = controlByKey.get(focusedKey);
    control?.focus({ preventScroll: true });
    if (caret[0] != null) control?.setSelectionRange(...caret);
    // Rows are inserted and reordered, so the viewport follows the majority of what was visible.
    const shifts = visibleTops
      .filter(([key]) => controlByKey.has(key))
      .map(([key, top]) => getTop(controlByKey.get(key)) - top)
      .sort((left, right) => left - right);
    scrollTo(scrollX, shifts.length ? scrollY + shifts[Math.floor(shifts.length / 2)] : scrollOffset);
  };
}

/** Give `control` the state of `oldControl`. Return whether that changed the view. */
function restoreDisclosure(control, oldControl) {
  if (control.matches("summary")) {
    const details = control.parentNode;
    if (details.open === oldControl.parentNode.open) return false;
    if (details.open) details.open = false;
    else details.expand();
    return true;
  }
  if (control.matches('[aria-pressed="true"]')) return false;
  for (let count = clickCountByButton.get(oldControl) ?? 1; count > 0; count--) control.click();
  return true;
}

/** Whether replacing the view would clear selected text, close a menu or interrupt a click. */
const isReaderBusy = () => hasTextSelection() || Boolean(findNode("main :is(select:open, :active)"));

/** Render the current view again from `pageData`. Return false if that must wait for the reader. */
async function refreshView() {
  // Otherwise the task table would be rendered again when the index arrives, and lose the restored state.
  if (findNode("#progress") && parseRoute().q) await loadSearchIndex();
  if (!findNode("#progress")) return true;
  if (isReaderBusy()) return false;
  const navigationId = latestNavigationId;
  const view = await buildView(parseRoute()).catch(buildErrorView);
  if (navigationId !== latestNavigationId) return true;
  const restoreViewState = captureViewState();
  mountView(view);
  restoreViewState();
  return true;
}

async function fetchRunData() {
  const { reviews } = pageData;
  const newData = await fetchJson("data");
  // A review that was submitted during the request may be missing from its response.
  if (pageData.reviews !== reviews) newData.reviews = pageData.reviews;
  pageData = newData;
  cachedTaskRows = undefined;
}

/** Poll the server until the run has ended and the view shows that. */
async function pollRunProgress() {
  if (!pageData.progress) return;
  addEventListener("click", ({ target }) => {
    if (target.matches(".show-more")) clickCountByButton.set(target, (clickCountByButton.get(target) ?? 0) + 1);
  });
  let intervalMs = MIN_POLL_INTERVAL_MS;
  let previousDurationMs = 0;
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (document.hidden) continue;
    try {
      const startTimeMs = performance.now();
      if (pageData.progress) await fetchRunData();
      const isViewCurrent = await refreshView();
      if (isViewCurrent && !pageData.progress) return;
      // One slow response, as after a suspend, must not stop the refresh for minutes.
      const durationMs = performance.now() - startTimeMs;
      intervalMs = Math.max(MIN_POLL_INTERVAL_MS, POLL_INTERVAL_FACTOR * Math.min(durationMs, previousDurationMs));
      previousDurationMs = durationMs;
    } catch (error) {
      const label = findNode("#progress .aside");
      if (label) setChildren(label, `Not updating. ${error.message}`);
    }
  }
}
