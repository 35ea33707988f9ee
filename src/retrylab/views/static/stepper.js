// Steps through one run without a kernel. Used by the viewer and by the HTML report.

const KEYWORDS =
  "and as assert async await break class continue def del elif else except finally for from if " +
  "import in is lambda not or pass raise return try while with yield None True False";
const TOKENS = new RegExp(
  `(#.*)|("(?:\\\\.|[^"\\\\])*"|'(?:\\\\.|[^'\\\\])*')|\\b(${KEYWORDS.replaceAll(" ", "|")})\\b`,
);

function highlightSyntax(line) {
  const tokenClasses = [null, "rl-comment", "rl-string", "rl-keyword"];
  return line
    .split(TOKENS)
    .map((text, n) =>
      text && n % 4 ? createElement(`span.${tokenClasses[n % 4]}`, {}, text) : text,
    );
}

function formatDuration(seconds) {
  for (const [size, unit] of [
    [86400, "days"],
    [3600, "h"],
    [60, "min"],
  ]) {
    if (seconds >= 2 * size - 0.5) return `${+(seconds / size).toFixed(1)} ${unit}`;
  }
  return `${+seconds.toFixed(seconds < 10 ? 3 : 1)} s`;
}

function renderSection(title, aside, ...body) {
  return createElement(
    ".rl-section",
    {},
    createElement(".rl-title", {}, title, createElement("span", {}, aside)),
    body,
  );
}

const renderPlaceholder = (text) => createElement(".rl-none", {}, text);

function renderCodeSection(run, row) {
  const code = run.code[row.code];
  if (!code)
    return renderSection("Your code", "", renderPlaceholder("No line of yours took this step."));
  const lines = code.lines.map((line, n) => {
    const text = line.trimStart();
    const indent = `${(line.length - text.length) / 2 + 2}ch`;
    return createElement(
      code.first + n === code.line ? ".rl-line.rl-here" : ".rl-line",
      {},
      createElement("span", {}, code.first + n),
      createElement("span", { style: { paddingLeft: indent } }, highlightSyntax(text)),
    );
  });
  return renderSection(
    row.codeTitle,
    `${code.file}, line ${code.line}`,
    lines.length > 0 && createElement(".rl-code", {}, lines),
  );
}

function renderKeyEntry(entry, row) {
  const ttlSeconds = entry.expires === null ? Infinity : entry.expires - row.time;
  const isExpired = ttlSeconds < 0;
  const expiry = isExpired
    ? `expired ${formatDuration(-ttlSeconds)} ago`
    : `${formatDuration(ttlSeconds)} left`;
  const remainingFraction = ttlSeconds / (entry.expires - entry.written || 1);
  return createElement(
    ".rl-entry.rl-key",
    { "data-new": entry.position === row.position, "data-gone": isExpired },
    createElement(
      ".rl-name",
      {},
      createElement("b", {}, entry.key),
      createElement("span", {}, ttlSeconds === Infinity ? "no expiry" : expiry),
    ),
    createElement(
      ".rl-value",
      {},
      entry.type !== "string" && createElement("i", {}, `${entry.type} `),
      entry.value || '""',
    ),
    !isExpired &&
      ttlSeconds < Infinity &&
      createElement(
        ".rl-left",
        {},
        createElement("", { style: { width: `${100 * remainingFraction}%` } }),
      ),
  );
}

function renderRedisSection(run, row) {
  const entries = row.keys
    .map((index) => run.keys[index])
    .sort((a, b) => a.key.localeCompare(b.key));
  const unexpiredEntries = entries.filter(
    (entry) => entry.expires === null || entry.expires >= row.time,
  );
  return renderSection(
    "Redis holds",
    row.moreKeys
      ? `the ${entries.length} last written`
      : formatCount(unexpiredEntries.length, "key"),
    entries.length
      ? entries.map((entry) => renderKeyEntry(entry, row))
      : renderPlaceholder("Nothing."),
  );
}

function renderTableRow({ values, change, by, new: isNew }) {
  const symbol = { insert: "+", delete: "−" }[change] ?? (isNew ? "+" : "");
  const title = by && `Pending ${change} by ${by}`;
  return createElement(
    "tr",
    { "data-new": isNew, "data-change": change, "data-pending": Boolean(by), title: title || null },
    createElement("td.rl-change", {}, symbol),
    values.map((value) => createElement("td", {}, value)),
    createElement("td.rl-change", {}, by && `pending, ${by}`),
  );
}

