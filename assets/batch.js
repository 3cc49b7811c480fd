// Batch: a click anywhere on a row opens it. Batch and Transcribe: redraws keep the keyboard's place.
(() => {
  document.addEventListener("click", ({ target }) => {
    const row = target.closest?.("#batch-log tr.result");
    if (row && !target.closest("button") && !String(getSelection())) row.querySelector("button").click();
  });

  // A function that finds what should have the focus once `target` has gone.
  function successorOf(target) {
    const buttons = target.closest(".dropzone");
    if (buttons && target.matches(":focus-visible:not(.pick-files)")) {
      // Run gives way to Stop, and Stop to Continue.
      return () => [...buttons.querySelectorAll("button:not(.pick-files)")].find((each) => each.offsetParent);
    }
    const log = target.closest("#batch-log");
    if (!log || !target.dataset.id) return null;
    const same = `[data-id="${CSS.escape(target.dataset.id)}"]:enabled`;
    return () => log.querySelector(same) ?? log.querySelector(".pager button:enabled");
  }

  let successor = null;
  document.addEventListener("focusin", ({ target }) => (successor = target.closest ? successorOf(target) : null));
  document.addEventListener("pointerdown", () => (successor = null));
  new MutationObserver(() => {
    if (document.activeElement === document.body) successor?.()?.focus({ preventScroll: true });
  }).observe(document.documentElement, { childList: true, subtree: true });
})();
