// Replaces a saved snapshot with its live panel, keeps key presses inside the panel, and shows the
// busy and disconnected notices.

const DISCONNECTED_STATUSES = ["restarting", "autorestarting", "terminating", "dead"];
// A redraw that completes within this delay shows no busy notice.
const BUSY_INDICATOR_DELAY_MS = 150;

const PANEL_SELECTOR = ".retrylab-slot, .retrylab-widget";

/** Return whether `event` runs the cell, saves the notebook or opens the search box. */
function isAllowedShortcut({ key, ctrlKey, metaKey, shiftKey }) {
  if (key === "Enter") return shiftKey || ctrlKey || metaKey;
  return (ctrlKey || metaKey) && ["s", "f"].includes(key);
}

/**
 * Keep JupyterLab from treating `event` as a shortcut, such as `d d`, if its target is in a panel.
 * The attribute must be on the target: Lumino matches `:focus` before it looks at any ancestor.
 */
function containKeyEvent(event) {
  if (!event.target.closest?.(PANEL_SELECTOR)) return;
  event.target.toggleAttribute("data-lm-suppress-shortcuts", !isAllowedShortcut(event));
}

/** Make the panel under `event` focusable. A click on its text would otherwise focus the cell. */
function makePanelFocusable(event) {
  event.target.closest?.(PANEL_SELECTOR)?.setAttribute("tabindex", -1);
}

/** Return the page-wide registry. It is global because each panel loads a copy of this module. */
function getSlotRegistry() {
  return (globalThis[Symbol.for("retrylab.slots")] ??= createSlotRegistry());
}

function createSlotRegistry() {
  const panels = new Map();
  const mounted = new Map();
  const slotElements = document.getElementsByClassName("retrylab-slot");

  function syncSlots() {
    for (const [slot, unmount] of mounted) {
      if (slot.isConnected) continue;
      mounted.delete(slot);
      unmount.then((cleanUp) => cleanUp());
    }
    for (const slot of slotElements) {
      const createView = panels.get(slot.className.match(/retrylab-for-(\w+)/)?.[1]);
      if (createView && !mounted.has(slot)) mounted.set(slot, mountView(slot, createView));
    }
  }

  async function mountView(slot, createView) {
    const view = await createView();
    const snapshotNodes = [...slot.childNodes];
    if (slot.isConnected) {
      slot.replaceChildren();
      view.luminoWidget.constructor.attach(view.luminoWidget, slot);
    }
    return () => {
      // Lumino throws when detaching a node that is no longer in the document.
      document.body.append(view.el);
      view.remove();
      slot.replaceChildren(...snapshotNodes);
    };
  }

  window.addEventListener("keydown", containKeyEvent, { capture: true });
  window.addEventListener("pointerdown", makePanelFocusable, { capture: true });
  new MutationObserver(syncSlots).observe(document.body, { childList: true, subtree: true });
  return {
    add(id, createView) {
      panels.set(id, createView);
      syncSlots();
    },
    remove: (id) => panels.delete(id),
  };
}

/** Call `callback` once, when the kernel that owns `state` exits or restarts. */
function onKernelExit(state, callback) {
  const kernel = state.widget_manager.kernel;
  const markDisconnected = () => {
    if (state.comm_live) state.comm_live = false;
  };
  kernel?.statusChanged?.connect(
    (_, status) => DISCONNECTED_STATUSES.includes(status) && markDisconnected(),
  );
  kernel?.disposed?.connect(markDisconnected);
  if (state.comm_live) state.once("comm_live_update", callback);
  else callback();
}

async function registerPanel(model) {
  const manager = model.widget_manager;
  const state = await manager.get_model(model.get("state"));
  if (!state.get("panel")) await new Promise((resolve) => state.once("change:panel", resolve));
  const id = state.get("panel");
  getSlotRegistry().add(id, async () => manager.create_view(await manager.get_model(id)));
  onKernelExit(state, () => getSlotRegistry().remove(id));
  watchWidgetOutputs(manager);
}

async function render({ model, el }) {
  const manager = model.widget_manager;
  const state = await manager.get_model(model.get("state"));
  const controls = await Promise.all(state.get("controls").map((id) => manager.get_model(id)));
  const { kernel } = manager;
  const stopButton = createElement("button", { onclick: () => kernel.interrupt() }, "Stop");
  const busyNotice = createElement(
    ".rl.rl-working",
    { role: "status" },
    createElement("i"),
    "Working…",
    kernel && stopButton,
  );
  const disconnectedNotice = createElement(
    ".rl.rl-dead",
    { role: "status" },
    createElement("b", {}, "These controls are disconnected: "),
    "the kernel that ran them has stopped or restarted. To reconnect them, choose Run ▸ Run All Cells.",
  );

  const offlineNotice = createElement(
    ".rl.rl-dead",
    { role: "status" },
    createElement("b", {}, "These controls are disconnected: "),
    "the Jupyter server is not responding. If it has stopped, start it again and choose Run ▸ Run All Cells.",
  );

  function getConnectionNotice() {
    const isOffline = ["connecting", "disconnected"].includes(kernel?.connectionStatus);
    if (isOffline && !kernel.isDisposed) return offlineNotice;
    return state.comm_live ? null : disconnectedNotice;
  }

  // A control changes immediately, but the kernel may be busy executing another cell.
  let isAwaitingKernel = false;
  let timer = null;
  function updateStatus(isOverdue) {
    const isBusy = isAwaitingKernel || state.get("working");
    const isNoticeDue = isOverdue === true || el.contains(busyNotice);
    const connectionNotice = getConnectionNotice();
    if (isBusy && !isNoticeDue && !connectionNotice) {
      timer ??= setTimeout(updateStatus, BUSY_INDICATOR_DELAY_MS, true);
      return;
    }
    clearTimeout(timer);
    timer = null;
    if (isOverdue === true) {
      // Position the notice at the top of the panel's visible area.
      const viewportTop = el.closest(".jp-WindowedPanel-outer")?.getBoundingClientRect().top ?? 0;
      busyNotice.style.top = `${Math.max(0, viewportTop + 6 - el.getBoundingClientRect().top)}px`;
    }
    const notice = connectionNotice ?? (isBusy && busyNotice);
    if ((notice || null) !== el.firstChild) setChildren(el, notice);
    el.parentElement?.toggleAttribute("data-stale", Boolean(isBusy));
    const rows = el.parentElement?.querySelectorAll(":scope > .retrylab-controls") ?? [];
    for (const row of rows) row.inert = Boolean(connectionNotice);
  }
  const listener = {};
  function setAwaitingKernel(value) {
    isAwaitingKernel = value;
    updateStatus();
  }
  // A selection control, such as a dropdown, synchronizes `index` and has no `value`.
  for (const control of controls)
    control.on("change:value change:index", () => setAwaitingKernel(true), listener);
  state.on("retrylab:request-sent", () => setAwaitingKernel(true), listener);
  state.on("change:drawn", () => setAwaitingKernel(false), listener);
  state.on("change:working comm_live_update", updateStatus, listener);
  kernel?.connectionStatusChanged?.connect(updateStatus);
  updateStatus();
  return () => {
    kernel?.connectionStatusChanged?.disconnect(updateStatus);
    for (const source of [state, ...controls]) source.off(null, null, listener);
  };
}

// registerPanel is not awaited: the panel's view cannot be created until initialize returns.
export default { initialize: ({ model }) => void registerPanel(model), render };