function renderTable({ name, columns, count, rows, moreRows }) {
  const summary = count === null ? "locked, or over 500 rows" : formatCount(count, "committed row");
  const headers = ["", ...columns, ""].map((column) => createElement("th", {}, column));
  return createElement(
    ".rl-entry.rl-table",
    { "data-new": rows.some((row) => row.new) },
    createElement(".rl-name", {}, createElement("b", {}, name), createElement("span", {}, summary)),
    rows.length > 0 &&
      createElement("table", {}, createElement("tr", {}, headers), rows.map(renderTableRow)),
    moreRows > 0 && renderPlaceholder(`${formatCount(moreRows, "more row")}.`),
  );
}

function renderDatabaseSection({ lane, recorded, tables, moreTables, unknownWriters }) {
  return renderSection(
    "SQL tables",
    lane === "sql" ? "" : lane,
    !recorded && renderPlaceholder("Not recorded at this step."),
    unknownWriters.map((writer) => renderPlaceholder(`Pending rows of ${writer} are not shown.`)),
    tables.map(renderTable),
    moreTables > 0 && renderPlaceholder(`${formatCount(moreTables, "more table")}.`),
  );
}

function renderEffectsSection(run, row) {
  const entries = row.effects
    .map((index) => run.effects[index])
    .map((effect) =>
      createElement(
        ".rl-entry.rl-effect",
        { "data-new": effect.position === row.position, "data-broke": effect.broke },
        createElement(
          ".rl-name",
          {},
          createElement("b", {}, `◆ ${effect.name}`),
          createElement("span", {}, effect.by),
        ),
        effect.detail && createElement(".rl-value", {}, effect.detail),
      ),
    );
  return renderSection(
    "Effects so far",
    String(entries.length + row.moreEffects),
    row.moreEffects > 0 &&
      renderPlaceholder(`${formatCount(row.moreEffects, "earlier effect")}, then:`),
    entries.length ? entries : renderPlaceholder("None yet."),
  );
}

function formatRowLabel({ clock, says, broke }) {
  const parts = [
    clock,
    says.who,
    says.what,
    says.detail,
    says.remark,
    broke && "the rule broke here",
  ];
  return parts.filter(Boolean).join(", ");
}

class Stepper {
  /** Calls `hooks.onStep()` on each step, and `hooks.onActivate(index, x)` on a click or Enter. */
  constructor(hooks = {}) {
    this.hooks = hooks;
    const createButton = (icon, label, onclick) =>
      createElement("button.rl-step", { "aria-label": label, title: label, onclick }, icon);
    this.back = createButton("◀", "Step back", () => this.stepTo(this.selectedIndex - 1));
    this.forward = createButton("▶", "Step forward", () => this.stepTo(this.selectedIndex + 1));
    this.slider = createElement("input", {
      type: "range",
      min: 0,
      "aria-label": "Step",
      oninput: () => this.stepTo(+this.slider.value),
    });
    this.counter = createElement("span.rl-counter");
    this.header = createElement(".rl-heads", { "aria-hidden": "true" });
    this.canvas = createElement(".rl-sheet");
    this.content = createElement(".rl-paper", {}, this.header, this.canvas);
    this.scroller = createElement(".rl-scroller", { tabindex: -1 }, this.content);
    this.scroller.onscroll = () =>
      this.header.toggleAttribute("data-scrolled", this.scroller.scrollTop > 2);
    this.details = createElement(".rl-moment");
    this.side = createElement(".rl-side", {}, this.details);
    const bar = createElement(".rl-bar", {}, this.back, this.forward, this.slider, this.counter);
    this.main = createElement(".rl-main", {}, this.scroller, bar);
    this.node = createElement(".rl-stage", {}, this.main, this.side);
  }

  /** Display `run`. `run.svg` is trusted, because retrylab escaped its text when rendering it. */
  showRun(run) {
    this.run = run;
    const svg = new DOMParser().parseFromString(run.svg, "image/svg+xml").documentElement;
    svg.setAttribute("aria-label", svg.querySelector("title").textContent);
    svg.querySelector("title").remove();
    svg.querySelector("rect").remove(); // The background and border of the static image.
    for (const size of ["width", "height"]) svg.removeAttribute(size);
    const headerSvg = svg.cloneNode();
    headerSvg.setAttribute("viewBox", `0 0 ${run.width} ${run.head - 4}`);
    headerSvg.append(...svg.querySelectorAll(".heading"));
    svg.setAttribute("viewBox", `0 ${run.head - 4} ${run.width} ${run.height - run.head + 4}`);
    this.content.style.minWidth = `${run.narrowest}px`;
    this.content.style.maxWidth = `${run.width * 1.15}px`;
    this.rows = run.rows.map((row, index) =>
      createElement("button.rl-row", {
        style: this.getOverlayStyle(0, row.top, run.width, row.bottom - row.top),
        tabindex: -1,
        "aria-label": formatRowLabel(row),
        "data-broke": row.broke,
        onclick: (event) => this.handleClick(index, event),
        onkeydown: (event) => this.handleKeyDown(event),
      }),
    );
    this.overlay = createElement(".rl-future", { hidden: true });
    setChildren(this.header, headerSvg);
    setChildren(this.canvas, svg, this.overlay, this.rows);
    this.slider.max = run.rows.length - 1;
    this.selectRow(run.opening);
  }

