// The Batch tab's table: a click anywhere on a row opens it, and a redraw keeps the keyboard's place.
(() => {
  document.addEventListener("click", ({ target }) => {
    const row = target.closest?.("#batch-log tr.result");
    if (row && !target.closest("button") && !String(getSelection())) row.querySelector("button").click();
  });

  let place = null;
  document.addEventListener("focusin", ({ target }) => {
    place = target.closest?.("#batch-log") ? target.dataset.id : null;
  });
  document.addEventListener("pointerdown", () => (place = null));
  new MutationObserver(() => {
    if (!place || document.activeElement !== document.body) return;
    const log = document.querySelector("#batch-log");
    const same = log?.querySelector(`[data-id="${CSS.escape(place)}"]:enabled`);
    (same ?? log?.querySelector(".pager button:enabled"))?.focus({ preventScroll: true });
  }).observe(document.documentElement, { childList: true, subtree: true });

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
