// DOM helpers, formatters and shared components. Strings enter the DOM only as text nodes, never as markup.

const CONTROL_CHARACTERS = /\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

/** Replace the characters of `text` that could hide or reorder adjacent text with escape sequences. */
function escapeControlCharacters(text) {
  return text.replace(CONTROL_CHARACTERS, (character) => {
    const hexCode = character.charCodeAt(0).toString(16);
    return hexCode.length > 2 ? `\\u${hexCode}` : `\\x${hexCode.padStart(2, "0")}`;
  });
}

/**
 * Create an element, as in `buildNode("a.button", { href }, "text", node, [moreChildren])`.
 * `selector` is a tag (default: div) followed by classes. A plain object as the first child sets attributes.
 */
function buildNode(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = ["svg", "polyline"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name === "style") Object.assign(node.style, value);
      else if (name.startsWith("on")) node[name] = value;
      else if (isPresent(value)) node.setAttribute(name, escapeControlCharacters(String(value)));
    }
  }
  return setChildren(node, children);
}

/** Replace the children of `node`. Arrays are flattened; null, undefined, false and "" are skipped. */
function setChildren(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity).filter(isPresent)) {
    node.append(child instanceof Node ? child : escapeControlCharacters(String(child)));
  }
  return node;
}

const isPresent = (value) => value != null && value !== false && value !== "";
const findNode = (selector) => document.querySelector(selector);
const hasTextSelection = () => String(getSelection()) !== "";

/** Wrap `computeValue` so that it runs once for each `pageData`, which a run in progress replaces. */
function cacheByPageData(computeValue) {
  const cache = new WeakMap();
  return () => cache.get(pageData) ?? cache.set(pageData, computeValue()).get(pageData);
}

// Number and date formatting

const MISSING_VALUE = "–";
const STANDARD_NUMBER_FORMAT = new Intl.NumberFormat("en-US");
const COMPACT_NUMBER_FORMAT = new Intl.NumberFormat("en-US", { notation: "compact" });
const formatNumber = (value) => STANDARD_NUMBER_FORMAT.format(value);
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalizeString = (text) => text[0].toUpperCase() + text.slice(1);
const formatExactPercent = (fraction) => `${100 * fraction}%`;
const formatInterval = (interval) =>
  interval && `${formatPercent(interval[0])} to ${formatPercent(interval[1])}`;
const formatTimestamp = (isoTimestamp) =>
  new Date(isoTimestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Format token counts as "input / output". Return null if no token was used. */
function formatTokens(inputTokens, outputTokens) {
  const hasUsage = inputTokens + outputTokens > 0;
  if (!hasUsage) return null;
  return `${COMPACT_NUMBER_FORMAT.format(inputTokens)} / ${COMPACT_NUMBER_FORMAT.format(outputTokens)}`;
}

function formatCost(costUsd) {
  if (costUsd == null) return MISSING_VALUE;
  return `$${costUsd.toFixed(costUsd && costUsd < 1 ? 4 : 2)}`;
}

/** Format `fraction` as a percentage, never rounding up to 100% or down to 0%. */
function formatPercent(fraction) {
  if (fraction == null) return MISSING_VALUE;
  if (fraction <= 0 || fraction >= 1) return formatExactPercent(fraction);
  return `${Math.min(99.9, Math.max(0.1, 100 * fraction)).toFixed(1)}%`;
}

function formatDuration(durationMs) {
  if (durationMs == null) return MISSING_VALUE;
  if (durationMs < 1) return "<1 ms";
  if (durationMs < 999.5) return `${Math.round(durationMs)} ms`;
  const seconds = Math.round(durationMs / 1000);
  if (seconds < 60) return `${(durationMs / 1000).toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

function formatSize(byteCount) {
  if (byteCount < 1024) return `${byteCount} B`;
  if (byteCount < 1024 ** 2) return `${(byteCount / 1024).toFixed(1)} KB`;
  return `${(byteCount / 1024 ** 2).toFixed(1)} MB`;
}

// Routing. The route is stored in the URL fragment, so that Back works and every view has a URL.

const parseRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const buildFragment = (route) =>
  `#${new URLSearchParams(Object.entries(route).filter(([, value]) => isPresent(value)))}`;

/** Navigate to `fragment`, unless it is undefined. */
function navigateToFragment(fragment) {
  if (fragment) location.hash = fragment;
}

// Decoding

const decodeUtf8 = (bytes) => new TextDecoder().decode(bytes);
const decodeBase64 = (encoded) =>
  Uint8Array.fromBase64?.(encoded) ?? Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));

// Shared components

const STATUS_SYMBOLS = {
  failed: "✕",
  error: "!",
  running: "▸",
  cancelled: "–",
  skipped: "–",
  passed: "✓",
  pending: "·",
};
/** All statuses, in display order: most severe first. */
const STATUSES = Object.keys(STATUS_SYMBOLS);
/** Labels for how a task's result differs from the baseline. */
const MARK_LABELS = {
  regressed: "↓ Regressed",
  flaky: "Flaky",
  fixed: "↑ Fixed",
  changed: "Changed",
  new: "New",
  gone: "Gone",
};

const renderStatusIcon = (status) =>
  buildNode(`span.status-icon.${status}`, { role: "img", "aria-label": status }, STATUS_SYMBOLS[status]);
