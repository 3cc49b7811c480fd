// Behaviour for the HTML that vlm_demo/ui renders. Listeners sit on the document, because
// Gradio replaces that HTML with every update.
(() => {
  const relays = new Map(); // area id -> function that sends an action to Python

  function send(element, value, action = element.dataset.action) {
    const { id } = element.dataset;
    for (const [areaId, trigger] of relays) {
      if (element.closest(`#${areaId}`)) trigger("click", { action, id, value });
    }
  }

  async function copy(button) {
    const text = button.dataset.value;
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
    } else {
      // Browsers offer the clipboard API only on HTTPS and localhost.
      const field = Object.assign(document.createElement("textarea"), { value: text });
      button.after(field);
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  function edit(button) {
    const block = button.closest("[data-editable]");
    const form = document.createElement("form");
    form.className = "editor";
    Object.assign(form.dataset, { action: block.dataset.editable.split("=")[0], id: button.dataset.id });
    form.innerHTML = `<textarea rows="3" aria-label="Edited text"></textarea>
      <div class="actions"><button type="reset" class="action">Cancel</button></div>`;
    for (const [value, textContent] of block.dataset.editable.split(",").map((pair) => pair.split("="))) {
      const submit = { type: "submit", className: "action main", value, textContent };
      form.querySelector("[type=reset]").before(Object.assign(document.createElement("button"), submit));
    }
    const field = form.querySelector("textarea");
    field.value = button.dataset.value;
    field.addEventListener("keydown", (event) => {
      event.stopPropagation();
      if (event.key === "Escape") form.reset();
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
        event.preventDefault();
        form.requestSubmit();
      }
    });
    form.addEventListener("reset", () => {
      form.remove();
      button.focus();
    });
    block.append(form);
    field.focus();
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest?.("button[data-action], button.example");
    if (!button) return;
    // A double click's second half would land on whatever has moved up under the pointer.
    if (event.detail > 1 && !button.closest(".files-panel nav, .pages, .versions")) return;
    // Set here, because Gradio strips data attributes from a chat log's placeholder.
    if (button.matches(".example")) {
      Object.assign(button.dataset, { action: "example", id: [...button.parentNode.children].indexOf(button) });
    }
    const local = { copy, edit, export: window.vlmDemo.export }[button.dataset.action];
    if (local) local(button);
    else send(button, button.dataset.value);
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.action) return;
    event.preventDefault();
    const field = form.querySelector("input, textarea");
    send(form, field.value, event.submitter?.value || form.dataset.action);
    // A changed text is redrawn by the server; if it refuses, the edit is still there.
    if (form.matches(".editor") && field.value === form.parentNode.querySelector("[data-action=edit]").dataset.value) form.reset();
  });

  // A page range counts once it is typed, whether or not Pick is pressed.
  document.addEventListener("change", ({ target }) => {
    if (target.form?.dataset.action === "pick") send(target.form, target.value);
  });

  // The chat log follows its newest text until the reader scrolls away from it.
  const LOG = "#chat-log .bubble-wrap";
  let following = true;
  let questions = 0;
  let lastTop = 0;
  document.addEventListener(
    "scroll",
    ({ target }) => {
      if (!target.matches?.(LOG)) return;
      const atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 8;
      following = atEnd || (following && target.scrollTop >= lastTop);
      lastTop = target.scrollTop;
    },
    true,
  );
  // Another version can have more turns, and the reader stays with the one that was stepped.
  document.addEventListener("click", ({ target }) => {
    if (target.matches?.(`${LOG} .versions button`)) [following, questions] = [false, Infinity];
  });
  function follow() {
    const log = document.querySelector(LOG);
    const count = log?.querySelectorAll(".question").length ?? 0;
    following ||= count > questions;
    questions = count;
    if (following && count && !log.querySelector(".editor")) log.scrollTop = log.scrollHeight;
  }
  // The conversation takes the height that the masthead leaves, so the message box stays in view.
  const resizes = new ResizeObserver(() => {
    const masthead = document.querySelector(".masthead");
    document.documentElement.style.setProperty("--masthead", `${masthead.offsetHeight}px`);
    follow();
  });
  let watched = null;
  new MutationObserver((changes) => {
    if (changes.some(({ target }) => target.closest?.(LOG))) follow();
    if (!watched?.isConnected && (watched = document.querySelector(LOG))) {
      for (const element of [watched, document.querySelector(".masthead")]) resizes.observe(element);
    }
  }).observe(document.documentElement, { childList: true, subtree: true });
  document.addEventListener("load", ({ target }) => target.matches?.(`${LOG} .question img`) && follow(), true);

  // A duplicated tab inherits the storage of a page that is still open, and must not share its work.
  try {
    const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload" || document.wasDiscarded;
    if (sessionStorage.vlmDemoOpen && !reloaded) sessionStorage.removeItem("vlmDemoSecret");
    sessionStorage.vlmDemoOpen = "yes";
    addEventListener("pageshow", () => (sessionStorage.vlmDemoOpen = "yes"));
    addEventListener("pagehide", () => sessionStorage.removeItem("vlmDemoOpen"));
  } catch {} // storage can be blocked inside a frame

  // Lets the server find this tab's work again after a reload.
  function secret() {
    const bytes = crypto.getRandomValues(new Uint8Array(16));
    const fresh = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
    try {
      return (sessionStorage.vlmDemoSecret ??= fresh);
    } catch {
      return fresh;
    }
  }

  function activeComposer() {
    return [...document.querySelectorAll(".composer")].find((box) => box.offsetParent);
  }

  // Gradio would refuse the whole batch over one large file, in a toast, and then send the
  // question without it. A stand-in lets the server refuse that file like any other bad one.
  function withinLimit(files) {
    const limit = window.gradio_config.max_file_size;
    const transfer = new DataTransfer();
    for (const file of files) {
      const standIn = new File([`vlm-demo: not uploaded, ${file.size} bytes`], file.name);
      transfer.items.add(file.size > limit ? standIn : file);
    }
    return transfer;
  }

  function attach(files) {
    const picker = activeComposer()?.querySelector(".dropzone input[type=file]");
    if (picker) {
      picker.files = withinLimit(files).files;
      return picker.dispatchEvent(new Event("change", { bubbles: true }));
    }
    const drop = new DragEvent("drop", { dataTransfer: withinLimit(files), cancelable: true });
    drop.redirected = true;
    activeComposer()?.querySelector("[role=group]").dispatchEvent(drop);
  }

  document.addEventListener(
    "change",
    ({ target }) => {
      if (target.matches(".composer input[type=file]")) target.files = withinLimit(target.files).files;
    },
    true,
  );

  // Gradio takes drops only on the box itself; anywhere else the browser would open the file
  // and leave the page.
  document.addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  document.addEventListener(
    "drop",
    (event) => {
      if (event.redirected || !event.dataTransfer.files.length) return;
      event.preventDefault();
      event.stopPropagation();
      const ownInput = event.target.closest?.(".takes-drops")?.querySelector("input[type=file]");
      if (!ownInput) return attach(event.dataTransfer.files);
      ownInput.files = event.dataTransfer.files;
      ownInput.dispatchEvent(new Event("change", { bubbles: true }));
    },
    true,
  );

  // Gradio pastes only pictures, and only into the box. Text copied from an office program
  // comes with a picture of itself, and stays text.
  document.addEventListener(
    "paste",
    (event) => {
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/html") && event.clipboardData.getData("text"))) return;
      event.preventDefault();
      event.stopPropagation();
      attach(files);
    },
    true,
  );

  const tell = (areaId, action) => relays.get(areaId)?.("click", action);
  window.vlmDemo = { secret, tell, relay: (areaId, trigger) => relays.set(areaId, trigger) };
})();
