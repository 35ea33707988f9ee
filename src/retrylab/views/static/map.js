// The fault map. The kernel computes it in batches, and each response triggers the next request.

const STATUS_LABELS = {
  broke: "broke",
  held: "held",
  "no verdict": "with no verdict",
  unreached: "never reached",
};

class FaultMap {
  constructor(state, sendRequest) {
    Object.assign(this, { state, sendRequest, stopped: false, requestId: null });
    this.summary = createElement("span");
    this.button = createElement("button.rl-button", { onclick: () => this.toggleStopped() });
    this.progress = createElement("progress");
    this.caption = createElement(".rl-none");
    this.table = createElement(".rl-map", {
      role: "grid",
      "aria-label": "Fault map",
      onkeydown: (event) => this.handleKeyDown(event),
    });
    this.hint = createElement(".rl-map-hint");
    const status = createElement(
      ".rl-map-status",
      { role: "status" },
      this.summary,
      this.progress,
      this.button,
    );
    const body = createElement(".rl-map-body", {}, this.table, this.caption);
    this.node = createElement(".rl-map-pane", { hidden: true }, status, body, this.hint);
  }

  /** The last map that the kernel sent, or null if it does not belong to the current run. */
  get map() {
    const map = this.state.get("map");
    return map.name === this.state.get("scene").map ? map : null;
  }

  get isIncomplete() {
    return !this.map?.steps || this.map.due > 0;
  }

  get isRunning() {
    return this.isIncomplete && !this.stopped && this.state.comm_live;
  }

  handleResponse() {
    const map = this.state.get("map");
    if (map.turn === this.requestId) this.requestId = null;
    if (map.paused || map.trouble) this.stopped = true;
    this.update();
  }

  toggleStopped() {
    this.stopped = !this.stopped;
    this.update();
  }

  update() {
    const name = this.state.get("scene").map;
    // A stopped map restarts automatically only when a different, uncomputed map is needed.
    if (name !== this.name && !this.map) this.stopped = false;
    this.name = name;
    if (this.node.hidden) return;
    if (this.isRunning && !this.requestId) {
      this.requestId = String(Math.random());
      this.state.send({ do: "map", turn: this.requestId });
    }
    this.draw();
  }

  draw() {
    const map = this.map?.steps ? this.map : null;
    const layoutKey =
      map && JSON.stringify([map.name, map.kinds, map.steps.map((step) => step.name)]);
    if (layoutKey !== this.layoutKey) this.buildTable(map);
    this.layoutKey = layoutKey;
    const { plan } = this.state.get("scene");
    const statusCounts = {};
    for (const [row, buttons] of this.cells.entries()) {
      for (const button of buttons.filter(Boolean)) {
        const { name, cells } = map.steps[row];
        const cell = (button.cell = cells[button.kind]);
        button.description = `${button.kind} at ${name}: ${cell?.words ?? "not run yet"}`;
        button.setAttribute("aria-label", button.description);
        button.setAttribute("aria-selected", cell?.plan === plan);
        if (!cell) continue;
        statusCounts[cell.ending] = (statusCounts[cell.ending] ?? 0) + 1;
        button.dataset.ending = cell.ending;
        if (!button.firstChild) button.append(cell.mark);
      }
    }
    const completedCount = Object.values(statusCounts).reduce((a, b) => a + b, 0);
    const totalCount = completedCount + (map?.due ?? 0);
    const statuses = Object.keys(STATUS_LABELS).filter((status) => statusCounts[status]);
    if (this.isRunning)
      setChildren(this.summary, map ? `Working: ${completedCount} of ${totalCount}` : "Working…");
    else if (!this.state.comm_live && !map)
      setChildren(this.summary, "The map needs a live kernel.");
    else if (this.isIncomplete)
      setChildren(
        this.summary,
        this.map?.trouble || "Stopped.",
        map && ` ${completedCount} of ${totalCount} were run.`,
      );
    else if (!totalCount) setChildren(this.summary, "No remaining step accepts a fault.");
    else
      setChildren(
        this.summary,
        statuses.map((status) =>
          createElement(
            "b",
            { "data-ending": status },
            `${statusCounts[status]} ${STATUS_LABELS[status]}`,
          ),
        ),
      );
    Object.assign(this.progress, {
      hidden: !this.isRunning,
      max: totalCount || 1,
      value: completedCount,
    });
    this.button.hidden = !this.isIncomplete || !this.state.comm_live;
    this.button.textContent = this.stopped ? "Resume" : "Stop";
  }

  buildTable(map) {
    const createCell = (step, kind) => {
      if (!(kind in step.cells)) return null;
      const showCellHint = () => setChildren(this.hint, button.description);
      const button = createElement("button.rl-cell", {
        role: "gridcell",
        tabindex: -1,
        onclick: () => button.cell && this.sendRequest({ do: "plan", text: button.cell.plan }),
        onpointerenter: showCellHint,
        onfocus: showCellHint,
      });
      return Object.assign(button, { kind });
    };
    this.cells = map?.steps.map((step) => map.kinds.map((kind) => createCell(step, kind))) ?? [];
    this.cells.flat().find(Boolean)?.setAttribute("tabindex", 0);
    const createRow = (name, cells) =>
      createElement(
        ".rl-map-row",
        { role: "row" },
        createElement("span", { role: "rowheader" }, name),
        cells,
      );
    const { meanings, caveat = "" } = this.state.get("scene");
    const createColumnHeader = (kind) =>
      createElement("span", { role: "columnheader", title: meanings[kind] }, kind);
    this.table.style.setProperty("--rl-kinds", map?.kinds.length || 1);
    this.table.toggleAttribute(
      "data-turned",
      map?.kinds.length > 3 || map?.kinds.some((kind) => kind.length > 6),
    );
    setChildren(
      this.table,
      map && createRow("", map.kinds.map(createColumnHeader)),
      this.cells.map((cells, rowIndex) =>
        createRow(
          map.steps[rowIndex].name,
          cells.map((button) => button ?? createElement("span", { role: "gridcell" })),
        ),
      ),
    );
    setChildren(
      this.caption,
      map?.leftOut > 0 && `${formatCount(map.leftOut, "later step")} omitted.`,
    );
    const description = map?.base
      ? `Each cell adds one later fault to ${map.base}.`
      : "Each cell is a run with one fault.";
    const baseFailureNote = map?.broken ? " It fails even without that fault." : "";
    const showDefaultHint = () =>
      setChildren(
        this.hint,
        map && `${description}${baseFailureNote} Click a cell to open it. ${caveat}`,
      );
    this.table.onpointerleave = showDefaultHint;
    showDefaultHint();
  }

  handleKeyDown(event) {
    const direction = {
      ArrowUp: [-1, 0],
      ArrowDown: [1, 0],
      ArrowLeft: [0, -1],
      ArrowRight: [0, 1],
    }[event.key];
    const row = this.cells.findIndex((cells) => cells.includes(event.target));
    if (!direction || row < 0) return;
    event.preventDefault();
    const column = this.cells[row].indexOf(event.target);
    const getColumnDistance = (button) =>
      Math.abs(this.cells[row + direction[0]].indexOf(button) - column);
    const rowButtons = this.cells[row].filter(Boolean);
    const next = direction[1]
      ? rowButtons[rowButtons.indexOf(event.target) + direction[1]]
      : this.cells[row + direction[0]]
          ?.filter(Boolean)
          .sort((a, b) => getColumnDistance(a) - getColumnDistance(b))[0];
    if (!next) return;
    for (const button of this.cells.flat())
      button?.setAttribute("tabindex", button === next ? 0 : -1);
    next.focus();
  }
}
