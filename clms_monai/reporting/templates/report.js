"use strict";

const MIN_WHEEL_DELTA_PIXELS = 30;

// Parse the leading number of a formatted cell, such as "−0.02 [−0.1, +0.1]", "< 0.001" or "∞".
function parseLeadingNumber(text) {
  return parseFloat(text.replace("−", "-").replace("∞", "Infinity").replace("< ", ""));
}

function initializeSorting(table) {
  const collator = new Intl.Collator("en", { numeric: true });
  const headers = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  headers.forEach((header, columnIndex) => {
    const isTextColumn = header.classList.contains("name");
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const rows = [...body.rows].map((row) => {
        const text = row.cells[columnIndex].textContent;
        return { row, text, value: parseLeadingNumber(text) };
      });
      rows.sort((a, b) => {
        if (isTextColumn) return sign * collator.compare(a.text, b.text);
        // Undefined values sort last in either direction.
        if (Number.isNaN(a.value)) return Number.isNaN(b.value) ? 0 : 1;
        if (Number.isNaN(b.value)) return -1;
        if (a.value === b.value) return 0;
        return a.value > b.value ? sign : -sign;
      });
      body.replaceChildren();
      rows.forEach(({ row }) => body.append(row));
    });
  });
}

function initializeFilter(input) {
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/);
    for (const row of input.parentElement.querySelector("tbody").rows) {
      const names = [...row.querySelectorAll(".name")].map((cell) => cell.textContent.toLowerCase()).join(" ");
      row.hidden = !words.every((word) => names.includes(word));
    }
  });
}

function initializeViewer(viewer) {
  const maskToggle = viewer.querySelector(".mask-toggle");
  maskToggle.addEventListener("change", () => viewer.classList.toggle("masks-hidden", !maskToggle.checked));
  const slider = viewer.querySelector("input[type=range]");
  if (!slider) return;

  const frames = JSON.parse(viewer.querySelector("script").textContent);
  const panels = viewer.querySelector(".panels");
  const showFrame = (index) => {
    slider.value = index; // the slider clamps the value to its range
    const [sliceNumber, scanUri, overlayUris, position] = frames[slider.valueAsNumber];
    viewer.querySelector("output").value = sliceNumber;
    panels.querySelectorAll(".scan").forEach((image) => (image.src = scanUri));
    viewer.querySelector(".planes")?.style.setProperty("--slice-position", position);
    panels.querySelectorAll(".overlay").forEach((image, panelIndex) => (image.src = overlayUris[panelIndex]));
  };
  slider.addEventListener("input", () => showFrame(slider.valueAsNumber));

  panels.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    showFrame(slider.valueAsNumber + step);
  });
  let accumulatedDelta = 0; // a touchpad emits many small wheel events
  panels.addEventListener("wheel", (event) => {
    // Require focus, so that the panels do not capture the scrolling of the page.
    if (document.activeElement !== panels || event.ctrlKey) return;
    event.preventDefault();
    accumulatedDelta += event.deltaY;
    if (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL && Math.abs(accumulatedDelta) < MIN_WHEEL_DELTA_PIXELS) return;
    showFrame(slider.valueAsNumber + Math.sign(accumulatedDelta));
    accumulatedDelta = 0;
  }, { passive: false });
}

document.querySelectorAll("table").forEach(initializeSorting);
document.querySelectorAll("input[type=search]").forEach(initializeFilter);
document.querySelectorAll(".viewer").forEach(initializeViewer);