const renderStatusBadge = (status) => buildNode(`span.badge.${status}`, capitalizeString(status));
const renderMark = (mark) => mark in MARK_LABELS && buildNode(`span.mark.${mark}`, MARK_LABELS[mark]);
const renderNote = (...children) => buildNode("p.note", children);

/** Render a colored square for `status`. It is a link if `attributes` has an href. */
function renderStatusSquare(status, attributes) {
  const tag = attributes.href ? "a" : "span";
  return buildNode(`${tag}.square.${status ?? "absent"}`, attributes, STATUS_SYMBOLS[status]);
}

function renderCard(id, title, aside, ...body) {
  return buildNode(
    "section.card",
    { id },
    buildNode("header", buildNode("h2", title), buildNode(".aside", aside)),
    body,
  );
}

/** Render `entries`, an array of [label, value], as a description list. Entries with no value are skipped. */
function renderDescriptionList(className, entries) {
  const items = entries
    .filter(([, value]) => isPresent(value) && value !== MISSING_VALUE)
    .map(([label, value]) => buildNode("div", buildNode("dt", label), buildNode("dd", value)));
  return items.length > 0 && buildNode(`dl.${className}`, items);
}

/** Render a details element that calls `renderBody` when first opened. Its `expand` method opens it. */
function renderCollapsible(classSelector, summary, renderBody, isOpen = false) {
  const node = buildNode(`details${classSelector}`, buildNode("summary", summary));
  node.expand = () => {
    if (node.children.length === 1) node.append(buildNode(".body", renderBody()));
    node.open = true;
  };
  node.ontoggle = () => {
    if (node.open) node.expand();
  };
  if (isOpen) node.expand();
  return node;
}

/** Append the first `pageSize` of `items` to `parent`, and return a button that appends the next page. */
function paginateItems(parent, items, renderItem, pageSize = 100) {
  let offset = 0;
  const button = buildNode("button.show-more", { onclick: appendPage });
  function appendPage() {
    const pageItems = items.slice(offset, offset + pageSize);
    parent.append(...pageItems.map((item, index) => renderItem(item, offset + index)));
    offset += pageSize;
    button.hidden = offset >= items.length;
    button.textContent = `Show more (${formatNumber(items.length - offset)} remaining)`;
  }
  appendPage();
  return button;
}

function renderList(selector, items, renderItem) {
  const parent = buildNode(selector);
  return [parent, paginateItems(parent, items, renderItem)];
}

/** Render a paginated table. `headers` is an array of labels or th elements, or null for no header row. */
function renderTable(className, headers, items, renderRow, pageSize) {
  const renderHeader = (header) => (header instanceof Node ? header : buildNode("th", header));
  const head = headers && buildNode("thead", buildNode("tr", headers.filter(isPresent).map(renderHeader)));
  const body = buildNode("tbody");
  return [
    buildNode(`.scroll.${className}`, buildNode("table", head, body)),
    paginateItems(body, items, renderRow, pageSize),
  ];
}

/** Render `tabs`, an array of [label, renderContent], with the first selected. Return [tabBar, panel]. */
function renderTabs(tabs) {
  const panel = buildNode(".panel");
  const buttons = tabs.map(([label], index) =>
    buildNode("button", { onclick: () => selectTab(index) }, label),
  );
  async function selectTab(selectedIndex) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === selectedIndex));
    // Each selection has its own container, so that a slow tab cannot overwrite a later selection.
    const container = buildNode("div");
    setChildren(panel, container);
    const [, renderContent] = tabs[selectedIndex];
    try {
      setChildren(container, await renderContent());
    } catch (error) {
      setChildren(container, renderNote(`Cannot render this tab: ${error.message}.`));
    }
  }
  selectTab(0);
  return [buildNode(".tabs", buttons), panel];
}

function renderCopyableCode(text) {
  const code = buildNode("code", text);
  async function copyToClipboard({ target }) {
    getSelection().selectAllChildren(code);
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  }
  return buildNode(".copyable", code, buildNode("button", { onclick: copyToClipboard }, "Copy"));
}

/** Render `counts`, the number of tasks by status, as a stacked bar with a legend. */
function renderOutcomeBar(counts) {
  const barOrder = ["passed", "skipped", "cancelled", "error", "failed", "running", "pending"];
  const statuses = barOrder.filter((status) => counts[status]);
  const formatLabel = (status) => `${formatNumber(counts[status])} ${status}`;
  const segments = statuses.map((status) =>
    buildNode(`.${status}`, { title: formatLabel(status), style: { flexGrow: counts[status] } }),
  );
  const legendItems = statuses.map((status) => buildNode(`span.${status}`, formatLabel(status)));
  return buildNode(".outcomes", buildNode(".bar", segments), buildNode(".legend", legendItems));
}

/** Render `passRate` and its confidence `interval` on an axis from 0 to 100%. */
function renderRateBar(passRate, interval) {
  if (passRate == null) return buildNode("span.muted", "not graded");
  const [lowerBound, upperBound] = interval ?? [passRate, passRate];
  const rangeStyle = { left: formatExactPercent(lowerBound), right: formatExactPercent(1 - upperBound) };
  return buildNode(
    ".rate",
    buildNode("b", formatPercent(passRate)),
    buildNode(
      ".track",
      buildNode(".range", { style: rangeStyle }),
      buildNode(".dot", { style: { left: formatExactPercent(passRate) } }),
    ),
    buildNode("span.muted", formatInterval(interval)),
  );
}
