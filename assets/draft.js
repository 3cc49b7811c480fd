// What is typed, added or chosen but not yet sent, kept in this browser tab's storage for after a
// reload. Gradio reloads the page itself once a lost server is back. Builds on page.js.
(() => {
  const KEY = "vlmDemoDraft";
  const SKIP = { __type__: "update" };
  const EMPTY = { text: "", files: [] };
  const PROBE_EVERY_MS = 1000;
  const PROBE_WAIT_MS = 15_000;

  const user = window.gradio_config.username ?? "";
  const restored = new Map(); // id -> control; until then, its value is not the visitor's
  const typedEarly = new Set();
  const draft = load();
  store(); // over anybody else's

  function blank() {
    // The controls that have been changed, the messages on their way, and the open editors.
    return { user, tab: null, values: {}, unsent: {}, edits: [] };
  }

  function load() {
    try {
      const left = JSON.parse(sessionStorage[KEY]);
      if (left.user !== user) return blank();
      for (const [id, message] of Object.entries(left.unsent)) left.values[id] = joined(message, left.values[id]);
      return { ...left, unsent: {} };
    } catch {
      return blank();
    }
  }

  function store() {
    try {
      sessionStorage[KEY] = JSON.stringify(draft);
    } catch {} // storage can be blocked inside a frame
  }

  function forget() {
    restored.clear();
    Object.assign(draft, blank());
    store();
  }

  const copy = (value) => JSON.parse(JSON.stringify(value));

  function joined(...messages) {
    const files = new Map(messages.flatMap((each) => each?.files ?? []).map((file) => [file.path, file]));
    return { text: messages.map((each) => each?.text).filter(Boolean).join("\n"), files: [...files.values()] };
  }

  function keep(controls, values) {
    controls.forEach(({ id, initial }, index) => {
      const changed = id in draft.values || JSON.stringify(values[index] ?? "") !== JSON.stringify(initial ?? "");
      if (restored.has(id) && changed) draft.values[id] = copy(values[index]);
    });
    store();
  }

  function restore(controls, values) {
    const updates = controls.map((control, index) => {
      const { id, choices, kind } = control;
      const kept = draft.values[id];
      restored.set(id, control);
      if (kept === undefined || (choices && !choices.includes(kept))) return SKIP;
      if (kind === "message") return joined(kept, values[index]);
      return typedEarly.has(id) ? SKIP : kept;
    });
    keep(controls, copy(updates.map((update, index) => (update === SKIP ? values[index] : update))));
    return copy(updates);
  }

  // Gradio reports no change while the server is lost, and people type on.
  document.addEventListener(
    "input",
    ({ target }) => {
      const id = target.closest?.(".drafted")?.id;
      const kind = restored.get(id)?.kind;
      if (!kind) typedEarly.add(id);
      if (kind === "text") draft.values[id] = target.value;
      if (kind === "message" && target.matches("textarea")) draft.values[id] = { ...EMPTY, ...draft.values[id], text: target.value };
      store();
    },
    true,
  );

  // A message leaves its box at once, and is held until the server says that it has it.
  function send(id, message) {
    if (message.text?.trim() || message.files.length) draft.unsent[id] = joined(draft.unsent[id], copy(message));
    if (restored.has(id)) draft.values[id] = EMPTY;
    store();
    return copy([message, EMPTY]);
  }

  function taken(id) {
    delete draft.unsent[id];
    store();
  }

  async function reachable() {
    const answer = await fetch("health", { cache: "no-store", signal: AbortSignal.timeout(PROBE_WAIT_MS) }).catch(() => null);
    return answer && answer.status < 500; // a proxy answers for a server that is gone
  }

  // For the box and its notice. Whatever has been typed since stays, below the message.
  function giveBack(id, notice) {
    if (!draft.unsent[id]) return [SKIP, SKIP];
    const message = (draft.values[id] = joined(draft.unsent[id], draft.values[id]));
    taken(id);
    return copy([message, notice]);
  }

  async function backIfRefused(id, unreachable) {
    return giveBack(id, (await reachable()) ? SKIP : unreachable);
  }

  // A lost connection is no failure to Gradio: it only stops all events.
  async function backIfLost(id, unreachable) {
    do await new Promise((done) => setTimeout(done, PROBE_EVERY_MS));
    while (draft.unsent[id] && (await reachable()));
    return giveBack(id, unreachable);
  }

  // An edit of an earlier question or step opens again, once that same text is back on the page.
  const editButtons = () => [...document.querySelectorAll("[id$=-log] button[data-action=edit]")];
  const original = (button) => JSON.stringify([button.closest("[id$=-log]").id, button.dataset.id, button.dataset.value]);
  const editorOf = (button) => button.closest("[data-editable]").querySelector(".editor textarea");
  const edits = new Map(draft.edits);
  addEventListener("pagehide", () => {
    if (!restored.size) return;
    const open = editButtons().filter(editorOf);
    draft.edits = [...edits, ...open.map((button) => [original(button), editorOf(button).value])];
    store();
  });
  new MutationObserver(() => {
    for (const button of edits.size ? editButtons() : []) {
      const text = edits.get(original(button));
      if (!edits.delete(original(button))) continue;
      button.click();
      editorOf(button).value = text;
    }
  }).observe(document.documentElement, { childList: true, subtree: true });

  function showing(tab) {
    draft.tab = tab;
    store();
  }

  let lastTab = draft.tab; // Gradio selects the first tab before it is told of this one
  document.addEventListener("click", ({ target }) => target.matches?.("[role=tab]") && (lastTab = null), true);
  const reopen = (tabs) => (tabs.includes(lastTab) ? { ...SKIP, selected: lastTab } : SKIP);

  window.vlmDemo.draft = { keep, restore, forget, send, taken, backIfRefused, backIfLost, showing, reopen };
})();
