// The sidebar of saved work, and downloads. Builds on page.js.
(() => {
  const { tell } = window.vlmDemo;
  const byId = (id) => document.getElementById(id);
  const wide = matchMedia("(min-width: 1200px)"); // with room beside the page; otherwise over it

  // Which conversation each of this browser tab's tabs shows, for after a reload or a restart.
  function bookmark(kind, id) {
    try {
      if (id !== undefined) sessionStorage[`vlmDemoBookmark-${kind}`] = id;
      return sessionStorage[`vlmDemoBookmark-${kind}`] ?? "";
    } catch {
      return ""; // storage can be blocked inside a frame
    }
  }

  function toggle() {
    const sidebar = byId("saved");
    if (sidebar.open) return sidebar.close();
    sidebar.onclose = () => {
      byId("saved-opener").ariaExpanded = sidebar.open;
      sidebar.querySelector(".saved-ask")?.remove();
    };
    if (wide.matches) sidebar.show();
    else sidebar.showModal();
    byId("saved-opener").ariaExpanded = true;
    tell("saved", { action: "list", id: "", value: "" }); // another tab may have changed it
  }
  wide.addEventListener("change", () => byId("saved")?.close());

  function ask(button) {
    const row = button.closest("li");
    const form = Object.assign(document.createElement("form"), { className: "saved-ask" });
    Object.assign(form.dataset, { action: button.dataset.ask, id: row.dataset.id });
    const renaming = button.dataset.ask === "rename";
    form.innerHTML = renaming
      ? `<input type="text" aria-label="New name" required maxlength="${byId("saved").dataset.longest}">
         <button class="action main">Save</button>`
      : `<input type="hidden"><p>Delete this and its files for good?</p>
         <button class="action danger">Delete for good</button>`;
    form.insertAdjacentHTML("beforeend", '<button type="reset" class="action">Cancel</button>');
    form.addEventListener("reset", () => {
      form.remove();
      button.focus();
    });
    byId("saved").querySelector(".saved-ask")?.remove();
    row.append(form);
    const field = form.querySelector(renaming ? "input" : "[type=reset]");
    if (renaming) field.value = row.querySelector(".saved-title").textContent;
    field.focus();
    field.select?.();
  }

  document.addEventListener("click", ({ target }) => {
    if (target.id === "saved-opener") toggle();
    else if (target.matches?.("#saved:modal, #saved [data-close]")) byId("saved").close();
    else if (target.matches?.("#saved [data-ask]")) ask(target);
  });

  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !event.target.closest?.("#saved")) return;
    event.preventDefault();
    const form = byId("saved").querySelector(".saved-ask");
    if (form) form.reset();
    else byId("saved").close();
  });

  function when(seconds) {
    const time = new Date(seconds * 1000);
    const now = new Date();
    if (time.toDateString() === now.toDateString()) return time.toLocaleTimeString([], { timeStyle: "short" });
    const year = time.getFullYear() === now.getFullYear() ? undefined : "numeric";
    return time.toLocaleDateString([], { day: "numeric", month: "short", year });
  }

  function fillList(html) {
    const list = byId("saved-list");
    const focused = list.contains(document.activeElement) && document.activeElement;
    const id = focused && focused.closest("li")?.dataset.id;
    list.innerHTML = list.shown = html;
    for (const time of list.querySelectorAll("time")) time.textContent = when(time.dataset.seconds);
    if (focused) (list.querySelector(`li[data-id="${id}"] button:enabled`) ?? list.querySelector("button"))?.focus();
  }

  function showSaved(letter) {
    if (!letter) return;
    const { status, list, count, bookmarks = {}, done, problem } = JSON.parse(letter);
    for (const [kind, id] of Object.entries(bookmarks)) bookmark(kind, id);
    const line = byId("saved-status");
    if (line.shown !== status) line.innerHTML = line.shown = status; // or it would be read out again
    byId("saved-opener").textContent = count ? `Saved work (${count})` : "Saved work";
    if (done) byId("saved-problem").innerHTML = problem;
    const asking = byId("saved").querySelector(".saved-ask");
    if (asking ? done === asking.dataset.action && !problem : list !== byId("saved-list").shown) fillList(list);
    if (["open", "new"].includes(done) && !problem && !wide.matches) byId("saved").close();
  }

  function requestExport(button) {
    button.ariaBusy = true;
    tell("export", { action: "export", id: button.dataset.id, value: button.dataset.value });
  }

  function download(letter) {
    for (const button of document.querySelectorAll("[data-action=export]")) button.ariaBusy = null;
    const { name, text, url } = JSON.parse(letter || "{}");
    if (!name) return;
    const href = url ?? URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  Object.assign(window.vlmDemo, { bookmark, showSaved, download, export: requestExport });
})();
