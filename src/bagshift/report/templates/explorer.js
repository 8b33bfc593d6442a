"use strict";
{
  // Only one page of rows is ever in the document, and only one map is ever unpacked.
  const PAGE_SIZE = 10;
  const TISSUE = "#c9ced4";
  const LESION = "#9b1d8f";
  const ATTENTION = ["#fdf3c9", "#fde08b", "#fdb950", "#f58634", "#dd4a26", "#a81230", "#58001f"];
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("slide-data").textContent);
  const collator = new Intl.Collator("en", { numeric: true });
  const mapsDirectory = byId("outline").firstChild.getAttribute("href");
  const order = data.rows.map((_, index) => index);
  const menus = new Map();
  let matches = order;
  let start = 0;
  let selectedSlide = 0;
  let preferredView = "Blind spots";

  // Users' text only ever enters the page as textContent.
  function appendElement(parent, tag, text = "", properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
  }

  function formatValue(value, kind) {
    if (typeof value !== "number") return value ?? "";
    const percent = (100 * value).toFixed(1);
    const text = {
      fraction: `${percent}%`,
      shift: value > 0 ? `+${percent}` : percent,
      number: value.toLocaleString("en", { maximumSignificantDigits: Number.isInteger(value) ? 21 : 4 }),
    }[kind];
    return text.replace("-", "−");
  }

  // The list

  function renderTable() {
    const body = byId("slide-table").tBodies[0];
    const end = Math.min(start + PAGE_SIZE, matches.length);
    body.replaceChildren();
    for (const slide of matches.slice(start, end)) {
      const line = appendElement(body, "tr", "", { tabIndex: 0, ariaCurrent: slide === selectedSlide });
      data.columns.forEach(({ kind }, index) => {
        const text = formatValue(data.rows[slide][index], kind);
        appendElement(line, "td", text, { className: kind !== "text" ? "n" : text.length > 34 ? "long" : "" });
      });
      const selectRow = () => {
        for (const other of body.rows) other.ariaCurrent = other === line;
        showSlide(slide).then(() => byId("viewer").scrollIntoView({ block: "nearest" }));
      };
      line.addEventListener("click", selectRow);
      line.addEventListener("keydown", ({ key }) => key === "Enter" && selectRow());
    }
    const total = matches.length.toLocaleString("en");
    byId("range").textContent = end ? `${start + 1}–${end} of ${total}` : "No match";
    byId("previous").disabled = start === 0;
    byId("next").disabled = end === matches.length;
  }

  function applyFilters() {
    const query = byId("search").value.trim().toLowerCase();
    const matchesQuery = (value) => typeof value === "string" && value.toLowerCase().includes(query);
    const set = [...menus].filter(([, menu]) => menu.selectedIndex > 0);
    const matchesRow = (row) => row.some(matchesQuery) && set.every(([index, menu]) => row[index] === menu.value);
    matches = order.filter((slide) => matchesRow(data.rows[slide]));
    start = 0;
    byId("viewer").hidden = !matches.length;
    if (matches.length && !matches.includes(selectedSlide)) showSlide(matches[0]);
    renderTable();
  }

  function sortBy(heading, index) {
    const numeric = data.columns[index].kind !== "text";
    const { name } = data.columns[index];
    const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric && name !== "Rank";
    const size = (value) => (value === "never" ? Number.MAX_VALUE : value);
    const compare = numeric ? (a, b) => size(a) - size(b) : collator.compare;
    // Empty cells go last, in either direction.
    order.sort((left, right) => {
      const [a, b] = [data.rows[left][index], data.rows[right][index]];
      return a === null || b === null ? (a === null) - (b === null) : compare(a, b) * (descending ? -1 : 1);
    });
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = descending ? "descending" : "ascending";
    byId("sort-order").textContent = `Sorted by ${name}, ${heading.ariaSort}. Rank 1 is the most fragile.`;
    applyFilters();
  }

  // The map

  async function decodeMap({ width, height, layers, bits }) {
    const deflated = new Blob([Uint8Array.from(atob(bits), (letter) => letter.charCodeAt(0))]);
    const reader = deflated.stream().pipeThrough(new DecompressionStream("deflate")).getReader();
    const bytes = [];
    for (let part; !(part = await reader.read()).done; ) for (const byte of part.value) bytes.push(byte);
    let offset = 0;
    function readLayer(candidates) {
      const first = offset;
      offset += Math.ceil(candidates.length / 8);
      return candidates.filter((_, index) => bytes[first + (index >> 3)] & (128 >> index % 8));
    }
    const tissue = readLayer(Array.from({ length: width * height }, (_, index) => index));
    const named = layers.split(" ").filter(Boolean).map((name) => [name, readLayer(tissue)]);
    return { tissue, ...Object.fromEntries(named) };
  }

  // Each view of a slide: its name, its caption, and the cells to paint with their legend labels.
  function listViews(slide, cells) {
    const views = [{ name: "Tissue", caption: `The whole slide: ${data.outcomes[slide][0]}.`, marks: [] }];
    if (cells.worst) {
      const marks = data.windows.map(([colour, label], index) => ({ cells: cells[`window${index}`], colour, label }));
      // The few anchors of a sampled scan would be too small to see.
      const isSparse = marks.flatMap((mark) => mark.cells ?? []).length < cells.tissue.length / 12;
      for (const mark of marks) mark.inset = isSparse ? -0.7 : 0;
      marks.push({ cells: cells.worst, colour: "#16191d", label: "In the worst window", dot: true, inset: 0.32 });
      views.push({ name: "Blind spots", caption: "The prediction from the window around each patch.", marks });
    }
    if (cells.attention0 || cells.attention1 || cells.attention2) {
      const bits = [0, 1, 2].map((bit) => new Set(cells[`attention${bit}`]));
      const getLevel = (cell) => bits.reduce((sum, set, bit) => sum + (set.has(cell) << bit), 0);
      const names = { 1: "Lower half", 5: "Top 10%", 7: "Top 1%" };
      const marks = ATTENTION.map((colour, index) => (
        { cells: cells.tissue.filter((cell) => getLevel(cell) === index + 1), colour, label: names[index + 1] }
      ));
      views.push({ name: "Attention", caption: "The model's attention on the reference view, ranked within this slide.", marks });
    }
    data.selectors.forEach(({ name, description, colour }, index) => {
      if (!cells[index] || (index === 0 && cells[index].length === cells.tissue.length)) return;
      const caption = `With ${description}, on the first draw: ${data.outcomes[slide][index]}.`;
      views.push({ name, caption, marks: [{ cells: cells[index], colour, label: "Selected" }] });
    });
    return views;
  }

  function drawMap(map, cells, view, image) {
    const canvas = byId("map");
    const side = Math.max(2, Math.floor(1100 / Math.max(map.width, map.height)));
    Object.assign(canvas, { width: map.width * side, height: map.height * side });
    const context = canvas.getContext("2d");
    const getCorner = (cell) => [(cell % map.width) * side, Math.floor(cell / map.width) * side];
    function fill(filledCells, colour, inset = 0) {
      context.fillStyle = colour;
      for (const [x, y] of filledCells.map(getCorner)) context.fillRect(x + inset, y + inset, side - 2 * inset, side - 2 * inset);
    }
    if (image) context.drawImage(image, 0, 0, canvas.width, canvas.height);
    else fill(cells.tissue, TISSUE);
    const marks = view.marks.filter((mark) => mark.cells?.length);
    for (const mark of marks) {
      context.globalAlpha = image && !mark.dot ? 0.65 : 1;
      fill(mark.cells, mark.colour, side * (mark.inset ?? 0));
    }
    context.globalAlpha = 1;
    if (cells.lesions) {
      const inside = new Set(cells.lesions);
      context.beginPath();
      for (const cell of cells.lesions) {
        const [x, y] = getCorner(cell);
        if (!x || !inside.has(cell - 1)) context.rect(x, y, 0, side);
        if (x + side === canvas.width || !inside.has(cell + 1)) context.rect(x + side, y, 0, side);
        if (!inside.has(cell - map.width)) context.rect(x, y, side, 0);
        if (!inside.has(cell + map.width)) context.rect(x, y + side, side, 0);
      }
      Object.assign(context, { strokeStyle: "white", lineWidth: 8, lineJoin: "round" }).stroke();
      Object.assign(context, { strokeStyle: LESION, lineWidth: 4 }).stroke();
      marks.push({ colour: LESION, label: "Annotated tumour", ring: true });
    }
    const covered = new Set(marks.flatMap((mark) => mark.cells ?? [])).size;
    if (!image && covered < cells.tissue.length) marks.push({ colour: TISSUE, label: covered ? "Other tissue" : "Tissue" });
    byId("key").replaceChildren();
    for (const { colour, label, ring, dot } of marks.filter((mark) => mark.label)) {
      const item = appendElement(byId("key"), "li");
      appendElement(item, "i", "", { className: ring ? "ring" : dot ? "dot" : "" }).style.color = colour;
      item.append(label);
    }
    const size = map.patches_a_cell;
    const coarse = size > 1 ? ` A square stands for up to ${size} × ${size} patches, and shows the most extreme.` : "";
    byId("caption").textContent = view.caption + coarse;
    for (const button of byId("layers").children) button.ariaPressed = button.textContent === view.name;
  }

  async function showSlide(slide) {
    selectedSlide = slide;
    const map = data.maps[slide];
    const cells = map && (await decodeMap(map));
    const image = map?.thumbnail && new Image();
    if (image) {
      image.src = `data:image/jpeg;base64,${map.thumbnail}`;
      await image.decode();
    }
    if (selectedSlide !== slide) return;

    byId("chosen").textContent = data.rows[slide][0];
    for (const id of ["facts", "layers", "key", "caption"]) byId(id).replaceChildren();
    const values = new Map(data.columns.map(({ name, kind }, index) => [name, formatValue(data.rows[slide][index], kind)]));
    for (const name of ["Label", "Time", "Outcome", "Prediction", "Probability", "Value"].filter((name) => values.get(name))) {
      appendElement(appendElement(byId("facts"), "span", name), "b", values.get(name));
    }
    byId("outline").hidden = !data.geojson[slide];
    byId("outline").firstChild.href = `${mapsDirectory}${data.geojson[slide]}.geojson`;
    byId("map").hidden = !map;
    byId("no-map").hidden = Boolean(map);
    byId("no-map").textContent = map === false
      ? "To stay small, this page holds the maps of only the most fragile slides."
      : "The audit holds no map of this one.";
    if (!map) {
      data.selectors.forEach(({ name }, index) => {
        if (data.outcomes[slide][index]) appendElement(byId("key"), "li", `${name}: ${data.outcomes[slide][index]}`);
      });
      return;
    }
    const views = listViews(slide, cells);
    for (const view of views) {
      appendElement(byId("layers"), "button", view.name, { type: "button" }).addEventListener("click", () => {
        preferredView = view.name;
        drawMap(map, cells, view, image);
      });
    }
    drawMap(map, cells, views.find(({ name }) => name === preferredView) ?? views[1] ?? views[0], image);
  }

  data.columns.forEach(({ name, kind, filter }, index) => {
    const heading = appendElement(byId("slide-table").tHead.rows[0], "th", "", { scope: "col" });
    heading.className = kind === "text" ? "" : "n";
    const button = appendElement(heading, "button", "", { type: "button", onclick: () => sortBy(heading, index) });
    for (const part of name.split(/(?=\()|(?<=_)/)) button.append(part, document.createElement("wbr"));
    const values = filter ? [...new Set(data.rows.map((row) => row[index]))].sort(collator.compare) : [];
    if (values.length < 2) return;
    const menu = Object.assign(document.createElement("select"), { ariaLabel: name, onchange: applyFilters });
    appendElement(menu, "option", `${name}: all`);
    for (const value of values) appendElement(menu, "option", `${name}: ${value}`, { value });
    menus.set(index, byId("filters").insertBefore(menu, byId("pager")));
  });
  byId("search").addEventListener("input", applyFilters);
  for (const [id, pages] of [["previous", -1], ["next", 1]]) {
    byId(id).addEventListener("click", () => {
      start += pages * PAGE_SIZE;
      renderTable();
    });
  }
  byId("filters").hidden = data.rows.length < 2;
  byId("explorer").classList.toggle("mapless", !data.maps.some(Boolean));
  renderTable();
  showSlide(0);
  // On going back, the browser restores the menus and the search box after `pageshow`, without an event.
  addEventListener("pageshow", ({ persisted }) => persisted || setTimeout(applyFilters));
}
