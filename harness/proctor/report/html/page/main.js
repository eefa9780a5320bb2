// Entry point: loads the data, and renders the view that the URL fragment selects.

let pageData;
/** Whether the page comes from `proctor view`, which also serves the data of each trial. */
let isServed = false;
/** The current view's keyboard handlers, by key. */
let activeShortcuts = {};
/** Identifies the latest navigation, so that a slow view cannot replace a later one. */
let latestNavigationId = 0;
const scrollOffsetByFragment = new Map();

function decodePayload(payload) {
  const stream = new Blob([decodeBase64(payload)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

async function fetchJson(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error(`Cannot fetch ${url}: proctor view is no longer running.`);
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Load a part (a batch of trials) from the page, or else from a script file: a file: URL cannot use fetch. */
async function loadPart(partIndex) {
  const inlineBlock = document.getElementById(`part-${partIndex}`);
  if (inlineBlock) return decodePayload(inlineBlock.textContent);
  const src = `report/part-${partIndex}.js`;
  const script = buildNode("script", { src });
  await new Promise((resolve) => {
    script.onload = resolve;
    script.onerror = resolve;
    document.head.append(script);
  });
  script.remove();
  if (!script.payload) {
    throw new Error(`Cannot load ${src}. Keep the report/ directory next to this page.`);
  }
  return decodePayload(script.payload);
}

/** Build the view for `route`. A view is {title, body, breadcrumbs?, actions?, shortcuts?}. */
async function buildView(route) {
  if (pageData.kind === "run") return route.task ? buildTrialView(route) : buildRunView(route);
  return route.suite ? buildSuiteView(route) : buildHistoryView();
}

function buildErrorView(error) {
  return {
    title: "Not found",
    body: buildNode(
      ".banner.error",
      buildNode("b", error.message),
      buildNode("a", { href: "#" }, "Back to the overview"),
    ),
  };
}

function mountView({ title, body, breadcrumbs = [], actions, shortcuts = {} }) {
  activeShortcuts = shortcuts;
  document.title = `${escapeControlCharacters(title)} · Proctor`;
  setChildren(findNode("#breadcrumbs"), buildNode("b.brand", "Proctor"), breadcrumbs);
  setChildren(findNode("#actions"), actions);
  setChildren(findNode("main"), body);
}

async function renderCurrentRoute() {
  const route = parseRoute();
  const navigationId = ++latestNavigationId;
  const view = await buildView(route).catch(buildErrorView);
  if (navigationId !== latestNavigationId) return;
  mountView(view);
  const savedScrollOffset = scrollOffsetByFragment.get(location.hash);
  scrollTo(0, route.task ? 0 : (savedScrollOffset ?? 0));
  if (route.cause && savedScrollOffset == null) findNode("#tasks")?.scrollIntoView();
}

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select, textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const handler = activeShortcuts[event.key];
  if (!handler) return;
  event.preventDefault();
  handler();
}

async function initializePage() {
  pageData = await decodePayload(findNode("#data").textContent);
  isServed = Boolean(pageData.served);
  history.scrollRestoration = "manual";
  addEventListener("hashchange", ({ oldURL }) => {
    scrollOffsetByFragment.set(new URL(oldURL).hash, scrollY);
    renderCurrentRoute();
  });
  addEventListener("keydown", handleKeyDown);
  renderCurrentRoute();
  pollRunProgress();
}

initializePage();