  /** Convert a rectangle in SVG coordinates to the CSS position of an overlay element. */
  getOverlayStyle(left, top, width, height) {
    const { run } = this;
    const toHeightPercent = (pixels) => `${(100 * pixels) / (run.height - run.head + 4)}%`;
    const toWidthPercent = (pixels) => `${(100 * pixels) / run.width}%`;
    return {
      left: toWidthPercent(left),
      top: toHeightPercent(top - run.head + 4),
      width: toWidthPercent(width),
      height: toHeightPercent(height),
    };
  }

  selectRow(index) {
    const { run } = this;
    this.selectedIndex = Math.max(0, Math.min(index, run.rows.length - 1));
    const row = run.rows[this.selectedIndex];
    this.node.toggleAttribute("data-empty", !row);
    if (!row) return setChildren(this.canvas, renderPlaceholder("Nothing happened in this run."));
    this.rows.forEach((button, n) => {
      button.tabIndex = n === this.selectedIndex ? 0 : -1;
      button.setAttribute("aria-current", n === this.selectedIndex);
    });
    this.slider.value = this.selectedIndex;
    this.back.setAttribute("aria-disabled", this.selectedIndex === 0);
    this.forward.setAttribute("aria-disabled", this.selectedIndex === run.rows.length - 1);
    setChildren(this.counter, `${this.selectedIndex + 1} of ${run.rows.length}`);
    this.overlay.style.top = this.getOverlayStyle(0, row.bottom, 0, 0).top;
    const { who, what, detail, remark } = row.says;
    const says = createElement(
      ".rl-section.rl-says",
      {},
      createElement(
        ".rl-title",
        {},
        who || "The scenario",
        createElement("span", {}, `at ${row.clock}`),
      ),
      createElement(
        "",
        {},
        createElement("b", {}, what),
        detail && createElement("span", {}, ` ${detail}`),
      ),
      remark && createElement(".rl-remark", {}, remark),
      row.broke && createElement(".rl-broke", {}, "The rule broke here."),
    );
    setChildren(
      this.details,
      createElement("", {}, says, renderCodeSection(run, row)),
      createElement(
        "",
        {},
        run.redis && renderRedisSection(run, row),
        // A report from an earlier version has no `databases`.
        row.databases?.map((index) => renderDatabaseSection(run.databases[index])),
        (run.effects.length > 0 || !run.databases?.length) && renderEffectsSection(run, row),
      ),
    );
    this.scrollToSelectedRow();
  }

  /** Scroll to the selected row and to its source line, without scrolling the page. */
  scrollToSelectedRow() {
    const line = this.details.querySelector(".rl-here")?.getBoundingClientRect();
    const detailsBottom = this.details.getBoundingClientRect().bottom;
    if (line) this.details.scrollTop += Math.max(0, line.bottom + 8 - detailsBottom);
    const row = this.rows[this.selectedIndex]?.getBoundingClientRect();
    if (!row) return;
    const { top, bottom } = this.scroller.getBoundingClientRect();
    const above = row.top - top - this.header.offsetHeight - 24;
    const below = row.bottom - bottom + 40;
    this.scroller.scrollTop += above < 0 ? above : Math.max(0, below);
  }

  /** Select the row at `index`, and show the rows after it in greyscale. */
  stepTo(index) {
    this.overlay.hidden = false;
    this.selectRow(index);
    this.hooks.onStep?.();
  }

  focus() {
    this.rows[this.selectedIndex]?.focus({ preventScroll: true });
  }

  handleClick(index, event) {
    this.overlay.hidden = true;
    this.selectRow(index);
    this.hooks.onActivate?.(index, event.detail ? event.clientX : null);
  }

  handleKeyDown(event) {
    const { selectedIndex } = this;
    const last = this.rows.length - 1;
    const targetByKey = {
      ArrowUp: selectedIndex - 1,
      ArrowLeft: selectedIndex - 1,
      ArrowDown: selectedIndex + 1,
      ArrowRight: selectedIndex + 1,
      Home: 0,
      End: last,
    };
    if (!(event.key in targetByKey)) return;
    event.preventDefault();
    this.stepTo(targetByKey[event.key]);
    this.focus();
  }
}
