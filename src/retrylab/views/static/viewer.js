// The notebook viewer: the verdict, the plan, the interactive diagram and the fault map.

/** The names of viewers whose map tab is open, so that rerunning a cell restores the tab. */
const openMaps = (globalThis[Symbol.for("retrylab.maps")] ??= new Set());

function renderBanner({ ending, mark, html }) {
  const message = createElement("span");
  message.innerHTML = html; // Already escaped by render_text in cards.py.
  return createElement(
    ".rl-verdict",
    { "data-ending": ending },
    createElement("span.rl-mark", {}, mark),
    message,
  );
}

class Viewer {
  constructor(state) {
    this.state = state;
    this.isRequestPending = false;
    this.stepper = new Stepper({
      onActivate: (index, x) => this.toggleMenu(index, x),
      onStep: () => this.selectTab("step"),
    });
    this.map = new FaultMap(state, (request) => this.sendRequest(request));
    this.comparison = createElement(".rl-comparison");
    this.panes = { step: this.stepper.details, map: this.map.node, compare: this.comparison };
    const titles = { step: "This step", map: "Fault map", compare: "Compare" };
    this.tabs = Object.entries(titles).map(([name, title]) =>
      createElement(
        "button.rl-tab",
        { role: "tab", "data-name": name, onclick: () => this.selectTab(name) },
        title,
      ),
    );
    this.stepper.side.prepend(createElement(".rl-tabs", { role: "tablist" }, this.tabs));
    this.stepper.side.append(this.map.node, this.comparison);
    this.verdict = createElement(".rl-top", { role: "status" });
    this.plan = createElement(".rl-plan");
    this.footer = createElement(".rl-foot");
    this.node = createElement(
      ".rl.rl-frame.rl-viewer",
      {},
      this.verdict,
      this.plan,
      this.stepper.node,
      this.footer,
    );
    this.draw();
    this.selectTab(openMaps.has(this.scene.name) ? "map" : "step");
  }

  get scene() {
    return this.state.get("scene");
  }

  /** Send `request` unless one is pending: a second click would refer to an outdated run. */
  sendRequest(request) {
    this.closeMenu?.(true);
    if (this.isRequestPending || !this.state.comm_live) return;
    this.isRequestPending = true;
    this.state.send({ ...request, compare: this.selectedTab === "compare" });
    this.state.trigger("retrylab:request-sent");
  }

  selectTab(requestedName) {
    const name = requestedName === "map" && this.scene.isMapHidden ? "step" : requestedName;
    this.selectedTab = name;
    for (const tab of this.tabs) {
      tab.setAttribute("aria-selected", tab.dataset.name === name);
      this.panes[tab.dataset.name].hidden = tab.dataset.name !== name;
    }
    openMaps[name === "map" ? "add" : "delete"](this.scene.name);
    this.map.update();
    this.drawComparison();
  }

  /** Draw the comparison if its tab is open, and request it if the scene has none. */
  drawComparison() {
    const { scene, stepper } = this;
    if (this.selectedTab !== "compare" || !scene.diagram) return;
    if (!scene.comparison) {
      let text = this.state.comm_live ? "Working…" : "The comparison needs a live kernel.";
      if (scene.faults.some((fault) => fault.reached)) this.sendRequest({ do: "again" });
      else text = "Add a fault, to compare the runs with and without it.";
      return setChildren(this.comparison, renderSection("Compare", "", renderPlaceholder(text)));
    }
    setChildren(this.comparison, renderComparison(scene.comparison));
    const { position } = scene.comparison;
    if (position === null) return;
    const index = scene.diagram.rows.findIndex((row) => row.position >= position);
    if (index < 0) return;
    stepper.rows[index].toggleAttribute("data-first", scene.diagram.rows[index].position === position);
    stepper.selectRow(index);
    const line = this.comparison.querySelector("[data-first]");
    this.comparison.scrollTop = line.offsetTop + line.offsetHeight + 40 - this.comparison.clientHeight;
  }

  draw() {
    const { scene, stepper, node } = this;
    const focused = node.contains(document.activeElement) ? document.activeElement : null;
    const mapTop = this.map.node.contains(focused) && this.map.node.getBoundingClientRect().top;
    this.isRequestPending = false;
    this.closeMenu?.();
    node.toggleAttribute("data-dead", !this.state.comm_live);
    node.toggleAttribute("data-short", Boolean(scene.more));
    setChildren(this.verdict, renderBanner(scene.verdict));
    this.drawPlan(scene.refused);
    this.drawFooter();
    // While the map has the focus, keep its size and position fixed under the pointer.
    stepper.main.style.height = mapTop ? `${stepper.main.offsetHeight}px` : "";
    stepper.node.hidden = !scene.diagram;
    this.tabs.find((tab) => tab.dataset.name === "map").hidden = Boolean(scene.isMapHidden);
    if (scene.isMapHidden && this.selectedTab === "map") this.selectTab("step");
    if (scene.diagram) this.drawDiagram(scene.diagram);
    this.map.update();
    this.drawComparison();
    if (mapTop && scene.diagram) {
      node
        .closest(".jp-WindowedPanel-outer")
        ?.scrollBy(0, this.map.node.getBoundingClientRect().top - mapTop);
    }
    if (scene.refused) this.plan.querySelector("input").focus();
    else if (focused && !focused.isConnected) stepper.focus();
  }

