"use strict";
// A downloaded copy of the page has an address, and its links reach the files themselves.
if (!/^(file|https?):/.test(location.protocol)) {
  const files = JSON.parse(document.getElementById("embedded-files").textContent);
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

  function showFile(path) {
    const file = files[path];
    const dialog = createElement("dialog", { style: "width: 90vw; max-height: 85vh" });
    const fallback = "It cannot be shown here. Open it from MLflow's list of files, on the left.";
    dialog.append(
      createElement("button", { textContent: "Close", onclick: () => dialog.close() }),
      createElement("strong", { textContent: ` ${path}` }),
      file?.image
        ? createElement("img", { src: file.image, alt: path, style: "display: block; max-width: 100%" })
        : createElement(file ? "pre" : "p", { textContent: file?.text ?? fallback }),
    );
    dialog.addEventListener("close", () => dialog.remove());
    document.body.append(dialog);
    dialog.showModal();
  }

  document.body.classList.remove("framed");
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a.file");
    if (link) {
      event.preventDefault();
      showFile(decodeURIComponent(link.getAttribute("href")));
    }
  });
}
