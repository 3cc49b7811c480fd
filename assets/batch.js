// The Batch tab's review table, and its panes (vlm_demo/ui/widgets/pane.py). Builds on page.js.
(() => {
  const { tell } = window.vlmDemo;
  const CHOSEN = "#batch-log td [aria-current]";
  const review = (action, value = "") => tell("batch-cell", { action, id: "", value });
  const runOf = (about) => about?.split(" ")[0];
  const isTypedIn = (pane) => [...pane.querySelectorAll("textarea, [type=text]")].some((each) => each.value !== each.defaultValue);

  window.vlmDemo.fill = (id, letter) => {
    const { parts = {}, about, unasked } = JSON.parse(letter || "{}");
    const pane = document.getElementById(id);
    if (unasked && (about === pane.about || (runOf(about) === runOf(pane.about) && isTypedIn(pane)))) return;
    if (parts.form !== undefined) Object.assign(pane, { about, unasked });
    const focused = pane.contains(document.activeElement) && document.activeElement;
    for (const [name, html] of Object.entries(parts)) pane.querySelector(`[data-part=${name}]`).innerHTML = html;
    if (!((parts.form && !unasked) || focused?.isConnected === false)) return;
    const twin = parts.form === undefined && pane.querySelector(`[data-id="${focused.dataset.id}"]:enabled`);
    const next = twin || (pane.querySelector("form :is(textarea, [type=text])") ?? pane.querySelector("[data-part=form] h3") ?? pane.querySelector("button"));
    if (!unasked) pane.scrollIntoView({ block: "nearest" });
    if (matchMedia("(hover: none)").matches) return; // a phone's keyboard would cover the crop
    next?.focus();
    next?.select?.();
  };

  document.addEventListener("click", ({ target }) => {
    const button = target.closest?.("button");
    if (button?.dataset.review) review(button.dataset.review, button.value);
    if (button?.matches("[data-add]")) {
      button.before(button.nextElementSibling.content.cloneNode(true));
      button.previousElementSibling.querySelector("input").focus();
    } else if (button?.matches("[data-remove]")) {
      button.closest(".entries").querySelector(":scope > [data-add]").focus();
      button.parentNode.remove();
    }
  });
  document.addEventListener("change", ({ target }) => target.matches?.("#batch-log select") && tell("batch-log", { action: "choose", id: target.name, value: target.value }));
  document.addEventListener("focusin", ({ target }) => {
    const pane = target.closest?.("#batch-cell");
    if (!pane?.unasked) return;
    pane.unasked = false;
    tell(pane.id, { action: "hold", id: pane.querySelector("form")?.dataset.id ?? "", value: "" });
  });
  // Before page.js sends the form's first control.
  document.addEventListener("submit", ({ target }) => target.matches("[data-whole]") && (target[0].value = JSON.stringify([...new FormData(target)])), true);

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[key];
    const cell = target.closest?.("#batch-log td");
    let act;
    if (cell && step) {
      const row = cell.closest("table").rows[cell.parentNode.rowIndex + step[0]];
      act = () => (row?.cells[cell.cellIndex + step[1]]?.querySelector("button") ?? (step[0] ? row?.querySelector("button") : null))?.focus();
    } else if (target.matches?.("#batch-cell form :is(textarea, input)") && !event.isComposing) {
      // Once something is typed, or the caret is placed, these keys have their usual work.
      const untouched = !isTypedIn(target.form);
      const selected = target.selectionEnd - target.selectionStart === target.value.length;
      if (key === "Enter" && !event.shiftKey) act = () => event.repeat || target.form.requestSubmit();
      if (key === "Escape") act = () => (untouched ? document.querySelector(CHOSEN)?.focus() : (target.form.reset(), target.select()));
      if (untouched && selected && step?.[0]) act = () => review(step[0] > 0 ? "next" : "previous");
      if (untouched && key === "z" && (event.ctrlKey || event.metaKey)) act = () => review("undo");
    }
    if (act) event.preventDefault();
    act?.();
  });

  // The table says what the pane should show, and a run in progress redraws only the table.
  let shown, chosen;
  new MutationObserver((changes) => {
    for (const { target } of changes) if (target.defaultSelected) target.selected = true; // over what was picked by hand
    const about = document.querySelector("#batch-log [data-shows]")?.dataset.shows;
    if (about !== shown && (shown = about)) setTimeout(() => shown !== document.getElementById("batch-cell").about && review("show"), 50);
    const cell = document.querySelector(CHOSEN);
    if (cell?.value === chosen || !(chosen = cell?.value)) return;
    const scroller = cell.closest(".scroller");
    const [inner, outer] = [cell, scroller].map((each) => each.getBoundingClientRect());
    if (inner.top < outer.top + 36 || inner.bottom > outer.bottom) scroller.scrollTop += inner.top - outer.top - 72;
    if (inner.left < outer.left || inner.right > outer.right) scroller.scrollLeft += inner.right - outer.right;
  }).observe(document.documentElement, { childList: true, subtree: true, attributeFilter: ["data-shows", "aria-current", "selected"] });

  // On Transcribe too, the keyboard follows Run to Stop and Stop to Continue. They appear one by one.
  const RUN_BUTTONS = ".dropzone button:not(.pick-files)";
  let buttons = null;
  document.addEventListener("keydown", ({ key, target }) => {
    buttons = ["Enter", " "].includes(key) && target.matches?.(RUN_BUTTONS) ? target.closest(".dropzone") : null;
  });
  document.addEventListener("pointerdown", () => (buttons = null));
  new MutationObserver(() => {
    if (buttons) [...buttons.querySelectorAll(RUN_BUTTONS)].find((each) => each.offsetParent)?.focus({ preventScroll: true });
  }).observe(document.documentElement, { childList: true, subtree: true });
})();