  drawDiagram(diagram) {
    const { stepper } = this;
    stepper.showRun(diagram);
    diagram.rows.forEach(({ steps, fault, top, line, bottom }, index) => {
      const row = stepper.rows[index];
      if (steps.length) row.setAttribute("aria-haspopup", "menu");
      row.style.setProperty("--rl-line", `${(100 * (line - top)) / (bottom - top)}%`);
      if (!fault) return;
      const removeFault = () => this.sendRequest({ do: "remove", fault: fault.text });
      const label = `Remove ${fault.text}`;
      row.addEventListener(
        "keydown",
        ({ key }) => ["Delete", "Backspace"].includes(key) && removeFault(),
      );
      const style = stepper.getOverlayStyle(...fault.box);
      stepper.canvas.append(
        createElement("button.rl-fault", {
          style,
          title: label,
          "aria-label": label,
          tabindex: -1,
          onclick: removeFault,
        }),
      );
    });
  }

  drawPlan(editing) {
    const { scene } = this;
    const isConnected = this.state.comm_live;
    const createButton = (name, onclick, attributes) =>
      createElement("button.rl-button", { onclick, ...attributes }, name);
    const label = createElement("span.rl-label", {}, "Plan");
    if (editing) {
      const submitPlan = () => this.sendRequest({ do: "plan", text: input.value });
      const cancelEditing = () => {
        this.drawPlan();
        this.stepper.focus();
      };
      const input = createElement("input", {
        value: editing.text,
        spellcheck: "false",
        "aria-label": "The plan's text",
        onkeydown: ({ key }) => {
          if (key === "Enter") submitPlan();
          else if (key === "Escape") cancelEditing();
        },
      });
      const errorMessage =
        editing.why && createElement(".rl-refused", { role: "alert" }, editing.why);
      setChildren(
        this.plan,
        label,
        input,
        createButton("Run", submitPlan),
        createButton("Cancel", cancelEditing),
        errorMessage,
      );
      return input.focus();
    }
    const chips = scene.faults.map(({ text, reached }) =>
      createElement(
        "button.rl-chip",
        {
          "data-unreached": !reached,
          disabled: !isConnected,
          title: "Remove this fault",
          "aria-label": `Remove ${text}`,
          onclick: () => this.sendRequest({ do: "remove", fault: text }),
        },
        text,
      ),
    );
    const copy = createButton("Copy", async () => {
      try {
        await navigator.clipboard.writeText(scene.plan);
        copy.textContent = "Copied";
      } catch {
        // The clipboard API is available only on loopback or HTTPS.
        this.drawPlan({ text: scene.plan });
        this.plan.querySelector("input").select();
      }
    });
    const edit = createButton("Edit", () => this.drawPlan({ text: scene.plan }), {
      disabled: !isConnected,
    });
    const seed = scene.seed !== 0 && createElement("span.rl-none", {}, `seed ${scene.seed}`);
    setChildren(
      this.plan,
      label,
      createElement(
        ".rl-chips",
        {},
        chips.length ? chips : createElement("span.rl-none", {}, "no faults"),
        seed,
      ),
      copy,
      edit,
    );
  }

  drawFooter() {
    const { scene } = this;
    const createActionButton = (name, request) =>
      createElement(
        "button.rl-button",
        { disabled: !this.state.comm_live, onclick: () => this.sendRequest(request) },
        name,
      );
    const help = this.state.comm_live
      ? "Click an arrow or a step marked ⊕ to inject a fault. Click a fault to remove it. Keys: ↑ ↓, Enter, Delete."
      : "You can still step through this run.";
    setChildren(
      this.footer,
      scene.diagram
        ? createElement("span.rl-none", {}, help)
        : createActionButton("Run this plan", { do: "again" }),
      scene.searches && createActionButton("Find a smallest plan that breaks it", { do: "search" }),
      scene.opening &&
        scene.opening !== scene.plan &&
        createActionButton("Back to the check's run", { do: "plan", text: scene.opening }),
      scene.notice && createElement(".rl-notice", { role: "status" }, renderBanner(scene.notice)),
    );
  }

  toggleMenu(index, x) {
    const wasOpen = this.closeMenu && this.menuRowIndex === index;
    const row = this.scene.diagram.rows[index];
    this.closeMenu?.();
    if (!row.steps.length || !this.state.comm_live) return this.selectTab("step");
    if (wasOpen) return;
    const items = createMenuItems(this.scene, row, (request) => this.sendRequest(request));
    this.menuRowIndex = index;
    this.closeMenu = openMenu(this.node, this.stepper.rows[index], x, items, (restoreFocus) => {
      this.closeMenu = null;
      if (restoreFocus) this.stepper.focus();
    });
  }
}

async function render({ model, el }) {
  const state = await model.widget_manager.get_model(model.get("state"));
  const viewer = new Viewer(state);
  el.append(viewer.node);
  state.on("change:drawn comm_live_update", () => viewer.draw(), viewer);
  state.on("change:map", () => viewer.map.handleResponse(), viewer);

  // The diagram has no size until it is attached, so scroll to the selected row on resize.
  const resizeObserver = new ResizeObserver(
    () => viewer.scene.diagram && viewer.stepper.scrollToSelectedRow(),
  );
  resizeObserver.observe(viewer.stepper.scroller);
  return () => {
    resizeObserver.disconnect();
    viewer.closeMenu?.();
    state.off(null, null, viewer);
  };
}

export default { render };
