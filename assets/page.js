// Behaviour for the HTML that vlm_demo/ui renders. Listeners sit on the document, because
// Gradio replaces that HTML with every update.
(() => {
  const relays = new Map(); // area id -> function that sends an action to Python

  function send(element, value) {
    const { action, id } = element.dataset;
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
    Object.assign(form.dataset, { action: "edit", id: button.dataset.id });
    form.innerHTML = `<textarea rows="3" aria-label="Edited text"></textarea>
      <div class="actions"><button type="submit" class="action main"></button>
      <button type="reset" class="action">Cancel</button></div>`;
    form.querySelector(".main").textContent = block.dataset.editable;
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
    form.addEventListener("reset", () => form.remove());
    block.append(form);
    field.focus();
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest?.("button[data-action]");
    if (!button) return;
    const local = { copy, edit }[button.dataset.action];
    if (local) local(button);
    else send(button, button.dataset.value);
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.action) return;
    event.preventDefault();
    const field = form.querySelector("input, textarea");
    send(form, field.value);
    // A changed text is redrawn by the server; if it refuses, the edit is still there.
    if (form.matches(".editor") && field.value === form.parentNode.querySelector("[data-action=edit]").dataset.value) form.remove();
  });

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
      attach(event.dataTransfer.files);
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

  window.vlmDemo = { relay: (areaId, trigger) => relays.set(areaId, trigger) };
})();
