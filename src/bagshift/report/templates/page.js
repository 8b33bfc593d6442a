"use strict";
{
  const menu = document.getElementById("menu");
  menu.addEventListener("click", () => (menu.ariaExpanded = menu.ariaExpanded !== "true"));

  function reveal(id) {
    const target = document.getElementById(id);
    for (let details = target; (details = details?.closest("details")); details = details.parentElement) details.open = true;
    menu.ariaExpanded = false;
    target?.scrollIntoView();
  }

  // MLflow's viewer shows the page in a frame without a URL. There a # link does nothing
  // unless a script scrolls, and no link reaches a file.
  const hasUrl = /^(file|https?):/.test(location.protocol);
  for (const link of document.querySelectorAll('a[href^="#"]')) {
    link.addEventListener("click", (event) => {
      if (!hasUrl) event.preventDefault();
      reveal(link.getAttribute("href").slice(1));
    });
  }
  if (!hasUrl) {
    document.body.classList.add("framed");
    for (const link of document.querySelectorAll("a.file")) {
      link.addEventListener("click", (event) => event.preventDefault());
    }
  }
  if (location.hash) reveal(location.hash.slice(1));

  // Expand every section while printing.
  let collapsed = [];
  addEventListener("beforeprint", () => {
    collapsed = [...document.querySelectorAll("details:not([open])")];
    for (const details of collapsed) details.open = true;
  });
  addEventListener("afterprint", () => {
    for (const details of collapsed) details.open = false;
  });
}
